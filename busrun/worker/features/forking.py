"""A worker's part in `fork`: noting how it was started and, as a fork, going on to where it gets its values."""

import contextlib
import functools

from busrun.checkpoint.claim import Claim
from busrun.checkpoint.forks import ForkNote, read_fork_note, write_note
from busrun.gate import NEVER
from busrun.notices import warn
from busrun.worker.command_line import command_line_of
from busrun.worker.control import Control
from busrun.worker.features.base import Feature
from busrun.worker.features.going_back import GoingBack
from busrun.worker.features.replay import CommandReplay
from busrun.worker.features.scoring.stopping import Stopping
from busrun.worker.link.repeats import check_repeats
from busrun.worker.requests import RankRequests
from busrun.worker.states import BeginTask, EndTask, Task
from busrun.worker.worker import Worker


class Forking(Feature):
    def __init__(
        self,
        worker: Worker,
        control: Control,
        claim: Claim,
        going_back: GoingBack,
        replay: CommandReplay,
        stopping: Stopping | None,
    ) -> None:
        self._worker, self._control, self._claim = worker, control, claim
        self._going_back, self._replay, self._stopping = going_back, replay, stopping
        self._ahead: ForkNote | None = None
        self._first_step = 0

    def open(self) -> None:
        worker = self._worker
        if not (stored := worker.ranks.decide("the start", self._read_and_write_notes)):
            return
        note = ForkNote.from_json(stored)
        if note.has_begun:
            worker.parent = note.parent
            return
        worker.tuning.check(note.values)
        if self._stopping and self._stopping.rule.evaluator and worker.ranks.leads:
            warn(f"early stopping goes by {self._stopping.rule.evaluator}, which follows the source and not this fork.")
        self._ahead, self._first_step = note, worker.progress.step
        doing = f"it makes the steps of {note.parent.source} again, up to {note.parent.step}"
        self._control.send(BeginTask(Task("fork", doing)))
        if self._going_back.ended_before and self._going_back.ended_before[0] == "terminated":
            self._going_back.reopen()

    def next_due(self) -> int:
        if (note := self._ahead) is None:
            return NEVER
        return min([note.parent.step, *(each.step for each in note.scores if each.step > self._worker.progress.step)])

    def prepare(self) -> None:
        stopping, scores, step = self._stopping, self._ahead.scores if self._ahead else (), self._worker.progress.step
        for score in (each for each in scores if each.step == step):
            if stopping and score.evaluator == stopping.rule.evaluator:
                self._worker.ranks.decide("a score", functools.partial(stopping.judge_present_weights, score))

    def settle(self, requests: RankRequests) -> None:
        worker, note = self._worker, self._ahead
        if note is None or (worker.progress.step, worker.progress.epoch) < (note.parent.step, note.epoch):
            return
        if note.values:
            self._replay.set(note.values)
        worker.ranks.decide("a fork", lambda: write_note(self._claim.path, note.replace(has_begun=True)))
        check_repeats(worker, note.parent.source, note.lineage, self._first_step)
        self._ahead, worker.parent = None, note.parent
        self._control.send(EndTask("fork"))

    def begin_finishing(self) -> bool:
        """One of a completed run's last step has none to make."""
        self._worker.parent = self._ahead.parent if self._ahead else self._worker.parent
        return False

    def _read_and_write_notes(self) -> str | None:
        # A full disk must not keep it from training, and an argument may be no text.
        with contextlib.suppress(OSError, ValueError):
            write_note(self._claim.path, command_line_of(self._worker))
        return note.to_json() if (note := read_fork_note(self._claim.path)) else None
