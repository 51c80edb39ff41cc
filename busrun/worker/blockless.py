"""The run behind `busrun.epochs`, `batches` and `steps` in a script that has no `with` block.

It opens as the first loop begins. Each outermost loop may be the last, so its end completes the run, and the next one
reopens it. The worker says goodbye when the script ends.
"""

import collections
import contextlib
import math
import os
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch

from busrun.found import asking
from busrun.found.state import MOST_KEPT_LOOPS
from busrun.notices import say
from busrun.worker import current
from busrun.worker.loop.driver import Leave, LoopDriver
from busrun.worker.loop.stepper import Batches
from busrun.worker.loop.training import Training
from busrun.worker.loop.wrapping import epochs_of, steps_of
from busrun.worker.options import Options
from busrun.worker.run import Run
from busrun.worker.safe_point import AFTER_BLOCK
from busrun.worker.script_end import at_script_end

_MOST_EARLY_LOGS = 10_000
# Beyond the loops that are kept, their ends may take a tenth of the time, and their checkpoints are not pinned.
_SPACING = 10
_NO_EPOCHS = (
    "busrun.batches is in a loop that has no busrun.epochs, so a restart runs the rest of that loop again for each "
    "earlier epoch. Wrap the outer loop's iterable in busrun.epochs."
)

Begin = Callable[[Training], Iterator[Any]]


class _Script(LoopDriver):
    may_reopen = True


class BlocklessRun(Run):
    def __init__(self, options: Options, state: Mapping[str, Any] | None, on_close: Callable[[], None]) -> None:
        super().__init__(options, state)
        self.has_opened, self.process = False, os.getpid()
        self.caller: str | None = None
        """The module that has asked for the latest loop."""
        self._on_close = on_close
        self._early: collections.deque[dict[str, Any]] = collections.deque(maxlen=_MOST_EARLY_LOGS)
        self._early_end: str | None = None
        self._log_late: Callable[[dict[str, Any]], None] = lambda _: None
        self._log_when_over: Callable[[dict[str, Any]], None] = self._log_late
        self._spill_late: Callable[[], None] = lambda: None
        self._cut_short_by: BaseException | None = None
        self._is_in_loop = self._is_preempted = self._had_gradients = False
        self._is_last_lone = self._is_repeat = False
        """Whether the last loop was `batches` with no `epochs`, and so was the one before it."""
        self._needs_end = True
        """Whether a restart has to give the code behind the latest loop all that the loop had left."""
        self._outer: weakref.ref[Generator[Any, None, None]] | None = None
        self._line: asking.ForLine | None = None
        self._is_closing_left = False
        self._next_end = 0.0
        current.logs.append(self._log_outside)
        at_script_end(self._end_script)

    # What a script calls

    def epochs(self, n: Any) -> Iterator[Any]:
        return self._wrap_epochs(range(n) if hasattr(n, "__index__") else n)

    def batches(self, loader: Any, accumulate: int = 1, until_step: int | None = None) -> Batches[Any]:
        def start() -> Iterator[Any]:
            self._end_left_loop()
            # A function that trains is often called to validate as well.
            is_other = self._session and self._is_in_loop and not self._training().awaits_batches()
            is_other = is_other or (self.has_opened and not (self._session or self._is_last_lone))
            if is_other or (self._had_gradients and not torch.is_grad_enabled()):
                bare: Iterator[Any] = iter(loader)
                return bare
            return self._loop(lambda loops: iter(loops.batches(loader, accumulate, until_step)), loader, is_lone=True)

        return Batches(loader, start)

    def _wrap_epochs(self, iterable: Any) -> Iterator[Any]:
        def begin(loops: Training) -> Iterator[Any]:
            return self._while_open(epochs_of(iterable, loops, self._inside().loop.state))

        return self._loop(begin, iterable)

    def _wrap_steps(self, given: Any, accumulate: int, bare: Any) -> Iterator[Any]:
        return self._loop(lambda loops: steps_of(given, accumulate, loops), bare)

    def log(self, mapping: Mapping[str, Any] | None = None, /, **values: Any) -> None:
        if self._session:
            super().log(mapping, **values)
        else:
            self._log_outside({**(mapping or {}), **values})

    def terminate(self, reason: str = "the script asked for it") -> None:
        if self._session:
            super().terminate(reason)
        elif not self.has_opened:
            self._early_end = str(reason)

    # A loop

    def _loop(self, begin: Begin, bare: Any, is_lone: bool = False) -> Iterator[Any]:
        self._end_left_loop()
        if not self.has_opened:
            self._open_for_loop()
        if not self._session:
            # After a terminate the loops are over. A script that has caught its Ctrl-C has its way.
            return iter(bare if self._is_preempted else ())
        is_outermost = not self._is_in_loop
        try:
            if is_outermost:
                self._begin_outermost(is_lone)
            items = begin(self._training())
        except Leave as leave:
            self._leave(leave, is_outermost)
            return iter(())
        if not is_outermost:
            return self._inner(items)
        self._outer = weakref.ref(items := self._outermost(items))
        return items

    def _end_left_loop(self) -> None:
        """An iterator that the script still holds has not heard of its `break`."""
        if self._is_in_loop and self._line and not self._line.is_running() and (outer := self._outer and self._outer()):
            self._is_closing_left = True
            outer.close()
            self._is_closing_left = False

    def _inner(self, items: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from items
        except Leave as leave:
            self._leave(leave, is_outermost=False)

    def _outermost(self, items: Iterator[Any]) -> Generator[Any, None, None]:
        self._is_in_loop, self._line = True, asking.asking_line()
        try:
            yield from items
        except Leave as leave:
            self._leave(leave, is_outermost=True)
        except GeneratorExit:
            frame = asking.asking_frame()
            if self._is_closing_left:
                self._end_outermost()
            elif frame and asking.is_breaking(frame, self._line):
                try:
                    self._end_outermost()
                except BaseException as error:
                    asking.raise_in(frame, error)
            else:
                # By `sys.exit`, or by an exception. One that ends the script takes the place of this.
                self._note_cut_short(SystemExit(0))
        except BaseException as error:
            self._note_cut_short(error)
            raise
        else:
            self._end_outermost()
        finally:
            self._is_in_loop = False

    def _while_open(self, epochs: Generator[Any, None, None]) -> Iterator[Any]:
        with contextlib.closing(epochs):
            while self._session and (item := next(epochs, epochs)) is not epochs:
                yield item
                del item

    def _begin_outermost(self, is_lone: bool) -> None:
        session = self._inside()
        self._is_repeat, self._is_last_lone, self._cut_short_by = is_lone and self._is_last_lone, is_lone, None
        self._had_gradients = torch.is_grad_enabled()
        session.signals.install()
        if self._is_repeat and session.loop.state.loop.number == 1 and session.checkpoints.saver:
            say(_NO_EPOCHS)
        state, is_kept = session.loop.state, not self._is_repeat and self._needs_end
        if session.control.ending:
            self.outcome = None
            session.reopen(pins=is_kept)
        if state.found:
            state.found.has_kept_end = is_kept
        state.pass_over_loops()
        self._needs_end = state.loop.number + 1 < MOST_KEPT_LOOPS or bool(state.found and state.found.needs_loop_ends())
        self._training().begin_anew()

    def _end_outermost(self) -> None:
        if (session := self._session) is None:
            self._hear_late_logs()
            return
        state, worker, began = session.loop.state, session.worker, time.monotonic()
        if worker.is_inherited or (state.returning_to and state.returning_to.position["loop"] > state.loop.number):
            return
        is_kept = not self._is_repeat and self._needs_end
        try:
            if is_kept or state.returning_to or worker.ranks.decide("a loop's end", lambda: began > self._next_end):
                self._training().finish()
                self._next_end = time.monotonic() + _SPACING * (time.monotonic() - began)
            else:
                session.point.wait_for_all(AFTER_BLOCK)
        except Leave:
            pass
        except BaseException as error:
            self._note_cut_short(error)
            raise
        ending = session.control.ending
        if (ending and ending.state != "completed") or session.signals.received:
            self._leave(Leave() if ending else None, is_outermost=True)
            return
        self.outcome = "completed" if ending else None
        # What the code after the loops logs takes the place of what it logged in an earlier process.
        session.loop.arrive(quietly=True)
        worker.become("running", "its loop has ended, and commands wait for another")
        # No safe point may come again, so a signal is the script's own.
        session.signals.release()

    def _note_cut_short(self, error: BaseException) -> None:
        self._cut_short_by = error
        if self._session and not self._session.signals.received:
            self._session.signals.release()
        self._hear_late_logs()

    # The run

    def _open_for_loop(self) -> None:
        self._open(_Script(), self.caller or "__main__")
        self.has_opened = True
        session = self._inside()
        while self._early:
            session.recorder.log(self._early.popleft())
        if self._early_end is not None:
            session.control.request_end(self._early_end)

    def _leave(self, error: BaseException | None, is_outermost: bool) -> None:
        """Before the script ends, since a terminate is acknowledged with the goodbye. Raises after a signal."""
        session = self._inside()
        recorder, link = session.recorder, session.worker.link
        self._is_preempted = session.signals.received is not None

        def spill() -> None:
            recorder.flush(math.inf, wait=True)
            if link:
                link.spill_late_records()

        self._log_when_over = recorder.log
        self._spill_late = spill
        self._close(error)
        if is_outermost:
            self._hear_late_logs()

    def _hear_late_logs(self) -> None:
        """Not those of the epoch's closing code, which a continued run makes again."""
        if not self._session and not self._is_preempted:
            self._log_late = self._log_when_over

    def _log_outside(self, values: dict[str, Any]) -> None:
        if self.has_opened:
            self._log_late(values)
        else:
            self._early.append({key: each.detach() if torch.is_tensor(each) else each for key, each in values.items()})

    def _end_script(self, error: BaseException | None) -> None:
        try:
            if error is None:
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    self._end_left_loop()
            if session := self._session:
                error, self._cut_short_by = error or self._cut_short_by, None
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    self._close(error if error or not session.control.ending else Leave())
            elif self._early and error is None:
                say("busrun.log has recorded nothing, since no loop has busrun.epochs, batches or steps.")
            self._spill_late()
        finally:
            current.logs.remove(self._log_outside)
            self._on_close()
