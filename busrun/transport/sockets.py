"""Socket plumbing that both ends share."""

import contextlib
import math
import os
import socket

import zmq

from busrun.protocol.codec import Frames

HEARTBEAT_MS = 1000
SILENCE_MS = 5000
_MOST_BYTES_BEFORE_CHUNK = 1024
# Plain numbers, since Python takes microseconds over each operation on an enum's member.
_POLLIN, AT_ONCE, MORE_AT_ONCE = int(zmq.POLLIN), int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)


def set_heartbeat(endpoint: "zmq.Socket[bytes]") -> None:
    # libzmq's own thread answers these, so a peer that is deep in a call that holds the GIL stays connected, while
    # one that was stopped or cut off is dropped.
    endpoint.heartbeat_ivl = HEARTBEAT_MS
    endpoint.heartbeat_timeout = SILENCE_MS


def milliseconds(seconds: float) -> int:
    # Rounded up, or the last fraction of a wait would be spent spinning.
    return max(math.ceil(seconds * 1000), 0)


def has_input(endpoint: "zmq.Socket[bytes]") -> bool:
    return bool(int(endpoint.get(zmq.EVENTS)) & _POLLIN)


def send_frames(endpoint: "zmq.Socket[bytes]", frames: Frames, copy: bool = True) -> None:
    """With no `copy`, pyzmq starts a thread that frees the chunks. In a process that forks, that can hang the exit."""
    head, chunk = frames
    endpoint.send(head, MORE_AT_ONCE if chunk else AT_ONCE)
    if chunk:
        endpoint.send(chunk, AT_ONCE, copy)


def receive_frames(endpoint: "zmq.Socket[bytes]") -> tuple[zmq.Frame, Frames]:
    """With the first frame as ZeroMQ has it, which knows its sender."""
    first = last = endpoint.recv(copy=False)
    if not first.more:
        return first, (first.bytes, b"")
    count = 1
    while last.more:
        last, count = endpoint.recv(copy=False), count + 1
    is_sound = count == 2 and len(first) <= _MOST_BYTES_BEFORE_CHUNK
    # Any other is passed on as an empty message, which the decoder refuses.
    return first, (first.bytes, last.buffer) if is_sound else (b"", b"")


class Doorbell:
    """Wakes a thread that waits on sockets. Safe to ring from any thread, and from a signal handler."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    def fileno(self) -> int:
        return self._reader.fileno()

    def ring(self) -> None:
        # Full means that it is ringing already; closed, that nobody waits any more.
        with contextlib.suppress(OSError):
            self._writer.send(b"!")

    def silence(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._reader.recv(65536)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


open_connections: dict[int, int] = {}
"""This process's connections to coordinators: each one's descriptor, and its inode."""


def _let_go_of_connections() -> None:
    # A forked loader worker would otherwise keep the connection open, and hide the death of its parent.
    for descriptor, inode in open_connections.items():
        # libzmq may have closed it a moment before the fork, and the number may be another file's by now.
        with contextlib.suppress(OSError):
            if os.fstat(descriptor).st_ino == inode:
                os.close(descriptor)
    open_connections.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_of_connections)
