"""Freeing the GPU during a hold."""

from collections.abc import Sequence

from busrun.notices import say
from busrun.protocol.errors import BusrunError
from busrun.state.devices import Offload
from busrun.worker.features.base import Feature
from busrun.worker.states import Ending
from busrun.worker.worker import Worker


class Offloading(Feature):
    def __init__(self, worker: Worker, features: Sequence[Feature]) -> None:
        self._worker, self._features = worker, features
        self._offload = Offload(worker.registry)

    @property
    def is_out(self) -> bool:
        return self._offload.is_out

    def check(self) -> None:
        if self._worker.registry.is_sharded() or self._worker.registry.has_flat_shards():
            raise BusrunError("a sharded model cannot be offloaded. Interrupt it without --offload")

    def move_out(self) -> None:
        for feature in self._features:
            feature.leave_gpu()
        self._offload.move_out()
        self._worker.measure_memory()

    def bring_back(self) -> None:
        def move() -> None:
            try:
                self._offload.move_back()
            except RuntimeError as error:
                raise BusrunError(f"its state cannot go back to the GPU, so it still holds: {error}") from None

        self._worker.ranks.together("resume", move)

    def finish_saving_end(self, ending: Ending) -> None:
        # The script goes on after the block, and expects its model where it put it.
        if ending.state != "preempted":
            try:
                self._offload.move_back()
            except RuntimeError:
                say("the GPU has no room, so the model and the optimizer stay on the CPU.")
