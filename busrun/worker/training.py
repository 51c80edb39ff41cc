"""A trainer's loops, `epochs` and `batches`, and how they find their way back to where a checkpoint was made."""

import math
import weakref
from collections.abc import Generator, Iterator
from typing import Any, Literal

from busrun.notices import say, warn
from busrun.protocol.errors import BusrunError, UsageError
from busrun.state.checkpoint import Checkpoint
from busrun.state.data.feed import Feed, length_of
from busrun.worker.gate import NEVER
from busrun.worker.resuming import START_OVER
from busrun.worker.safe_point import Leave
from busrun.worker.signals import Signals
from busrun.worker.stepper import Batches, Stepper
from busrun.worker.trainer_point import TrainerPoint

Unit = Literal["epochs", "steps"]

_SECOND_CALL = (
    "batches() was called a second time in one epoch. It is for the training data, once in each pass of "
    "`for epoch in run.epochs(n)`. Iterate validation loaders directly: `for batch in validation_loader`."
)


class Training:
    def __init__(self, point: TrainerPoint, signals: Signals) -> None:
        self._point = point
        self._signals = signals
        self._state = point.state
        self._progress = point.member.progress
        self._stepper = Stepper(point, True, lambda: self._state.updated_in(self._progress.step + 1))
        self._running: Literal["epochs", "batches"] | None = None
        self._has_had_batches = False
        self._left_epochs_early = False
        self._inner: weakref.ref[Generator[Any, None, None]] | None = None
        point.obstacle_to_abort = self._obstacle_to_abort

    def epochs(self, count: int) -> Iterator[int]:
        if not self._begin_loop("epochs", count):
            return
        point, state, progress = self._point, self._state, self._progress
        self._running = "epochs"
        try:
            while True:
                if state.returning_to and not state.returning_to.content["position"]["mid_epoch"]:
                    self._arrive()
                    if point.aborting and not point.reach():
                        continue
                if progress.epoch >= count:
                    break
                if state.returning_to:
                    state.restore(as_at_epoch_start=True)
                else:
                    state.begin_epoch()
                self._has_had_batches = False
                yield progress.epoch
                self._close_inner()
                self._stepper.confirm_break()
                if not (state.returning_to and point.aborting):
                    self._end_epoch()
                    point.reach()
        except GeneratorExit:
            # Settled later, since this may be an exception and not a `break`.
            self._left_epochs_early = True
            raise
        finally:
            self._running, self._has_had_batches = None, False
            state.end_loop()

    def batches(self, loader: Any, accumulate: int, until_step: int | None) -> Batches:
        def start() -> Iterator[Any]:
            self._check_call(until_step)
            self._has_had_batches = True
            if self._running == "epochs":
                inner = self._within_epoch(loader, accumulate)
            else:
                inner = self._on_their_own(loader, accumulate, until_step)
            self._inner = weakref.ref(inner)
            return inner

        self._check_call(until_step)
        return Batches(loader, start)

    def finish(self) -> None:
        """The block has come to its end with no exception."""
        self._close_inner()
        self._settle()
        point = self._point
        if point.aborting:
            # The script left its loop on the way back, so it cannot hold. Its state is the checkpoint's all the same.
            self._state.restore()
            self._state.arrive()
            point.complete_abort()
        elif point.ended_before and self._state.returning_to:
            point.stay_ended()
        point.complete()

    def undo_failed_pass(self) -> None:
        self._close_inner()
        self._stepper.undo_break()

    def _check_call(self, until_step: int | None) -> None:
        if until_step is not None and self._running == "epochs":
            raise UsageError("until_step goes through epochs by itself, so use it without run.epochs().")
        if self._running == "batches" or (self._has_had_batches and until_step is None):
            raise UsageError(_SECOND_CALL)

    def _within_epoch(self, loader: Any, accumulate: int) -> Generator[Any, None, None]:
        state, stepper = self._state, self._stepper
        while True:
            feed = self._open(loader, set_epoch=False)
            self._plan(feed, accumulate)
            entered_at = self._progress.step, self._progress.epoch, True
            if (yield from stepper.run(*self._source(feed, accumulate), accumulate)):
                return
            assert state.returning_to
            position = state.returning_to.content["position"]
            # An abort ends this loop, so that the script comes to it afresh. One that has made no pass is afresh,
            # and its closing code may not be ready for an epoch of no batches.
            if stepper.has_made_a_pass or (position["step"], position["epoch"], position["mid_epoch"]) != entered_at:
                return

    def _on_their_own(self, loader: Any, accumulate: int, until_step: int | None) -> Generator[Any, None, None]:
        if not (self._begin_loop("epochs", None) if until_step is None else self._begin_loop("steps", until_step)):
            return
        state, progress = self._state, self._progress
        self._running = "batches"
        try:
            while until_step is not None or progress.epoch < (state.loop.limit or 0):
                feed = state.data.feed
                if feed is None or feed.loader is not loader:
                    if feed and length_of(loader) != feed.notes.length:
                        self._end_epoch()
                    feed = self._open(loader, set_epoch=True)
                self._plan(feed, accumulate, until_step)
                until = NEVER if until_step is None else until_step
                ran_out = yield from self._stepper.run(*self._source(feed, accumulate), accumulate, until)
                if state.returning_to:
                    continue
                if not ran_out:
                    return
                if until_step is not None and progress.batch == 0:
                    raise BusrunError(
                        f"the loader gave no batch in epoch {progress.epoch}, so step {until_step} cannot be reached. "
                        "An iterator is used up after one epoch: pass the loader itself."
                    )
                self._end_epoch()
        except GeneratorExit:
            self._left_epochs_early = True
            raise
        finally:
            self._running = None
            state.end_loop()

    def _open(self, loader: Any, set_epoch: bool) -> Feed:
        state, progress = self._state, self._progress
        self._signals.install()
        if state.returning_to:
            state.restore()
        feed = state.data.open(loader, progress.epoch, progress.batch, set_epoch)
        progress.epoch_length = feed.notes.length
        if state.returning_to:
            self._arrive(restore=False)
        return feed

    def _source(self, feed: Feed, accumulate: int) -> tuple[Iterator[Any], int | None]:
        return self._point.filter_batches(feed.batches, feed.exact_length, accumulate)

    def _plan(self, feed: Feed, accumulate: int, until_step: int | None = None) -> None:
        progress, length, epochs = self._progress, feed.notes.length, self._state.loop.limit
        progress.total_steps = until_step
        if until_step is None and length is not None and epochs is not None:
            this_epoch = math.ceil(max(length - progress.batch, 0) / accumulate)
            progress.total_steps = (
                progress.step + this_epoch + (epochs - progress.epoch - 1) * math.ceil(length / accumulate)
            )

    def _arrive(self, restore: bool = True) -> None:
        checkpoint = self._state.returning_to
        assert checkpoint
        if restore:
            self._state.restore()
        self._state.arrive()
        if not self._point.aborting:
            where = checkpoint.manifest
            say(f"continuing from step {where.step} (epoch {where.epoch}, batch {where.batch}) of {checkpoint.path}.")

    def _end_epoch(self) -> None:
        if self._state.returning_to:
            self._arrive(restore=False)
        self._state.data.close_feed()
        progress = self._progress
        progress.epoch, progress.batch = progress.epoch + 1, 0
        self._point.supplier.offer_at_epoch_end()

    def _close_inner(self) -> None:
        # An iterator that the script still holds has not heard of its `break`.
        if inner := self._inner and self._inner():
            inner.close()

    def _settle(self) -> None:
        self._stepper.confirm_break()
        if self._left_epochs_early and self._state.data.feed:
            self._end_epoch()
        self._left_epochs_early = False

    def _begin_loop(self, unit: Unit, limit: int | None) -> bool:
        """False if an earlier process has done this loop's work. With no `limit`, that is a single epoch."""
        if self._running:
            raise UsageError(
                "this loop is inside another of the same run. Use epochs() once, with batches() inside it."
            )
        if self._point.ending:
            raise Leave
        self._settle()
        point, state, progress = self._point, self._state, self._progress
        checkpoint = state.returning_to
        if limit is None:
            is_that_loop = checkpoint and checkpoint.content["position"]["loop"] == state.loop.number + 1
            limit = checkpoint.content["position"]["limit"] if checkpoint and is_that_loop else progress.epoch + 1
        state.begin_loop(limit)
        if checkpoint:
            if point.ended_before and point.ended_before[0] == "terminated":
                state.restore()
                say(
                    f"this run was terminated at step {progress.step} ({point.ended_before[1]}), "
                    "so it trains no further. "
                    f'Continue it with --resume (resume="always"), or {START_OVER}.'
                )
                point.stay_ended()
                raise Leave
            if state.loop.number < checkpoint.content["position"]["loop"]:
                return False
        done = progress.step if unit == "steps" else progress.epoch + (progress.batch > 0)
        if limit < done:
            raise UsageError(
                f"this run has reached {done} {unit} already, so it cannot end at {limit}. "
                f"Ask for {done} or more, or {START_OVER}."
            )
        return self._has_more_to_do(checkpoint, unit, limit) if checkpoint else True

    def _has_more_to_do(self, checkpoint: Checkpoint, unit: Unit, limit: int) -> bool:
        position = checkpoint.content["position"]
        if self._state.loop.number != position["loop"]:
            return True
        if self._point.ended_before and limit <= position["limit"]:
            self._state.restore()
            say(
                f"this run completed at step {position['step']}, so it trains no further. "
                f"Give it more {unit} to continue it, or {START_OVER}."
            )
            return False
        if limit > position["limit"] and self._point.member.registry.schedulers:
            warn(
                f"the run is extended from {position['limit']} to {limit} {unit}, but keeps its saved learning rate "
                "schedule. One that was laid out for the shorter run is not stretched."
            )
        return True

    def _obstacle_to_abort(self, checkpoint: Checkpoint) -> str | None:
        feed = self._state.data.feed
        if self._running is None or checkpoint.content["position"]["loop"] != self._state.loop.number:
            return "that checkpoint is from a loop that the script has left."
        if self._running == "batches" and feed and isinstance(feed.loader, Iterator):
            return "its batches come from an iterator, which cannot go back. Pass the loader itself to batches()."
        return None
