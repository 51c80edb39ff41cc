"""A trainer's commands that a restart makes again: `set`, and a terminate with no checkpoint."""

from collections.abc import Callable

from busrun.protocol import arguments as orders
from busrun.worker.command_log import CommandLog
from busrun.worker.features.base import Feature, Handlers
from busrun.worker.features.checkpoints import Checkpoints
from busrun.worker.gate import NEVER
from busrun.worker.member import Member
from busrun.worker.orders import Task
from busrun.worker.run_state import RunState
from busrun.worker.states import Applied, Ending
from busrun.worker.wishes import Wishes


class Replayed(Feature):
    def __init__(self, member: Member, state: RunState, checkpoints: Checkpoints, commands: CommandLog) -> None:
        self._member, self._state, self._checkpoints, self._commands = member, state, checkpoints, commands

    def handlers(self) -> Handlers:
        return {orders.Set: self._set}

    def next_due(self) -> int:
        return min((change.position[0] for change in self._commands.to_repeat(self._state.changes)), default=NEVER)

    def look(self, wishes: Wishes) -> int:
        coming = self._commands.to_repeat(self._state.changes)
        return max((each.number for each in coming if each.position <= self._state.position()), default=0)

    def act(self, news: int, wishes: Wishes) -> Wishes:
        for change in self._commands.to_repeat(self._state.changes) if news else ():
            if change.number <= news:
                self._member.tuning.apply(change.params, change.rates)
                self._state.changes = change.number
        return wishes

    def when_saved(self) -> Callable[[], None]:
        return self._commands.put_back

    def begin_saving_end(self, ending: Ending) -> None:
        if ending.keeps == "note" and not self._state.returning_to:
            self._commands.note_ending(ending.reason or "")

    def note_forced_end(self, reason: str) -> None:
        self._commands.note_forced_ending(reason)

    def _set(self, _task: Task, command: orders.Set) -> Applied:
        crew, tuning, state, saver = self._member.crew, self._member.tuning, self._state, self._checkpoints.saver
        params, rates = crew.together("set", lambda: tuning.plan(command.values))
        # A restart makes it again from a checkpoint, and the last of those may have been deleted.
        if saver and state.is_built() and not crew.decide("set", lambda: bool(saver and saver.shelf.entries())):
            self._checkpoints.save_now()
        self._commands.add_set(state.changes + 1, self._checkpoints.saved_sets, state.position(), params, rates)
        state.changes += 1
        tuning.apply(params, rates)
        return Applied()
