"""Simulated workers that speak the real protocol: `python -m benchmarks.swarm BUS COUNT [PREFIX]|flood`."""

import itertools
import json
import os
import resource
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgpack
import zmq

_WINDOW = 64
_MOST_IN_A_PROCESS = 2500


def many_sockets() -> "zmq.Context[zmq.Socket[bytes]]":
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
    context.set(zmq.MAX_SOCKETS, 4096)
    return context


class Peer:
    """One connection, with nothing of busrun's between it and the wire."""

    def __init__(self, connection_file: Path) -> None:
        file = json.loads(connection_file.read_text())
        self.socket = socket = many_sockets().socket(zmq.DEALER)
        socket.curve_serverkey, socket.linger = file["server_key"].encode(), 0
        socket.curve_publickey, socket.curve_secretkey = file["public_key"].encode(), file["secret_key"].encode()
        socket.connect(file["address"])

    def send(self, kind: str, **fields: Any) -> None:
        self.socket.send(msgpack.packb({"v": 1, "type": kind, "id": os.urandom(12).hex(), **fields}))

    def answer(self) -> dict[str, Any]:
        while True:
            if not self.socket.poll(60_000):
                raise TimeoutError("the coordinator does not answer")
            message: dict[str, Any] = msgpack.unpackb(self.socket.recv())
            if message["type"] in ("reply", "error"):
                return message


class Worker(Peer):
    def __init__(self, connection_file: Path, name: str) -> None:
        super().__init__(connection_file)
        self.snapshot = {
            "worker": name,
            "role": "trainer",
            "state": "running",
            "host": "simulated",
            "pid": 1,
            "memory": 10**9,
            "step": 0,
            "total_steps": 10**7,
            "metrics": {"loss": 1.0},
            "params": {"lr": 0.1},
        }
        self._branch, self._mark = os.urandom(12).hex(), 0
        self.send("hello", incarnation=self._branch, snapshot=self.snapshot, commands=["interrupt", "resume", "set"])

    def deliver(self, batches: Iterable[bytes]) -> None:
        """Returns once all are journalled."""
        unanswered = 0
        for rows in batches:
            self._mark, unanswered = self._mark + 1, unanswered + 1
            self.send("records", mark=[self._branch, self._mark], basis=None, rows=rows)
            if unanswered == _WINDOW:
                unanswered -= self.answer()["type"] == "reply"
        for _ in range(unanswered):
            assert self.answer()["type"] == "reply"

    def obey(self) -> None:
        message = msgpack.unpackb(self.socket.recv())
        if message["type"] == "order":
            state = {"interrupt": "interrupted", "resume": "running"}.get(message["name"], self.snapshot["state"])
            self.snapshot["state"] = state
            self.send("ack", id=message["id"], outcome={"fate": "applied", "snapshot": self.snapshot})


def join(directory: Path, count: int, prefix: str = "worker") -> list[Worker]:
    workers = [Worker(directory / "bus.json", f"{prefix}-{index:04d}") for index in range(count)]
    for worker in workers:
        assert worker.answer()["type"] == "reply"
    return workers


def parts_of(count: int) -> list[int]:
    """For processes of their own, since each socket takes two descriptors."""
    return [min(count - first, _MOST_IN_A_PROCESS) for first in range(0, count, _MOST_IN_A_PROCESS)]


def batches(records: int, size: int = 50) -> Iterator[bytes]:
    for first in range(1, records + 1, size):
        yield msgpack.packb(
            [(step, 1.8e9, {"loss": 1 / step}) for step in range(first, min(first + size, records + 1))]
        )


def serve(workers: Iterable[Worker]) -> None:
    by_socket, poller = {each.socket: each for each in workers}, zmq.Poller()
    for socket in by_socket:
        poller.register(socket, zmq.POLLIN)
    while True:
        for socket, _ in poller.poll():
            by_socket[socket].obey()


def flood(directory: Path) -> None:
    """Records as fast as they are taken, beside a subscriber that has asked for them and never reads."""
    stalled, [worker] = Peer(directory / "bus.json"), join(directory, 1)
    for _ in range(100):
        stalled.send("read", follow=True)
    worker.deliver(itertools.repeat(next(batches(2000, 2000))))


if __name__ == "__main__":
    if sys.argv[2] == "flood":
        flood(Path(sys.argv[1]))
    else:
        serve(join(Path(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]))
