"""The trainer's side of `busrun verify`: a short run that writes down fingerprints of its state at each safe point."""

import contextlib
import itertools
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from busrun.data.fingerprint import fingerprint
from busrun.found.state import MOST_KEPT_LOOPS
from busrun.protocol.errors import BusrunError
from busrun.protocol.probing import AFTER_THE_BLOCK, ENDED_EARLY, GAVE_UP, LIVE, STOPS, TRACES, Look, Place, Stop
from busrun.worker.control import Control
from busrun.worker.features.base import Feature
from busrun.worker.features.checkpoints.feature import Checkpoints
from busrun.worker.features.verify_stops import Stops
from busrun.worker.features.verify_values import Carried
from busrun.worker.loop.driver import LoopDriver
from busrun.worker.requests import RankRequests
from busrun.worker.run_state import RunState
from busrun.worker.states import Ending

_MOST_LOOPS = 3
# Past the loops whose ends are kept, a restart goes another way.
_LATER_LOOPS = 1, MOST_KEPT_LOOPS + 1
_TIMED_FROM_STEP, _TIMED_STEPS = 2, 5
_COPY_ATTEMPTS = 3
_blocks: list[int] = []
"""For each run of this process, how long the trace was as it began."""
_failed: list[int] = []
"""The last of those, if that run has failed."""


class Verify(Feature):
    def __init__(self, state: RunState, control: Control, driver: LoopDriver, checkpoints: Checkpoints) -> None:
        self._worker = worker = state.worker
        assert worker.options.launch.probe
        self._probe = probe = worker.options.launch.probe
        self._state, self._control, self._progress, self._checkpoints = state, control, worker.progress, checkpoints
        self._directory, self._seed = Path(probe.directory), torch.initial_seed()
        self._trace_file = self._directory / TRACES / f"{worker.ranks.rank}.jsonl"
        self._trace_file.touch()
        if _failed:
            # The script tries again, as with a smaller batch, and this is then the run to look at.
            os.truncate(self._trace_file, _failed.pop())
            _blocks.pop()
        self._block = len(_blocks)
        _blocks.append(self._trace_file.stat().st_size)
        self._carried = Carried(state, driver)
        self._stops = Stops(probe.epochs) if probe.makes_stops and self._block == 0 else None
        self._stopped_at: Place | None = None
        self._last: Look | None = None
        self._batches = 0
        self._epoch_batches: int | None = None
        """How many this epoch is expected to have, in a loop that can stop after the last."""
        self._timed_from: float | None = None

    @property
    def epoch_steps(self) -> int | None:
        """Epochs are cut short, so that a brief run also goes through their closing code. None for whole ones."""
        return self._probe.epoch_steps

    def open(self) -> None:
        self._checkpoints.want_one(False)

    def note_batch(self, batch: object) -> None:
        self._batches = fingerprint(batch, self._batches)

    def filter_batches(
        self, batches: Iterator[Any], length: int | None, accumulate: int, may_cut: bool
    ) -> tuple[Iterator[Any], int | None]:
        most = self.epoch_steps * accumulate if self.epoch_steps and may_cut else sys.maxsize
        self._epoch_batches = min(most, length or self._epoch_batches or most)

        def watched() -> Iterator[Any]:
            for batch in itertools.islice(batches, max(most - self._progress.batch, 0)):
                self.note_batch(batch)
                yield batch
            self._epoch_batches = self._progress.batch

        return watched(), None if length is None else min(length, most)

    def last_step(self, until_step: int) -> int:
        """For a loop over an iterator, which has no epochs to cut."""
        return min(until_step, self._probe.steps * (self._state.loop.number + 1)) if self.epoch_steps else until_step

    def ends_loop(self) -> bool:
        """Between two epochs. The script goes on as if that had been the last, with its next loop or what follows."""
        loops, progress = self._state.loop.number + 1, self._progress
        is_enough = progress.step >= self._probe.steps * loops and progress.epoch >= self._probe.epochs * loops
        if is_enough:
            (self._directory / TRACES / ENDED_EARLY).touch()
        return is_enough

    def next_due(self) -> int:
        return self._progress.step + 1

    def look(self, requests: RankRequests) -> bool:
        """Whether the run would take longer than it may."""
        progress, seconds = self._progress, self._probe.seconds
        if seconds is None or progress.step < _TIMED_FROM_STEP:
            return False
        self._timed_from = self._timed_from or time.monotonic()
        taken, timed = time.monotonic() - self._timed_from, progress.step - _TIMED_FROM_STEP
        batches = (progress.epoch_length or 0) * self._probe.epochs if progress.epoch == 0 else 0
        steps = min(batches * progress.step / max(progress.batch, 1), progress.total_steps or sys.maxsize)
        return taken > seconds or (timed >= _TIMED_STEPS and taken / timed * steps > seconds)

    def act(self, is_too_slow: bool, requests: RankRequests) -> RankRequests:
        if is_too_slow:
            (self._directory / TRACES / GAVE_UP).touch()
            self._exit()
        # Before a save too: a framework evaluates on its way to one, which the other runs have yet to do here.
        place, progress, loop = self._trace(), self._progress, self._state.loop
        if self._stops and place != self._stopped_at and self._state.is_built():
            is_last_batch = place.is_in_batches and progress.batch == self._epoch_batches
            begins_later_loop = (
                loop.number in _LATER_LOOPS and place.is_in_batches and progress.step == loop.start[0] + 1
            )
            if stop := self._stops.due(progress.step, progress.epoch, progress.batch, is_last_batch, begins_later_loop):
                self._stop(stop)
            self._stopped_at = place
        if self._has_seen_enough() and requests.end is None:
            self._control.request_end(reason := "busrun verify has seen enough")
            return requests._replace(end=reason)
        return requests

    def review_ending(self, ending: Ending) -> Ending:
        self._trace(is_end=True)
        if not self._probe.to_the_end:
            # What comes after the block may publish a model, and this one is not worth it.
            self._exit()
        return ending

    def note_failure(self) -> None:
        _failed.append(_blocks[-1])

    def close(self, wait: bool) -> None:
        if self._probe.to_the_end and self._worker.ranks.leads:
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            os.write(1, f"\n{AFTER_THE_BLOCK}\n".encode())

    def _has_seen_enough(self) -> bool:
        """For what can only be terminated: a framework's loop, one that the script counts, or loops without end."""
        probe, progress, number = self._probe, self._progress, self._state.loop.number
        if probe.to_the_end and number > _LATER_LOOPS[-1] + 1:
            return progress.step > self._state.loop.start[0]
        loops = 1 if self._epoch_batches is None else _MOST_LOOPS + number * probe.to_the_end
        has_its_epochs = bool(self.epoch_steps) or progress.epoch >= probe.epochs * loops
        return progress.step >= probe.steps * loops and has_its_epochs

    def _exit(self) -> None:
        # Or a slower rank would take the exit for a failure.
        self._worker.ranks.gather("the end of busrun verify", None)
        raise SystemExit(0)

    def _trace(self, is_end: bool = False) -> Place:
        # Early stopping has its best score once those weights are written.
        self._worker.disk_thread.wait()
        self._worker.follow_variables()
        step, epoch, is_in_batches = self._state.position()
        place = Place(self._block, is_end, step, self._state.loop.number, epoch, is_in_batches)
        has_stepped = self._last is not None and self._last.place.step != step
        batches = self._batches if has_stepped else None
        values, as_if_bare = self._carried.fingerprints(batches), self._carried.as_if_bare(batches)
        self._batches = 0 if has_stepped else self._batches
        unsaved = dict(self._state.found.unsaved) if self._state.found else {}
        self._write(Look(place=place, values=values, as_if_bare=as_if_bare, unsaved=unsaved, seed=self._seed))
        return place

    def _write(self, look: Look) -> None:
        with self._trace_file.open("a") as trace:
            print(look.to_json(), file=trace)
        self._last = look

    def _stop(self, stop: Stop) -> None:
        assert self._stops and self._last
        # A kill leaves the files of now with the checkpoint of before.
        if stop != "kill":
            self._checkpoints.save_now()
        elif saver := self._checkpoints.saver:
            saver.wait()
        self._worker.ranks.gather("a stop of busrun verify", None)
        self._worker.ranks.decide("a copy for busrun verify", lambda: self._copy(stop))
        self._stops.made(stop)
        self._write(self._last.replace(stop=stop))

    def _copy(self, stop: Stop) -> None:
        target = self._directory / STOPS / stop
        # Another thread of the script's may delete a file meanwhile.
        for _ in range(_COPY_ATTEMPTS):
            shutil.rmtree(target, ignore_errors=True)
            # It keeps what marks a deletion in an overlay, which shutil does not.
            command = ["/bin/cp", "-a", str(self._directory / LIVE), str(target)]
            if not (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
                return
        raise BusrunError(f"cannot keep a copy of what the script has written: {done.stderr.strip()[-500:]}")
