"""Writing a trainer's checkpoints: when they are due, on command, after a change, and at the end."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from busrun.checkpoint.claim import Claim
from busrun.checkpoint.content import Content
from busrun.checkpoint.files import CannotCapture, CannotWrite, Checkpoint, Enclose, Occasion
from busrun.checkpoint.store import CheckpointStore
from busrun.gate import NEVER
from busrun.notices import say, warn
from busrun.protocol import arguments as commands
from busrun.protocol.errors import BusrunError
from busrun.state.staging import Staging
from busrun.worker.command_log import CommandLog
from busrun.worker.commands import QueuedCommand
from busrun.worker.control import Control
from busrun.worker.features.base import Feature, Handlers
from busrun.worker.features.checkpoints.restore_point import RestorePoint
from busrun.worker.features.checkpoints.saver import Saver, capture_patiently
from busrun.worker.loop.driver import LoopDriver
from busrun.worker.requests import RankRequests
from busrun.worker.run_state import RunState
from busrun.worker.states import Applied, Deferred, Ending
from busrun.worker.worker import Worker

_MOST_FAILED_CAPTURES = 3

Written = Callable[[CannotWrite | None], None]


class Checkpoints(Feature):
    def __init__(
        self,
        worker: Worker,
        control: Control,
        driver: LoopDriver,
        state: RunState,
        claim: Claim | None,
        command_log: CommandLog,
        features: Sequence[Feature],
    ) -> None:
        self.saver: Saver | None = None
        self.restore_point = RestorePoint(wanted=driver.makes_steps and "abort" not in driver.lacks and not claim)
        self.failure: CannotWrite | None = None
        """Of a write in the background, until the next safe point has dealt with it."""
        self.saved_sets = 0
        """How many the newest checkpoint has."""
        self._worker, self._ranks, self._progress = worker, worker.ranks, worker.progress
        self._control, self._driver, self._state, self._claim, self._features = control, driver, state, claim, features
        self._command_log = command_log
        self._saved_at: object = None
        self._is_wanted = self._is_watching = self._has_write_failed = False
        self._failed_captures = 0
        self._last_results: list[CannotWrite | None] = []

    def take_directory(self) -> CheckpointStore | None:
        if (claim := self._claim) is None:
            return None
        ranks, settings = self._ranks, self._worker.options.settings
        store = ranks.together(
            "the start", lambda: CheckpointStore(claim, settings.keep, settings.keep_every, ranks.disk)
        )
        self.saver = Saver(store, settings.checkpoint_every if ranks.leads else None, self._worker.gate.knock)
        store.prepare(self._worker.registry.is_sharded())
        return store

    def close(self, wait: bool) -> None:
        self.restore_point = RestorePoint(wanted=False)
        if self.saver:
            if wait:
                self.saver.wait()
            self.saver.close()

    def wait_for_writes(self) -> None:
        if self.saver:
            self.saver.wait()

    def want_one(self, is_wanted: bool = True) -> None:
        """At the next safe point, even if no step was made since the last. All ranks call it."""
        self._is_wanted = is_wanted and self.saver is not None
        if self._is_wanted:
            self._worker.gate.knock()

    def steps(self) -> list[int]:
        return self.saver.steps() if self.saver else []

    def has_saved_present(self) -> bool:
        """On rank 0, with no write under way: whether the worker stands still, and its newest checkpoint is of that."""
        return self._would_repeat() and not self._has_write_failed

    def save_now(self) -> None:
        """Returns when it is on disk, or raises CannotWrite on all ranks."""
        self._begin(Occasion())
        self._finish()

    def save_change(self) -> None:
        """Likewise, after a command that cannot be made again. No rollback then makes steps across it."""
        self._begin(Occasion(after_command=True))
        self._finish()
        self._command_log.add_break()

    def capture_run(self, staging: Staging) -> Content:
        if not torch.distributed.is_initialized() and self._worker.registry.is_sharded():
            raise BusrunError(
                "a sharded model is saved through its process group. Destroy that after the block, not in it."
            )
        capture = functools.partial(self._state.capture, staging)
        return self._ranks.together("a checkpoint", lambda: capture_patiently(capture, self._is_first()))

    def handlers(self) -> Handlers:
        return {commands.Checkpoint: self._checkpoint}

    def next_due(self) -> int:
        if self.restore_point.is_wanted or self._is_wanted:
            return 0
        return self.saver.next_due() if self.saver else NEVER

    def look(self, requests: RankRequests) -> tuple[bool, str | None]:
        # A timer must not fill the directory with copies of one held state, and push the older ones out.
        is_due = bool(self.saver and self.saver.is_due(self._progress.step) and not self._would_repeat())
        failure, self.failure = self.failure, None
        return is_due, str(failure) if failure else None

    def act(self, news: Sequence[Any], requests: RankRequests) -> RankRequests:
        is_due, failure = news
        # It stays due until a first batch has given the lazy layers their shapes.
        if self.restore_point.is_wanted and self._state.is_built():
            self.restore_point.take(self._state)
        if (is_due or self._is_wanted) and not requests.is_ending and self._state.is_built():
            self._save(self._note_failure, Occasion())
            if self.saver and self._is_first():
                # Until the first one is on disk there is nothing to continue from or to go back to.
                self.saver.wait()
        if failure and self._worker.can_be_resumed:
            self._control.hold_for((CannotCapture if self._failed_captures else CannotWrite)(failure))
        elif failure:
            warn(f"{failure}. Training goes on, and the next checkpoint is tried when it is due.")
        return requests

    def restore(self, checkpoint: Checkpoint, is_start: bool) -> None:
        self._worker.checkpoint = str(self._driver.shown_as(checkpoint.path)) if checkpoint.path else None
        self._saved_at, self.saved_sets = None, self._state.changes
        if self.saver:
            self.saver.continue_from(checkpoint.step)
        if checkpoint.path:
            self._watch()

    def begin_saving_end(self, ending: Ending) -> None:
        # On the way back nothing was trained, so there is nothing to save.
        if ending.keeps == "checkpoint" and not self._state.returning_to:
            outcome = ending.state if ending.state == "completed" or ending.state == "terminated" else None
            self._begin(Occasion(outcome, ending.reason))

    def finish_saving_end(self, ending: Ending) -> None:
        if self.saver and ending.keeps == "checkpoint" and not self._state.returning_to:
            self._finish()
            if ending.state == "preempted" and self._ranks.leads:
                say(f"{ending.reason}, and stops at step {self._progress.step}. Start it again to continue from there.")

    # As the keeper of what commands change

    def lend_buffers(self) -> Staging:
        self._state.note_waiting_gradients(self._progress.step)
        return self.saver.lend_buffers() if self.saver else Staging()

    def take_back(self, buffers: Staging) -> None:
        if self.saver:
            self.saver.take_back(buffers)

    def keep_state(self, keys: list[str], params: list[str]) -> None:
        self.save_change()

    def _checkpoint(self, command: QueuedCommand, _checkpoint: commands.Checkpoint) -> Applied | Deferred:
        if command.is_local:
            self.save_now()
            if not self.saver:
                self.restore_point.take(self._state)
            return Applied()
        worker = self._worker
        self._control.show_standing()
        snapshot = worker.snapshot()

        def answer(error: CannotWrite | None) -> None:
            self._note_failure(error)
            if error:
                worker.answer(command.id, "refused", str(error), applied_at=snapshot)
            else:
                worker.answer(command.id, applied_at=snapshot.replace(checkpoint=worker.checkpoint))

        self._save(answer, Occasion())
        return Deferred()

    def _begin(self, occasion: Occasion) -> None:
        self._last_results = []
        if self.saver:
            self._save(self._last_results.append, occasion)

    def _finish(self) -> None:
        if self.saver:
            self.saver.wait()
            # This one has overtaken whatever failed before it.
            self.failure = None
            if failure := self._last_results.pop():
                raise failure

    def _save(self, written: Written, occasion: Occasion) -> None:
        """Returns once the state is copied. `written` may be called on the writer's thread."""
        assert self.saver
        # Its result comes before this one's.
        self.saver.wait()
        try:
            self._start_writer(self.saver, written, occasion)
        except CannotWrite as error:
            self._failed_captures += isinstance(error, CannotCapture)
            self._is_wanted = False
            self.saver.skip(self._progress.step)
            written(error)
        else:
            self._state.share_mark()
            self._saved_at, self.saved_sets = self._moment(), self._state.changes
            self._is_wanted, self._failed_captures = self._is_wanted and occasion.after_command, 0

    def _start_writer(self, saver: Saver, written: Written, occasion: Occasion) -> None:
        enclose: Enclose | None = None
        listeners = [*filter(None, (feature.when_saved() for feature in self._features))]

        def capture(staging: Staging) -> Content:
            nonlocal enclose
            content, enclose = self.capture_run(staging), self._driver.enclose(staging)
            return content

        def note(result: Path | CannotWrite) -> None:
            self._has_write_failed = isinstance(result, CannotWrite)
            if isinstance(result, Path):
                self._worker.checkpoint = os.fspath(self._driver.shown_as(result))
                self._watch()
                for listener in listeners:
                    listener()
            written(result if isinstance(result, CannotWrite) else None)

        checks = [*filter(None, (feature.before_saved() for feature in self._features))]

        def check_and_enclose(checkpoint: Path) -> list[Path]:
            for check in checks:
                check()
            return list(enclose(checkpoint)) if enclose else []

        # No restart from this checkpoint would make the weights again that are due before it.
        after = self._worker.disk_thread.bookmark()
        saver.save(capture, after, note, occasion, check_and_enclose)

    def _note_failure(self, error: CannotWrite | None) -> None:
        if self.saver and isinstance(error, CannotCapture) and self._failed_captures < _MOST_FAILED_CAPTURES:
            say(f"{error}. Training goes on, and the checkpoint is tried again after the next step.")
            self.saver.try_again_at(self._progress.step + 1)
        elif error:
            self.failure = error
            self._worker.gate.knock()

    def _watch(self) -> None:
        """From when there is a checkpoint to lose."""
        if self.saver and self._ranks.leads and not self._is_watching:
            self._is_watching = True
            self.saver.watch()

    def _would_repeat(self) -> bool:
        is_still = (self._control.held or self._control.is_waiting) and self._saved_at == self._moment()
        return bool(is_still and not (self.saver and self.saver.has_lost_all))

    def _moment(self) -> object:
        return self._state.position(), self._progress.batch, self._state.changes

    def _is_first(self) -> bool:
        return self._worker.checkpoint is None
