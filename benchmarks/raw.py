"""An interrupt in bare pyzmq, over the same encrypted hops: `python -m benchmarks.raw relay|worker DIRECTORY`."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import zmq

from benchmarks.harness import STEP_SECONDS, process


def dealer(directory: Path, name: bytes) -> "zmq.Socket[bytes]":
    while not (directory / "raw").exists():
        time.sleep(0.01)
    address, server_key = (directory / "raw").read_text().split()
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
    socket.routing_id, socket.curve_serverkey, socket.linger = name, server_key.encode(), 0
    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    socket.connect(address)
    return socket


def relay(directory: Path) -> None:
    public, secret = zmq.curve_keypair()
    router: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
    router.curve_server, router.curve_secretkey = True, secret
    port = router.bind_to_random_port("tcp://127.0.0.1")
    (directory / "partial").write_text(f"tcp://127.0.0.1:{port} {public.decode()}")
    (directory / "partial").rename(directory / "raw")
    while True:
        sender, body = router.recv_multipart()
        router.send_multipart([b"worker" if sender == b"client" else b"client", body])


def worker(directory: Path) -> None:
    """The least that a worker can do: look at its socket between two steps."""
    socket = dealer(directory, b"worker")
    while True:
        end = time.perf_counter() + STEP_SECONDS
        while time.perf_counter() < end:
            pass
        if socket.poll(0):
            socket.send(socket.recv())


@contextlib.contextmanager
def raw_interrupt(directory: Path) -> Iterator[Callable[[], object]]:
    with (
        process("-m", "benchmarks.raw", "relay", str(directory)),
        process("-m", "benchmarks.raw", "worker", str(directory)),
        dealer(directory, b"client") as client,
    ):
        while not client.poll(200):
            client.send(b"are you there")
        client.recv()

        def interrupt() -> bytes:
            client.send(b"interrupt")
            return client.recv()

        yield interrupt


if __name__ == "__main__":
    {"relay": relay, "worker": worker}[sys.argv[1]](Path(sys.argv[2]))
