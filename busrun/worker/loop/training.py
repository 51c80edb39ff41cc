"""A script's own loops, `epochs` and `batches`, which a Trainer runs too."""

import dataclasses
import itertools
import operator
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

from busrun.checkpoint.content import SavedPosition
from busrun.data import wrappers
from busrun.data.feed import Feed, length_of
from busrun.data.loader_order import LoaderOrder
from busrun.distributed.shares import LengthEqualizer
from busrun.found import asking
from busrun.gate import NEVER
from busrun.notices import warn
from busrun.protocol.errors import BusrunError, UsageError
from busrun.worker.features.skipping import draw_anew
from busrun.worker.loop import leaving
from busrun.worker.loop.driver import Answer, Leave
from busrun.worker.loop.interface import Loop
from busrun.worker.loop.limits import Unit, planned_steps
from busrun.worker.loop.opening import open_feed
from busrun.worker.loop.stepper import Batches, Stepper
from busrun.worker.signals import Signals

if TYPE_CHECKING:
    from busrun.worker.features.verify import Verify

_SECOND_CALL = (
    "batches() was called a second time in one epoch. It is for the training data, once in each pass of "
    "`for epoch in run.epochs(n)`. Iterate validation loaders directly: `for batch in validation_loader`."
)
_OPENED = object()


class Training:
    def __init__(self, loop: Loop, signals: Signals, verify: "Verify | None") -> None:
        self._loop, self._control, self._verify = loop, loop.control, verify
        self._point = point = loop.point
        self._has_doubted_accumulation = False
        self._signals = signals
        self._ranks = point.worker.ranks
        self._equalizer = LengthEqualizer(self._ranks)
        self._ranks_roll_alone = False
        """Whether each begins its next epoch by itself, as with `until_step` and loaders of unknown length."""
        self._state = loop.state
        self._progress = point.worker.progress
        self._stepper = Stepper(point, True, self._settle_broken_pass)
        self._has_had_batches = False
        self._epochs_line: asking.ForLine | None = None
        self._left_epochs_early = False
        self._has_made_no_pass = False
        """Whether this epoch was entered after its last batch."""
        self._inner: weakref.ref[Generator[Any, None, None]] | None = None
        self.look_ahead = self._stepper.look_ahead
        self._bars: list[Any] = []
        self._is_one_pass = False
        """Whether the loop is over a range that a later start may make longer."""
        self._counts_steps = False
        self.sets_epoch = False
        """Whether the sampler's `set_epoch` is called for the script, also inside `epochs`."""

    def epochs(self, count: int) -> Generator[int, None, None]:
        if self._is_one_pass:
            self.begin_anew()
        if not self.begin_loop("epochs", count):
            return
        point, state, progress = self._point, self._state, self._progress
        self._state.loop.kind, self._epochs_line = "epochs", asking.asking_line() if state.found else None
        # The first comes among the first epoch's batches.
        is_safe_point = False
        try:
            while True:
                answer = self._loop.next_epoch(self._is_done, is_safe_point, state.restore)
                if answer is Answer.PARK:
                    is_safe_point = True
                    yield from point.park()
                    continue
                if answer is Answer.RAN_OUT:
                    break
                if state.returning_to:
                    self._loop.going_back.put_files_back()
                    # A file that has not changed since the checkpoint is right. Any other will be written once more.
                    self._loop.going_back.keep_files(state.returning_to.content.get("time", 0))
                self._has_had_batches = False
                yield progress.epoch
                self._close_inner()
                self._stepper.confirm_break()
                if is_safe_point := not (state.returning_to and self._control.is_aborting):
                    if self.is_cut_short():
                        break
                    self._end_epoch()
        except GeneratorExit:
            # Settled later, since this may be an exception and not a `break`.
            self._left_epochs_early = True
            raise
        finally:
            self._state.loop.kind, self._has_had_batches = None, False
            self._end_loop()

    def batches(self, loader: Any, accumulate: int, until_step: int | None) -> Batches[Any]:
        self._check_call(until_step)
        return Batches(loader, lambda: self._start(*self._without_bars(loader), accumulate, until_step))

    def one_pass(self, iterable: Any, accumulate: int, counts_steps: bool = False) -> Generator[Any, None, None]:
        """If it `counts_steps`, that is a range of passes, and it yields the number of steps made."""
        loader, bars = self._without_bars(iterable)
        if self._state.loop.kind == "epochs":
            return self._start(loader, bars, accumulate, None)
        first_step, loader = self.begin_anew()[0], self.as_it_began(loader)
        if type(loader) is not range:
            return self._start(loader, bars, accumulate, None)
        last_step = min(first_step - (length_of(loader) or NEVER * bool(loader)) // -accumulate, NEVER)
        return self._start(loader, bars, accumulate, last_step, is_one_pass=True, counts_steps=counts_steps)

    def begin_anew(self) -> tuple[int, int]:
        """Before a loop that counts from its own start, which this returns as a step and an epoch."""
        state = self._state
        if not (state.loop.kind or self._control.ending):
            self._is_one_pass = self._has_had_batches = False
            self._settle()
            if state.returning_to and state.returning_to.position["loop"] <= state.loop.number:
                self._loop.arrive(quietly=True)
            if not state.returning_to and (state.data.feed or self._progress.batch):
                self._end_epoch()
            if not state.returning_to and state.loop.number >= 0:
                state.data.forget_loader()
        return state.next_loop().start

    def as_it_began(self, iterable: Any) -> Any:
        """For the next loop. A script that resumes by itself as well begins its range where its own file says."""
        state, is_range = self._state, type(iterable) is range and abs(iterable.start) + abs(iterable.step) < NEVER
        state.loop.next_range = (iterable.start, iterable.step) if is_range else None
        return range(began[0], iterable.stop, iterable.step) if (began := state.next_loop().range) else iterable

    def is_in_epochs(self) -> bool:
        return self._state.loop.kind == "epochs"

    def awaits_batches(self) -> bool:
        return self.is_in_epochs() and not self._has_had_batches

    def _without_bars(self, iterable: Any) -> tuple[Any, list[Any]]:
        return wrappers.without_bars(iterable) if isinstance(self._state.data, LoaderOrder) else (iterable, [])

    def _start(
        self,
        loader: Any,
        bars: list[Any],
        accumulate: int,
        until_step: int | None,
        is_one_pass: bool = False,
        counts_steps: bool = False,
    ) -> Generator[Any, None, None]:
        if self._is_one_pass:
            self.begin_anew()
        self._check_call(until_step)
        self._check_accumulation(accumulate)
        state, is_loaders = self._state, isinstance(self._state.data, LoaderOrder)
        self._has_had_batches, self._bars, self._is_one_pass = True, bars, is_one_pass
        self._counts_steps = counts_steps
        self._stepper.looks_ahead = not is_loaders or self._point.driver.makes_steps
        # `iter(loader)` draws a seed, and a `zip` starts its other loaders next. A bar starts its loader later.
        opens_now = is_loaders and not (bars or state.returning_to or self._point.driver.makes_steps)
        if state.loop.kind == "epochs":
            line, found = self._epochs_line, state.found
            if line and found and line.may_have_left_by_weights(found.search.definitions.own_names()):
                state.keep_epoch_weights()
            inner = self._within_epoch(loader, accumulate, opens_now)
        else:
            inner = self._on_their_own(loader, accumulate, until_step, opens_now)
        if opens_now:
            next(inner, None)
        self._inner = weakref.ref(inner)
        return inner

    def set_limits(self, epochs: int, steps: int) -> None:
        """For a driver, whose `epochs` may also end at a step, and can be given another end while it is parked."""
        self._state.loop.limit, self._stepper.until = epochs, steps

    def is_cut_short(self) -> bool:
        """Whether the last step was made in the middle of the epoch, where a later run can then go on."""
        progress = self._progress
        return progress.step >= self._stepper.until and progress.batch != progress.epoch_length

    def begin_batches_anew(self) -> None:
        """For a driver that has other data for this epoch."""
        self._close_inner()
        self._has_had_batches, self._progress.batch = False, 0
        self._state.data.forget_loader()
        self._point.unpark()

    def finish(self) -> None:
        """The block has come to its end with no exception."""
        self._close_inner()
        self._settle()
        if self._loop.going_back.ended_before and self._state.returning_to and not self._control.ending:
            self._loop.stay_ended()
        is_scripts = not (self._control.ending or self._point.driver.makes_steps)
        if is_scripts and (fault := leaving.ended_before_its_loop(self._heading_for, self._state.loop.number)):
            raise BusrunError(fault)
        self._point.complete()

    def note_failure(self, error: BaseException) -> None:
        self._close_inner()
        self._stepper.undo_break()
        if isinstance(error, NameError | ZeroDivisionError) and (self._has_made_no_pass or self._control.is_aborting):
            error.add_note(leaving.NO_PASS)

    @property
    def _heading_for(self) -> SavedPosition | None:
        return self._state.returning_to.position if self._state.returning_to else None

    def _check_call(self, until_step: int | None) -> None:
        if until_step is not None and self._state.loop.kind == "epochs":
            raise UsageError("until_step goes through epochs by itself, so use it without run.epochs().")
        if self._state.loop.kind == "batches" or (self._has_had_batches and until_step is None):
            raise UsageError(_SECOND_CALL)

    def _check_accumulation(self, accumulate: int) -> None:
        worker = self._point.worker
        # Found state has Accelerate's count, and the gradients that wait.
        is_doubtful = worker.options.checkpoint_directory() and not worker.found
        for piece in worker.registry.optimizers.values() if is_doubtful else ():
            window = getattr(getattr(piece.wrapper, "gradient_state", None), "num_steps", 1)
            if accumulate % window and not self._has_doubted_accumulation:
                self._has_doubted_accumulation = True
                warn(
                    f"a resume may not be exact: Accelerate accumulates {window} batches, and a checkpoint can fall "
                    f"between them. Pass accumulate={window} to batches()."
                )

    def _within_epoch(self, loader: Any, accumulate: int, opens_now: bool) -> Generator[Any, None, None]:
        state, stepper = self._state, self._stepper
        while True:
            feed = self._open(loader, self.sets_epoch)
            if opens_now:
                opens_now = False
                yield _OPENED
            source = self._source(feed, accumulate, None)
            epoch, step, first_batch = self._progress.epoch, self._progress.step, self._progress.batch
            self._has_made_no_pass = False
            if (yield from stepper.run(*source, accumulate, self._after_skip(feed, accumulate, None))):
                self._has_made_no_pass = self._progress.step == step and self._progress.batch > 0
                return
            if not state.returning_to:
                return
            position = state.returning_to.position
            # An abort stays inside this loop where it can, since leaving it runs the epoch's closing code.
            untouched = not (stepper.has_made_a_pass or stepper.has_skipped) and position["step"] == step
            can_rewind = (untouched and not (position["batch"] and isinstance(loader, Iterator))) or state.can_rewind(
                loader
            )
            if not (position["mid_epoch"] and position["epoch"] == epoch and can_rewind):
                if not (first_batch or stepper.has_made_a_pass or self._point.driver.makes_steps):
                    # The closing code may divide by the number of passes. This one is undone with it.
                    yield from itertools.islice(loader, 1)
                return

    def _on_their_own(
        self, loader: Any, accumulate: int, until_step: int | None, opens_now: bool
    ) -> Generator[Any, None, None]:
        if not self.begin_loop("epochs" if until_step is None else "steps", until_step, loader):
            return
        state, progress = self._state, self._progress
        state.loop.kind, state.loop.counts_steps = "batches", self._is_one_pass
        try:
            if (
                state.returning_to
                and until_step is None
                and state.returning_to.position["epoch"] >= (state.loop.limit or 0)
            ):
                # It had come to the end of these batches.
                self._loop.arrive(state.restore)
            while until_step is not None or progress.epoch < (state.loop.limit or 0):
                feed = state.data.feed
                if feed is None or feed.loader is not loader:
                    if feed and length_of(loader) != feed.notes.length:
                        self._end_epoch()
                    feed = self._open(loader, set_epoch=True)
                if opens_now:
                    opens_now = False
                    yield _OPENED
                if self._verify and until_step is not None and (self._is_one_pass or isinstance(loader, Iterator)):
                    until_step = self._verify.last_step(until_step)
                self._stepper.until = NEVER if until_step is None else until_step
                source, length = self._source(feed, accumulate, until_step)
                length = NEVER if self._counts_steps else length
                ran_out = yield from self._stepper.run(
                    source, length, accumulate, self._after_skip(feed, accumulate, until_step)
                )
                if state.returning_to:
                    continue
                if not ran_out or self._is_one_pass:
                    wrappers.close_bars(self._bars, progress.batch)
                    return
                if until_step is not None and progress.batch == 0:
                    raise BusrunError(
                        f"the loader gave no batch in epoch {progress.epoch}, so step {until_step} cannot be reached. "
                        "An iterator is used up after one epoch: pass the loader itself."
                    )
                self._end_epoch()
                if self._is_verified():
                    return
        except GeneratorExit:
            self._left_epochs_early = True
            raise
        finally:
            self._state.loop.kind, self._stepper.until = None, NEVER
            self._end_loop()

    def _end_loop(self) -> None:
        if self._control.ending is None or self._point.driver.makes_steps:
            self._state.end_loop(self._left_epochs_early)

    def _open(self, loader: Any, set_epoch: bool) -> Feed:
        state, progress = self._state, self._progress
        self._signals.install()
        feed = open_feed(state, loader, set_epoch)
        progress.epoch_length = feed.notes.length if feed.notes.length != NEVER else None
        self._loop.arrive()
        return feed

    def _source(self, feed: Feed, accumulate: int, until_step: int | None) -> tuple[Iterator[Any], int | None]:
        batches, length = self._batches_of(feed)
        evened: Iterator[Any] = batches
        if self._ranks.size > 1 and not self._ranks_roll_alone:
            self._ranks.schedule()
            if lengths := self._equalizer.compare(length):
                evened = self._equalizer.cut(batches, lengths, self._progress.batch)
                length = self._progress.epoch_length = min(lengths)
            elif until_step is None:
                evened, length = self._equalizer.ask_each_time(batches), None
            else:
                self._ranks_roll_alone = True
        self._plan(accumulate, until_step)
        counted = self._state.samples.through(evened, feed.size_of)
        counted = wrappers.moving_bars(counted, self._bars, self._progress.batch) if self._bars else counted
        may_cut = until_step is None or not (self._is_one_pass or isinstance(feed.loader, Iterator))
        return self._verify.filter_batches(counted, length, accumulate, may_cut) if self._verify else (counted, length)

    def _batches_of(self, feed: Feed) -> tuple[Iterator[Any], int | None]:
        progress, first_step = self._progress, self._state.loop.start[0]
        if self._counts_steps:
            # It goes by the steps that were made, whatever was skipped.
            steps = map(operator.attrgetter("step"), itertools.repeat(progress))
            return map(operator.sub, steps, itertools.repeat(first_step)) if first_step else steps, feed.exact_length
        return feed.batches, feed.exact_length

    def _plan(self, accumulate: int, until_step: int | None, skipped: int = 0) -> None:
        progress = dataclasses.replace(self._progress, batch=self._progress.batch + skipped)
        limits = self._state.loop.limit, until_step, self._stepper.until
        self._progress.total_steps = planned_steps(progress, accumulate, *limits)

    def _after_skip(self, feed: Feed, accumulate: int, until_step: int | None) -> Callable[[int], None]:
        def follow(passes: int) -> None:
            if wrappers.only_counts(feed.loader):
                draw_anew(self._point.worker, passes)
            self._plan(accumulate, until_step, skipped=passes)

        return follow

    def _is_done(self) -> bool:
        state, progress = self._state, self._progress
        at_last_step = progress.step >= self._stepper.until and not state.returning_to
        return progress.epoch >= (state.loop.limit or 0) or at_last_step or self._is_verified()

    def _is_verified(self) -> bool:
        return bool(self._verify and not self._state.returning_to and self._verify.ends_loop())

    def _settle_broken_pass(self) -> bool:
        """Whether a pass that was left with `break` is a step."""
        is_step = self._state.updated_in(self._progress.step + 1)
        if not is_step:
            self._state.samples.take_back_last()
        return is_step

    def _end_epoch(self) -> None:
        self._loop.arrive()
        self._loop.end_epoch(self._progress.epoch + 1)
        self._has_made_no_pass = False
        # Otherwise a sync is at hand.
        if self._ranks.size == 1 or self._ranks_roll_alone:
            self._point.worker.gate.knock()

    def _close_inner(self) -> None:
        # An iterator that the script still holds has not heard of its `break`.
        if inner := self._inner and self._inner():
            inner.close()

    def _settle(self) -> None:
        if self._control.is_aborting:
            # Completing here would end a run for good that was meant to go back.
            self._state.announce_branch()
            raise BusrunError(leaving.left_during_abort(self._progress.step))
        if self._left_epochs_early and (
            fault := leaving.left_in_opening_code(self._heading_for, self._state.loop.number)
        ):
            raise BusrunError(fault)
        self._stepper.confirm_break()
        if self._left_epochs_early and self._state.data.feed and not self._is_one_pass:
            self._end_epoch()
        self._left_epochs_early = False

    def begin_loop(self, unit: Unit, limit: int | None, loader: object = None) -> bool:
        if self._state.loop.kind:
            raise UsageError(
                "this loop is inside another of the same run. Use epochs() once, with batches() inside it."
            )
        if self._control.ending:
            raise Leave
        self._settle()
        self._ranks_roll_alone = False
        return self._loop.begin(unit, limit, loader)
