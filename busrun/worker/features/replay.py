"""A trainer's commands that a restart makes again: `set`, `skip`, and a terminate with no checkpoint."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from busrun.checkpoint.since import Change
from busrun.gate import NEVER
from busrun.protocol import arguments as commands
from busrun.protocol.errors import BusrunError
from busrun.worker.command_log import CommandLog
from busrun.worker.commands import QueuedCommand
from busrun.worker.features.base import Feature, Handlers
from busrun.worker.features.checkpoints.feature import Checkpoints
from busrun.worker.requests import RankRequests
from busrun.worker.run_state import RunState
from busrun.worker.states import Applied, Ending
from busrun.worker.worker import Worker


class CommandReplay(Feature):
    def __init__(self, worker: Worker, state: RunState, checkpoints: Checkpoints, command_log: CommandLog) -> None:
        self._worker, self._state, self._checkpoints, self._command_log = worker, state, checkpoints, command_log

    def handlers(self) -> Handlers:
        return {commands.Set: self._set}

    def next_due(self) -> int:
        return min((change.position[0] for change in self._command_log.to_repeat(self._state.changes)), default=NEVER)

    def look(self, requests: RankRequests) -> int:
        coming = self._command_log.to_repeat(self._state.changes)
        return max((each.number for each in coming if each.position <= self._state.position()), default=0)

    def act(self, news: int, requests: RankRequests) -> RankRequests:
        for change in self._command_log.to_repeat(self._state.changes) if news else ():
            if change.number <= news:
                self._apply(change)
        return requests

    def when_saved(self) -> Callable[[], None]:
        return self._command_log.put_back

    def begin_saving_end(self, ending: Ending) -> None:
        if ending.keeps == "note" and not self._state.returning_to:
            self._command_log.note_ending(ending.reason or "")

    def note_forced_end(self, reason: str) -> None:
        self._command_log.note_forced_ending(reason)

    def set(self, values: Mapping[str, Any]) -> None:
        params, rates = self._worker.ranks.together("set", lambda: self._worker.tuning.plan(values))
        self._add(params=params, rates=rates)

    def skip(self, steps: int) -> None:
        self._add(params={}, rates={}, skip=steps)

    def forget_last(self) -> None:
        """With no sync of the ranks."""
        with contextlib.suppress(BusrunError):
            self._command_log.forget_after(self._state.changes - 1)

    def _set(self, _command: QueuedCommand, given: commands.Set) -> Applied:
        self.set(given.values)
        return Applied()

    def _add(self, **fields: Any) -> None:
        ranks, state, saver = self._worker.ranks, self._state, self._checkpoints.saver
        # A restart makes it again from a checkpoint, and the last of those may have been deleted.
        if saver and state.is_built() and not ranks.decide("set", lambda: bool(saver and saver.store.entries())):
            self._checkpoints.save_now()
        change = Change(number=state.changes + 1, position=state.position(), **fields)
        self._command_log.add(change, self._checkpoints.saved_sets)
        self._apply(change)

    def _apply(self, change: Change) -> None:
        self._worker.tuning.apply(change.params, change.rates)
        self._worker.progress.to_skip += change.skip
        self._state.changes = change.number
