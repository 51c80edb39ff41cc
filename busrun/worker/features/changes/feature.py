"""`call` and `load_weights`, which cannot be made again: all that they change is saved, or none of it stays."""

from collections.abc import Callable
from typing import Protocol

from busrun.protocol import arguments as commands
from busrun.protocol.errors import BusrunError
from busrun.protocol.model import JsonValue
from busrun.state.modules import load_weights, modes_kept
from busrun.state.staging import Staging
from busrun.state.weights import unpack_weights
from busrun.worker.commands import QueuedCommand
from busrun.worker.control import Control
from busrun.worker.features.base import Feature, Handlers
from busrun.worker.features.changes.calls import call_exposed
from busrun.worker.features.changes.undo import Undo
from busrun.worker.features.offload import Offloading
from busrun.worker.states import Applied, Change, Changed, Deferred
from busrun.worker.worker import Worker

_UNDONE = ". What it changed was undone"
_STAYS = ". What it changed could not be undone, so the worker holds"


class Keeper(Protocol):
    """Where a worker of this role keeps changes."""

    def lend_buffers(self) -> Staging: ...
    def take_back(self, buffers: Staging) -> None: ...
    def keep_state(self, keys: list[str], params: list[str]) -> None: ...


class Changes(Feature):
    def __init__(self, worker: Worker, control: Control, offloading: Offloading, keeper: Keeper) -> None:
        self._worker, self._control = worker, control
        self._offloading, self._keeper = offloading, keeper

    def handlers(self) -> Handlers:
        return {commands.Call: self._call, commands.LoadWeights: self._load_weights}

    def _call(self, command: QueuedCommand, call: commands.Call) -> Applied | Changed | Deferred:
        if self._offloading.is_out:
            raise BusrunError("its model is off the GPU. Resume it, or have it make a step, first")

        def work() -> JsonValue:
            with modes_kept(self._worker.registry.modules.values()):
                return call_exposed(self._worker.options.functions, call.function, call.arguments)

        return self._change(command, work)

    def _load_weights(self, command: QueuedCommand, _load: commands.LoadWeights) -> Applied | Changed | Deferred:
        def load() -> None:
            load_weights(self._worker.registry.model(), unpack_weights(command.modules["model"]))

        return self._change(command, lambda: self._worker.ranks.together("a load", load))

    def _change(self, command: QueuedCommand, work: Callable[[], JsonValue]) -> Applied | Changed | Deferred:
        worker, keeper = self._worker, self._keeper
        worker.follow_variables()
        before = Undo(worker, keeper.lend_buffers())
        try:
            result, failure = work(), None
        except BusrunError as error:
            result, failure = None, error
        keys, params = before.changed_state(), before.changed_params()
        if failure:
            fate = "" if not (keys or params) else _UNDONE if before.restore() else _STAYS
            # At once, since the other ranks may be waiting for this one in a collective.
            self._control.refuse(command.id, str(failure).rstrip(".") + fate)
        reports = worker.ranks.gather("a command's end", [failure is not None, keys, params])
        failed = [rank for rank, (has_failed, _, _) in enumerate(reports) if has_failed]
        keys, params = (sorted({key for report in reports for key in report[part]}) for part in (1, 2))

        def save() -> None:
            keeper.keep_state(keys, params)
            keeper.take_back(before.buffers)

        def undo() -> bool:
            if not (is_undone := all(worker.ranks.gather("an undo", before.restore()))):
                reason = "a command has failed, and what it changed could not be undone. Start it again, or resume"
                self._control.hold(reason, "a failed command", replaces=True)
            keeper.take_back(before.buffers)
            return is_undone

        if not (keys or params):
            keeper.take_back(before.buffers)
        elif not failed:
            return Changed(result, Change(save, undo))
        elif (fate := _UNDONE if undo() else _STAYS) and not failure:
            raise BusrunError(f"it has failed on rank {failed[0]}{fate}")
        return Deferred() if failure else Applied(result)
