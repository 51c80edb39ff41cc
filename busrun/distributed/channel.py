"""Messages between rank 0 and each other rank, over a gloo group that nothing else uses.

Unlike the process group's store, a connection tells at once when the process at its other end has died.
"""

import contextlib
import datetime
import queue
import struct
import threading
import time
from collections.abc import Callable
from typing import Any

import msgpack
import torch
import torch.distributed as dist

from busrun.distributed.roll_call import roll_call
from busrun.protocol.errors import BusrunError
from busrun.torch_compat.profiler import unrecorded

_FRAME_BYTES = 512
_SIZES = struct.Struct("<QQ")
_ROOM = _FRAME_BYTES - _SIZES.size
# A hold can last for any time, with a receive pending.
_FOR_EVER = datetime.timedelta(days=3650)
LAST = "last"


class RankChannel:
    def __init__(self, on_message: Callable[[int, list[Any], memoryview], None]) -> None:
        """`on_message` gets each message on its sender's own thread. A sender's LAST comes also if it dies."""
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.peers = list(range(1, self.size)) if self.rank == 0 else [0]
        self._on_message = on_message
        self._group: Any = _form_group(self.rank, self.size)
        self._lock = threading.Lock()
        self._is_finished = False
        self._in_flight: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._reap, name="busrun-ranks-out", daemon=True),
            *(
                threading.Thread(target=self._listen, args=(peer,), name=f"busrun-rank-{peer}", daemon=True)
                for peer in self.peers
            ),
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def send(self, message: list[Any], content: memoryview | None = None) -> None:
        """To all peers, from any thread. Never blocks."""
        packed = msgpack.packb(message, unicode_errors="backslashreplace")
        frame = _SIZES.pack(len(packed), len(content or b"")) + packed[:_ROOM].ljust(_ROOM)
        parts = [
            torch.frombuffer(each, dtype=torch.uint8)
            for each in (bytearray(frame), bytearray(packed[_ROOM:]), content)
            if each
        ]
        with self._lock, unrecorded():
            if self._is_finished:
                return
            self._is_finished = message[0] == LAST
            sends: list[Any] = []
            for peer in self.peers:
                # The peer's own thread reports a broken connection.
                with contextlib.suppress(RuntimeError):
                    sends += [self._group.send([part], peer, 0) for part in parts]
            self._in_flight.put(sends)
            if self._is_finished:
                self._in_flight.put(None)

    def close(self, patience: float) -> None:
        """After LAST was sent. Each peer answers with its own."""
        deadline = time.monotonic() + patience
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        if not any(thread.is_alive() for thread in self._threads):
            self._group = None

    def _reap(self) -> None:
        while (sends := self._in_flight.get()) is not None:
            while sends:
                with contextlib.suppress(RuntimeError):
                    sends.pop().wait()

    def _listen(self, peer: int) -> None:
        message: list[Any] = [None]
        while message[0] != LAST:
            try:
                frame = self._receive(peer, _FRAME_BYTES)
                length, content_length = _SIZES.unpack_from(frame)
                packed = frame[_SIZES.size : _SIZES.size + length] + self._receive(peer, length - _ROOM)
                message, content = msgpack.unpackb(packed), self._receive(peer, content_length)
            except RuntimeError:
                message, content = [LAST, peer, "has died or is cut off"], bytearray()
            self._on_message(peer, message, memoryview(content))
            del content

    def _receive(self, peer: int, size: int) -> bytearray:
        buffer = bytearray(max(size, 0))
        if buffer:
            self._group.recv([torch.frombuffer(buffer, dtype=torch.uint8)], peer, 0).wait()
        return buffer


def _form_group(rank: int, size: int) -> Any:
    store, _ = roll_call("attached")
    try:
        return dist.ProcessGroupGloo(store, rank, size, _FOR_EVER)
    except RuntimeError as error:
        raise BusrunError(
            f"the ranks cannot connect through gloo: {error}. Set GLOO_SOCKET_IFNAME to an interface that joins them."
        ) from None
