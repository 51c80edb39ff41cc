"""The thread that carries a worker's weights to and from the coordinator, on a connection of its own."""

import queue
import threading
from collections.abc import Callable, Iterable, Mapping

from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Weights
from busrun.protocol.records import Mark
from busrun.transport import bulk
from busrun.transport.channel import Broken, Channel
from busrun.transport.directory import BusLocation

Parcel = Mapping[str, list[memoryview]]
"""Packed modules, by key."""
Errand = Callable[[Channel], None]
OnFailure = Callable[[BusrunError], None]


class _Dismissed(Exception):
    pass


def upload_weights(
    channel: Channel, parcel: Parcel, step: int, basis: Mark | None, available: Iterable[str]
) -> Weights:
    blobs = {key: bulk.upload(channel, pieces) for key, pieces in parcel.items()}
    return Weights(step=step, basis=basis, modules=blobs, available=list(available))


def download_modules(channel: Channel, weights: Weights) -> dict[str, memoryview]:
    return {key: bulk.download(channel, blob) for key, blob in weights.modules.items()}


class Courier:
    """Runs errands in order. One that a broken connection cuts short is run again from its start."""

    def __init__(self, bus: BusLocation) -> None:
        self._bus = bus
        self._errands: queue.SimpleQueue[tuple[Errand, OnFailure] | None] = queue.SimpleQueue()
        self._dismissed = False
        self._thread = threading.Thread(target=self._serve, name="busrun-courier", daemon=True)
        self._thread.start()

    def send(self, errand: Errand, on_failure: OnFailure) -> None:
        self._errands.put((errand, on_failure))

    def stop(self) -> None:
        self._dismissed = True
        self._errands.put(None)
        self._thread.join()

    def _serve(self) -> None:
        channel = None
        try:
            while job := self._errands.get():
                channel = channel or Channel(self._bus, self._check)
                self._run(channel, *job)
                # It may hold a copy of a whole model.
                del job
        except _Dismissed:
            pass
        finally:
            if channel:
                channel.close()

    def _run(self, channel: Channel, errand: Errand, on_failure: OnFailure) -> None:
        while True:
            try:
                channel.connect(patience=float("inf"))
                errand(channel)
            except Broken:
                continue
            except _Dismissed:
                raise
            except BusrunError as error:
                on_failure(error)
            except Exception as error:
                # Someone waits for this errand, and for every later one.
                on_failure(BusrunError(f"moving the weights failed: {error!r}"))
            return

    def _check(self) -> None:
        if self._dismissed:
            raise _Dismissed
