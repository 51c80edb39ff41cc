"""Baselines in bare pyzmq, over the same encrypted hops: `python -m benchmarks.raw ROLE DIRECTORY [COUNT]`."""

import contextlib
import os
import sqlite3
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgpack
import zmq

from benchmarks.harness import STEP_SECONDS, process
from benchmarks.swarm import many_sockets, parts_of

CHUNK_BYTES, WINDOW = 1024 * 1024, 8

Socket = zmq.Socket[bytes]


def dealer(directory: Path, name: bytes) -> Socket:
    while not (directory / "raw").exists():
        time.sleep(0.01)
    address, server_key = (directory / "raw").read_text().split()
    socket = many_sockets().socket(zmq.DEALER)
    socket.routing_id, socket.curve_serverkey, socket.linger = name, server_key.encode(), 0
    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    socket.connect(address)
    return socket


def _router(directory: Path) -> Socket:
    public, secret = zmq.curve_keypair()
    router = many_sockets().socket(zmq.ROUTER)
    router.curve_server, router.curve_secretkey, router.backlog = True, secret, 4096
    port = router.bind_to_random_port("tcp://127.0.0.1")
    (directory / "partial").write_text(f"tcp://127.0.0.1:{port} {public.decode()}")
    (directory / "partial").rename(directory / "raw")
    return router


def relay(directory: Path) -> None:
    router = _router(directory)
    while True:
        sender, body = router.recv(), router.recv(copy=False)
        router.send_multipart([b"worker" if sender == b"client" else b"client", body], copy=False)


def busy_worker(directory: Path) -> None:
    """The least that a worker can do: look at its socket between two steps."""
    socket = dealer(directory, b"worker")
    while True:
        end = time.perf_counter() + STEP_SECONDS
        while time.perf_counter() < end:
            pass
        if socket.poll(0):
            socket.send(socket.recv())


def held_worker(directory: Path) -> None:
    socket = dealer(directory, b"worker")
    while True:
        socket.send(socket.recv())


def receiver(directory: Path) -> None:
    """Puts each chunk in its place, and gives a credit for it."""
    socket, content, offset = dealer(directory, b"worker"), bytearray(), 0
    while True:
        chunk = socket.recv(copy=False).buffer
        if len(chunk) == CHUNK_BYTES:
            content[offset : offset + CHUNK_BYTES], offset = chunk, offset + CHUNK_BYTES
        else:
            content, offset = bytearray(), 0
        socket.send(b"")


def fanning_relay(directory: Path, count: int) -> None:
    router, workers = _router(directory), set[bytes]()
    while len(workers) < count:
        workers |= {router.recv_multipart()[0]} - {b"client"}
    while True:
        _, body = router.recv_multipart()
        for worker in workers:
            router.send_multipart([worker, body])
        for _ in range(count):
            while router.recv_multipart()[0] == b"client":
                pass
        router.send_multipart([b"client", body])


def swarm(directory: Path, count: int) -> None:
    poller = zmq.Poller()
    for index in range(count):
        socket = dealer(directory, b"worker-%d-%d" % (os.getpid(), index))
        socket.send(b"hello")
        poller.register(socket, zmq.POLLIN)
    while True:
        for socket, _ in poller.poll():
            socket.send(socket.recv())


def journal(directory: Path) -> None:
    """Unpacks each batch, inserts its records, and publishes it."""
    router, database = _router(directory), sqlite3.connect(directory / "raw.sqlite")
    database.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; CREATE TABLE records (step, time, key, value)"
    )
    while True:
        sender, body = router.recv_multipart()
        if sender == b"worker":
            rows = ((step, when, *item) for step, when, values in msgpack.unpackb(body) for item in values.items())
            with database:
                database.executemany("INSERT INTO records VALUES (?, ?, ?, ?)", rows)
            router.send_multipart([b"worker", b""])
        router.send_multipart([b"client", body])


@contextlib.contextmanager
def client_of(directory: Path, *roles: str, count: int | None = None) -> Iterator[Socket]:
    """Once a message has gone all the way and back."""
    (directory / "raw").unlink(missing_ok=True)
    with contextlib.ExitStack() as stack:
        for role in roles:
            for part in parts_of(count) if count and role == "swarm" else [count]:
                arguments = role, str(directory), *([str(part)] if part else [])
                stack.enter_context(process("-m", "benchmarks.raw", *arguments))
        client = stack.enter_context(dealer(directory, b"client"))
        while not client.poll(1000):
            client.send(b"are you there")
        while client.poll(500):
            client.recv()
        yield client


def round_trip(client: Socket) -> Callable[[], object]:
    def exchange() -> bytes:
        client.send(b"interrupt")
        return client.recv()

    return exchange


def stream(socket: Socket, messages: Iterable[bytes | memoryview], window: int) -> None:
    unanswered = 0
    for message in messages:
        socket.send(message, copy=False)
        if (unanswered := unanswered + 1) == window:
            socket.recv()
            unanswered -= 1
    for _ in range(unanswered):
        socket.recv()


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *map(int, sys.argv[3:]))
