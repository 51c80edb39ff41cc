"""The thread that carries a worker's weights to and from the coordinator, on a connection of its own."""

import contextlib
from collections.abc import Callable, Iterable, Mapping

from torch import nn

from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Weights
from busrun.protocol.records import Mark
from busrun.state.modules import peft_adapter_of
from busrun.threads import JobThread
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
    channel: Channel, parcel: Parcel, step: int, basis: Mark | None, available: Mapping[str, nn.Module]
) -> Weights:
    blobs = {key: bulk.upload(channel, pieces) for key, pieces in parcel.items()}
    peft = {key: adapter for key in parcel.keys() & available.keys() if (adapter := peft_adapter_of(available[key]))}
    return Weights(step=step, basis=basis, modules=blobs, available=list(available), peft=peft)


def download_modules(channel: Channel, weights: Weights) -> dict[str, memoryview]:
    return {key: bulk.download(channel, blob) for key, blob in weights.modules.items()}


class WeightTransfers:
    """Runs errands in order. One that a broken connection cuts short is run again from its start."""

    def __init__(self, bus: BusLocation) -> None:
        self._bus = bus
        self._channel: Channel | None = None
        self._dismissed = False
        self._thread = JobThread("busrun-weights", self._work)
        self._thread.start()

    def send(self, errand: Errand, on_failure: OnFailure) -> None:
        self._thread.submit((errand, on_failure))

    def stop(self) -> None:
        self._dismissed = True
        self._thread.finish()

    def _work(self, errands: Iterable[tuple[Errand, OnFailure]]) -> None:
        with contextlib.suppress(_Dismissed):
            for errand, on_failure in errands:
                self._check()
                self._channel = self._channel or Channel(self._bus, self._check)
                self._run(self._channel, errand, on_failure)
        if self._dismissed and self._channel:
            self._channel.close()
            self._channel = None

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
