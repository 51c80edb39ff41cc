"""What a driver tells a trainer of its loop. Steps and epochs are counted here, and the way back is found here."""

from collections.abc import Callable, Sequence

from busrun.notices import say
from busrun.protocol.errors import BusrunError
from busrun.worker.control import Control
from busrun.worker.features.base import Feature
from busrun.worker.features.going_back import GoingBack
from busrun.worker.loop.driver import Answer, Leave
from busrun.worker.loop.leaving import came_another_way
from busrun.worker.loop.limits import (
    Unit,
    check_is_ahead,
    has_more_to_do,
    say_completed,
    say_stage_has_ended,
    say_terminated,
)
from busrun.worker.run_state import RunState
from busrun.worker.safe_point import SafePoint
from busrun.worker.states import Ending

PassOver = Callable[[], tuple[int, bool]]
"""Drops one step's batches. Says how many there were, and whether the epoch has any more."""


def before_step(point: SafePoint, pass_over: PassOver | None) -> Answer:
    """The safe point, and the batches that a `skip` has asked to pass over. Raises Leave at the end."""
    progress = point.worker.progress
    while (answer := point.reach()) is Answer.GO_ON and progress.to_skip and pass_over:
        count, has_more = pass_over()
        progress.batch, progress.to_skip = progress.batch + count, progress.to_skip - bool(count)
        if not has_more:
            return Answer.RAN_OUT
    return answer


class Loop:
    def __init__(
        self, point: SafePoint, control: Control, state: RunState, going_back: GoingBack, features: Sequence[Feature]
    ) -> None:
        self.point, self.control, self.state, self.going_back = point, control, state, going_back
        self._worker, self._progress, self._features = point.worker, point.worker.progress, features

    def begin(self, unit: Unit, limit: int | None, loader: object = None) -> bool:
        """False if an earlier process has done this loop's work. With no `limit`, that is a single epoch."""
        state, progress, ended_before = self.state, self._progress, self.going_back.ended_before
        checkpoint = state.returning_to
        stopped_in = checkpoint.position["loop"] if checkpoint else None
        if limit is None:
            is_that_loop = checkpoint and stopped_in == state.loop.number + 1
            limit = checkpoint.position["limit"] if checkpoint and is_that_loop else progress.epoch + 1
            assert limit is not None
        state.begin_loop(limit, loader)
        if checkpoint and ended_before and ended_before[0] == "terminated":
            state.restore()
            self._say_ended(progress.step, unit)
            self.stay_ended()
            raise Leave
        if state.has_come_another_way():
            raise BusrunError(came_another_way(state.loop.number))
        if stopped_in is not None and state.loop.number < stopped_in:
            self.going_back.keep_files()
            state.skip_loop(self.going_back.read_end_of_loop(state.loop.number))
            return False
        check_is_ahead(progress, unit, limit)
        if checkpoint and state.loop.number == stopped_in:
            has_schedule = bool(self._worker.registry.schedulers)
            if not has_more_to_do(checkpoint, ended_before is not None, unit, limit, has_schedule):
                self._say_ended(checkpoint.step, unit)
                state.restore()
                self.going_back.put_files_back()
                return False
        return True

    def next_epoch(self, is_done: Callable[[], bool], is_safe_point: bool, restore: Callable[[], object]) -> Answer:
        """Between two epochs. On GO_ON the driver runs the next one's opening code. Raises Leave at the end.

        It arrives at a checkpoint that was made here, and opens the epoch of one that was made among its batches.
        """
        state = self.state
        while True:
            if state.returning_to and not state.returning_to.position["mid_epoch"]:
                self.arrive(restore)
                is_safe_point |= self.control.is_aborting
            if state.returning_to or not is_safe_point:
                break
            self._worker.ranks.schedule()
            if (answer := self.point.reach()) is Answer.PARK:
                return answer
            if answer is Answer.GO_ON:
                break
        if is_done():
            return Answer.RAN_OUT
        # On the way back the opening code runs again, and must draw what it drew the first time.
        if state.returning_to:
            state.restore("epoch")
        else:
            state.begin_epoch()
        return Answer.GO_ON

    def begin_step(self) -> None:
        self._progress.filing_step = self._progress.step + 1

    def move_to(self, step: int, epoch: int, batch: int) -> None:
        """For a framework that counts by itself, and may begin at a checkpoint of its own."""
        progress = self._progress
        progress.step, progress.filing_step, progress.epoch, progress.batch = step, step, epoch, batch

    def count(self, batches: int, steps: int) -> None:
        """Those that have ended. `stepper.py` has these lines inline, since a call is a tenth of an empty step."""
        self._progress.batch += batches
        self._progress.step += steps

    def end_epoch(self, next_epoch: int) -> None:
        self.state.close_feed()
        self._progress.epoch, self._progress.batch = next_epoch, 0
        for feature in self._features:
            feature.note_epoch_end()

    def arrive(self, restore: Callable[[], object] | None = None, quietly: bool = False) -> None:
        """The loop stands where the checkpoint was made, if it was on its way to one.

        `restore` undoes what the driver's code has done on the way.
        """
        if (checkpoint := self.state.returning_to) is None:
            return
        if restore:
            restore()
        self.state.arrive()
        self.going_back.put_files_back()
        if checkpoint.path and self._worker.ranks.leads and not (quietly or self.control.is_aborting):
            at = self._progress
            say(f"continuing from step {at.step} (epoch {at.epoch}, batch {at.batch}) of {self._worker.checkpoint}.")

    def _say_ended(self, step: int, unit: Unit) -> None:
        assert self.going_back.ended_before
        outcome, reason = self.going_back.ended_before
        if self.point.driver.has_later_stage:
            say_stage_has_ended(step)
        elif outcome == "terminated":
            say_terminated(step, reason)
        else:
            say_completed(step, unit)

    def stay_ended(self) -> None:
        assert self.going_back.ended_before
        self.point.end(Ending(*self.going_back.ended_before, keeps="note"))
