"""The link's thread looks at the loop's counters, and at its stack once they stand still. A step pays nothing."""

import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, TypedDict

from busrun.checkpoint.files import Checkpoint
from busrun.found.kinds import Sorter
from busrun.notices import printable, say
from busrun.state.staging import Staging
from busrun.worker.control import Control
from busrun.worker.features.base import Feature
from busrun.worker.features.stalls import places
from busrun.worker.features.stalls.pauses import Pauses
from busrun.worker.states import Forward
from busrun.worker.worker import Overdue, Worker

# Time is counted in looks, so that a job that was suspended has not stalled.
_LONGEST_TICK_SECONDS = 1.0


class _Section(TypedDict):
    rate: list[Any]
    """Steps in a second, and seconds between two epochs."""
    pauses: dict[Any, float]


class Stalls(Feature):
    section: str = "timing"

    def __init__(self, worker: Worker, control: Control, loop_start: Callable[[], int | None]) -> None:
        """`loop_start` gives the step at which the loop began, or None while the script is outside its loops."""
        self._worker, self._control, self._loop_start = worker, control, loop_start
        self._pauses, self._thread = Pauses(), threading.get_ident()
        self._is_own = worker.found.search.is_own_file if worker.found else Sorter().is_own_file
        self._position: tuple[int, int, int] | None = None
        self._ticked_at = time.monotonic()
        self._last_stack: places.Stack = ()
        self._is_in_first_step = True

    def capture(self, staging: Staging) -> _Section:
        rate, pauses = self._worker.rate, self._pauses.longest
        return {"rate": [rate.per_second, rate.between_epochs], "pauses": dict(pauses)}

    def restore(self, checkpoint: Checkpoint, is_start: bool) -> None:
        saved: _Section | None = checkpoint.section(self.section)
        if is_start and saved:
            self._worker.rate.inherit(*saved["rate"])
            self._pauses.learn(saved["pauses"])

    def tick(self) -> None:
        worker, pauses, now = self._worker, self._pauses, time.monotonic()
        elapsed, self._ticked_at = min(now - self._ticked_at, _LONGEST_TICK_SECONDS), now
        worker.note_rate()
        progress, loop_start = worker.progress, self._loop_start()
        is_running = worker.standing[0] == "running" and loop_start is not None
        position = (progress.step, progress.epoch, progress.batch) if is_running else None
        if position is None or position != self._position:
            pauses.end(is_learned=not self._is_in_first_step)
            self._position, self._last_stack, worker.overdue = position, (), None
            self._is_in_first_step = not worker.rate.has_stepped or progress.step == loop_start
            return
        pauses.seconds += elapsed
        if pauses.is_worth_a_look:
            self._look_at_stack()

    def _look_at_stack(self) -> None:
        worker, pauses = self._worker, self._pauses
        threads = {thread: _calls_of(frame) for thread, frame in sys._current_frames().items()}
        stack, last = threads.get(self._thread, ()), self._last_stack
        # Workers may be slow to start, but a wait for them in mid-epoch is never in order, however often it has been.
        if worker.progress.batch in (0, worker.progress.epoch_length) or not places.waits_for_loader(stack):
            pauses.see(places.number_of(stack, self._is_own))
        # A validation that has not been seen before still keeps running its model.
        if places.has_run_a_model(stack, last):
            pauses.note_work()
        self._last_stack = stack
        if excuse := "it compiles" if places.compiles(threads.values()) else self._excuse():
            pauses.excuse()
        if not pauses.is_long(worker.rate.per_second):
            worker.overdue = None
            return
        place, is_stalled = places.describe(stack, self._is_own, excuse), not pauses.has_worked_lately
        if is_stalled and not (worker.overdue and worker.overdue.stalled_seconds):
            say(printable(f"no step for {pauses.seconds:.0f} s, after step {worker.progress.step}: {place}."))
        if is_stalled:
            worker.leave_out_of_rate()
        worker.overdue = Overdue(place, float(round(pauses.seconds)) if is_stalled else None)

    def _excuse(self) -> str | None:
        if not isinstance(self._control.state.way, Forward):
            return "it is on its way to its checkpoint"
        return "it makes its first step" if self._is_in_first_step else None


def _calls_of(frame: FrameType | None) -> places.Stack:
    calls = []
    while frame:
        calls.append(places.Call(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return calls
