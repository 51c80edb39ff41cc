"""What a trainer adds to the safe point: checkpoints, going back to one, and weights for its evaluators."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from busrun.notices import say, warn
from busrun.protocol import arguments as orders
from busrun.protocol import lifecycle
from busrun.protocol.errors import START_OVER, BusrunError, UsageError
from busrun.protocol.records import Mark
from busrun.state.checkpoint import CannotCapture, CannotWrite, Checkpoint
from busrun.state.claim import Claim
from busrun.state.modules import is_unbuilt
from busrun.state.shelf import Shelf
from busrun.state.staging import Staging
from busrun.worker.command_log import CommandLog
from busrun.worker.gate import NEVER
from busrun.worker.identity import note_leaving
from busrun.worker.member import Member
from busrun.worker.obeying import Ending
from busrun.worker.orders import Task
from busrun.worker.owner import Owner
from busrun.worker.ranks.replicas import settle_buckets
from busrun.worker.restore_point import RestorePoint
from busrun.worker.resuming import choose_checkpoint, read_together
from busrun.worker.run_state import RunState, last_mark
from busrun.worker.safe_point import SafePoint
from busrun.worker.saver import Saver, capture_patiently
from busrun.worker.scoring import Scoring
from busrun.worker.signals import Signals
from busrun.worker.tuning import Rate
from busrun.worker.undo import Undo

Result = TypeVar("Result")

_MOST_FAILED_CAPTURES = 3


class TrainerPoint(SafePoint):
    COMMANDS = tuple(each for each in orders.COMMANDS["trainer"] if each not in orders.FOR_SITES)

    def __init__(self, member: Member, signals: Signals, owner: Owner | None) -> None:
        super().__init__(member, signals, owner)
        options = member.options
        self._claim = Claim(options.prepare_checkpoint_directory) if options.checkpoint_directory() else None
        self.state = RunState(member, self._claim is not None, has_owner=owner is not None, signals=signals)
        self.state.description = self.owner.description = self.owner.description or self.state.description
        self.scoring = Scoring(member, self._claim, self._checkpoint_steps)
        self.state.capture_stopping = self.scoring.capture
        self.obstacle_to_abort: Callable[[Checkpoint], str | None] = lambda _: None
        self.aborting: Task | None = None
        self.ended_before: tuple[lifecycle.Finish, str | None] | None = None
        """How and why this run had ended, unless it is to be continued regardless."""
        self._saver: Saver | None = None
        self.commands = CommandLog(member)
        self._saved_changes = self._failed_captures = 0
        self._saved_at: object = None
        self._has_doubted_accumulation = False
        self._write_failure: CannotWrite | None = None
        self._restore_point = RestorePoint(wanted=owner is not None and owner.can_abort and not self._claim)

    def open(self) -> None:
        """Take the checkpoint directory, and restore from it if the run is to continue."""
        member, crew, carried = self.member, self._crew, self.owner.carried
        checkpoint, mode = carried, member.options.resume
        if crew.size > 1:
            settle_buckets(member.registry.modules.values())
        if claim := self._claim:
            shelf = crew.together("the start", lambda: Shelf(claim, self._settings.keep, crew.disk))
            self.commands.shelf = shelf
            self._saver = Saver(shelf, self._settings.checkpoint_every if crew.leads else None, member.gate.knock)
            shelf.prepare(member.registry.is_sharded())
            if not carried or mode == "never":
                stored = read_together(member, lambda: self._choose(shelf))
                checkpoint = carried or stored
                if mode != "never":
                    self._read_commands(has_checkpoint=stored is not None)
        crew.decide("the start", self.scoring.open)
        if checkpoint is None:
            self.state.announce_branch()
            self._share_mark()
        else:
            self._return_to(checkpoint, be_patient=mode == "always")
            self._note_earlier_ending(checkpoint)
            self._owner_knows_of_hold = not (carried or checkpoint.outcome)
        self.commands.open()
        # At once, it shows that the state can be saved, and gives abort somewhere to return to.
        if self._saver and (checkpoint is None or carried or mode == "always" or checkpoint.ranks != crew.size):
            self._saver.want_one()

    def close(self, wait: bool) -> None:
        if wait:
            self.scoring.clerk.wait()
        self.scoring.clerk.close()
        self._restore_point = RestorePoint(wanted=False)
        if self._saver:
            if wait:
                self._saver.wait()
            self._saver.close()
        note_leaving(self.member.registry, self.state.description)
        self.state.close()

    def note_forced_end(self, reason: str) -> None:
        """For any thread."""
        self.commands.note_forced_ending(reason)

    def request_end(self, reason: str) -> None:
        # Code that runs only on the way back to a checkpoint is undone, and so is its wish.
        if not self.state.returning_to:
            super().request_end(reason)

    def filter_batches(
        self, batches: Iterator[Any], length: int | None, accumulate: int
    ) -> tuple[Iterator[Any], int | None]:
        """For `busrun verify` to override."""
        return batches, length

    def check_accumulation(self, accumulate: int) -> None:
        for piece in self.member.registry.optimizers.values() if self._saver else ():
            window = getattr(getattr(piece.wrapper, "gradient_state", None), "num_steps", 1)
            if accumulate % window and not self._has_doubted_accumulation:
                self._has_doubted_accumulation = True
                warn(
                    f"a resume may not be exact: Accelerate accumulates {window} batches, and a checkpoint can fall "
                    f"between them. Pass accumulate={window} to batches()."
                )

    def want_checkpoint(self) -> None:
        """With all else that is due at the next safe point, even if no step was made since the last."""
        if self._saver:
            self._saved_at = None
            self._saver.want_one()

    def stay_ended(self) -> None:
        assert self.ended_before
        self._end(Ending(*self.ended_before), checkpoint=False)

    def _choose(self, shelf: Shelf) -> Checkpoint | None:
        return choose_checkpoint(shelf, self.member.options.resume, self.member.registry, self.state.description)

    def _read_commands(self, has_checkpoint: bool) -> None:
        self.commands.read()
        since = self.commands.since
        # Only a model with lazy layers takes a `set` before it has a checkpoint.
        if has_checkpoint or not self._is_built():
            return
        if since.terminated is not None and self.member.options.resume == "auto":
            raise BusrunError(
                f"this run was terminated ({since.terminated}), and has no checkpoint to continue from. "
                f"To train it, {START_OVER}."
            )
        self.commands.forget()

    def _note_earlier_ending(self, checkpoint: Checkpoint) -> None:
        outcome, reason = checkpoint.outcome, checkpoint.reason
        if (terminated := self.commands.since.terminated) is not None:
            outcome, reason = "terminated", terminated
        if outcome and self.member.options.resume == "auto":
            self.ended_before = outcome, reason
        elif terminated is not None:
            self.commands.note_ending(None)

    def _return_to(self, checkpoint: Checkpoint, be_patient: bool = False) -> None:
        self.state.return_to(checkpoint)
        self.member.checkpoint = str(checkpoint.path) if checkpoint.path else None
        if self._saver:
            self._saver.continue_from(checkpoint.step)
        self.scoring.continue_from(checkpoint.step, checkpoint.content.get("stopping"), be_patient)
        self._saved_at, self._saved_changes = None, self.state.changes
        self._share_mark()

    def _share_mark(self) -> None:
        """Only rank 0 has a lineage. The others file their records under its first mark after a capture."""
        if self._crew.size > 1:
            self.member.recorder.basis = Mark(*self._crew.decide("a mark", self.member.recorder.mark))

    def _checkpoint_steps(self) -> list[int]:
        return self._saver.steps() if self._saver else []

    # What is due

    def _do_what_is_due(self) -> None:
        if self.state.returning_to:
            return
        self.member.recorder.forget_watched()
        with self._saving_before_refusal():
            verdict, last_change, is_save_due, failure = self._decide(self._find_what_is_due)
        if verdict and self._agreed.end is None:
            self.requested_end, self._agreed = verdict, self._agreed._replace(end=verdict)
        if task := self.aborting:
            self.aborting = None
            self._acknowledge(task)
        for change in self.commands.to_repeat(self.state.changes):
            if change.number <= last_change:
                self.member.tuning.apply(change.params, change.rates)
                self.state.changes = change.number
        is_ending = self._agreed.end is not None or self._agreed.signal
        if self._restore_point.is_wanted and self._is_built():
            self._restore_point.take(self.state)
        # It stays due until a first batch has given the lazy layers their shapes.
        if is_save_due and not is_ending and self._is_built():
            self._save_periodically()
        if failure and self.member.link:
            self._hold_for((CannotCapture if self._failed_captures else CannotWrite)(failure))
        elif failure:
            warn(f"{failure}. Training goes on, and the next checkpoint is tried when it is due.")

    def _find_what_is_due(self) -> tuple[str | None, int, bool, str | None]:
        verdict = self.scoring.attend(self._agreed.score)
        changes = [
            each.number for each in self.commands.to_repeat(self.state.changes) if each.position <= self._position()
        ]
        is_save_due = bool(self._saver and self._saver.is_due(self._progress.step) and self._hold_allows_saving())
        failure, self._write_failure = self._write_failure, None
        return verdict, max(changes, default=0), is_save_due, str(failure) if failure else None

    def _decide(self, decision: Callable[[], Result]) -> Result:
        """On rank 0, which alone deals with scores. All then know the best one."""
        result, best = self._crew.decide("the scores", lambda: (decision(), self.scoring.best_for_others()))
        self.scoring.hear_of_best(best)
        return result

    def _own_score(self) -> tuple[float, float] | None:
        return self.member.recorder.watched_share()

    def _is_built(self) -> bool:
        return not any(map(is_unbuilt, self.member.registry.modules.values()))

    def _begin_finishing(self) -> bool:
        with self._saving_before_refusal():
            return not self.state.returning_to and self._decide(self.scoring.begin_finishing)

    @contextlib.contextmanager
    def _saving_before_refusal(self) -> Iterator[None]:
        """A misspelt metric shows late, and is no fault of the state's."""
        try:
            yield
        except UsageError:
            self._save_now()
            raise

    def _find_obstacle(self) -> str | None:
        return self.scoring.obstacle()

    def _next_due(self) -> int:
        if self._restore_point.is_wanted:
            return 0
        changes = (change.position[0] for change in self.commands.to_repeat(self.state.changes))
        return min(self.scoring.supplier.next_due(), self._saver.next_due() if self._saver else NEVER, *changes)

    def _hold_allows_saving(self) -> bool:
        # A timer must not fill the directory with copies of one held state, and push the older ones out.
        return not ((self._hold or self._obstacle) and self._saved_at == (self._position(), self.state.changes))

    def _must_return(self) -> bool:
        return self.state.returning_to is not None

    def _position(self) -> tuple[int, int, bool]:
        return self._progress.step, self._progress.epoch, self.state.data.feed is not None

    def _basis(self) -> Mark:
        return self.member.recorder.mark()

    # Commands that change the run

    def _keep_set(self, params: dict[str, Any], rates: dict[str, Rate]) -> None:
        # A restart makes it again from a checkpoint, and the last of those may have been deleted.
        if self._saver and self._is_built() and not self._crew.decide("set", self._has_checkpoint):
            self._save_now()
        self.commands.add_set(self.state.changes + 1, self._saved_changes, self._position(), params, rates)
        self.state.changes += 1

    def _has_checkpoint(self) -> bool:
        return bool(self._saver and self._saver.shelf.entries())

    def _keep_state(self, keys: list[str], params: list[str]) -> None:
        self.owner.note_changed(keys)
        self._save_now()

    def _prepare_undo(self) -> Undo:
        self.state.note_waiting_gradients(self._progress.step)
        buffers = self._saver.lend_buffers() if self._saver else Staging()
        return Undo(self.member.registry, self.member.tuning.params, buffers)

    def _discard_undo(self, undo: Undo) -> None:
        if self._saver:
            self._saver.take_back(undo.buffers)

    # Checkpoints

    def _save(self, written: Callable[[CannotWrite | None], None], ending: Ending | None = None) -> None:
        assert self._saver
        try:
            self._begin_save(self._saver, written, ending)
        except CannotWrite as error:
            self._failed_captures += isinstance(error, CannotCapture)
            self._saver.skip(self._progress.step)
            written(error)
        else:
            self._share_mark()
            self._saved_at, self._saved_changes = (self._position(), self.state.changes), self.state.changes
            self._failed_captures = 0

    def _begin_save(self, saver: Saver, written: Callable[[CannotWrite | None], None], ending: Ending | None) -> None:
        natively = functools.partial(self.owner.save_natively, ending is not None and ending.state == "completed")
        # A framework's save has collectives, which one rank cannot repeat alone.
        enclose, resume_from = natively() if self._crew.size > 1 else capture_patiently(natively, self._is_first())

        def note(result: Path | CannotWrite) -> None:
            if isinstance(result, Path):
                self.member.checkpoint = os.fspath(resume_from(result))
            written(result if isinstance(result, CannotWrite) else None)

        outcome = ending.state if ending and (ending.state == "completed" or ending.state == "terminated") else None
        # No restart from this checkpoint would make the weights again that are due before it.
        after = self.scoring.clerk.bookmark()
        saver.save(self._capture, after, note, outcome, ending.reason if ending else None, enclose)

    def _is_first(self) -> bool:
        return self.member.checkpoint is None

    def _capture(self, staging: Staging) -> dict[str, Any]:
        if not torch.distributed.is_initialized() and self.member.registry.is_sharded():
            raise BusrunError(
                "a sharded model is saved through its process group. Destroy that after the block, not in it."
            )
        return self._crew.together(
            "a checkpoint", lambda: capture_patiently(lambda: self.state.capture(staging), self._is_first())
        )

    def _make_restore_point(self) -> None:
        if self._saver:
            self._save_now()
        else:
            self._restore_point.take(self.state)

    def _save_periodically(self) -> None:
        self._save(self._hold_if_failed)
        if self.member.checkpoint is None:
            # Until the first one is on disk there is nothing to continue from or to go back to.
            assert self._saver
            self._saver.wait()

    def _hold_if_failed(self, error: CannotWrite | None) -> None:
        if isinstance(error, CannotCapture) and self._failed_captures < _MOST_FAILED_CAPTURES:
            assert self._saver
            say(f"{error}. Training goes on, and the checkpoint is tried again after the next step.")
            self._saver.try_again_at(self._progress.step + 1)
        elif error:
            self._write_failure = error
            self.member.gate.knock()

    def _save_now(self, ending: Ending | None = None, meanwhile: Callable[[], None] = lambda: None) -> None:
        failures: list[CannotWrite | None] = []
        if self._saver:
            self._save(failures.append, ending)
        meanwhile()
        if self._saver:
            self._saver.wait()
            # This one has overtaken whatever failed before it.
            self._write_failure = None
            if failures[0]:
                raise failures[0]

    def _save_ending(self, ending: Ending, checkpoint: bool) -> None:
        if restored := self.state.returning_to:
            # Nothing was trained, so there is nothing to save.
            if self.commands.since.terminated is None and ending.state != "preempted":
                self.state.announce_branch()
                self._decide(lambda: self.scoring.hand_over(last_mark(restored.content)))
        elif ending.state == "preempted":
            self._save_now(ending)
            if self._saver and self._crew.leads:
                say(f"{ending.reason}, and stops at step {self._progress.step}. Start it again to continue from there.")
        else:
            self.member.recorder.flush(self._progress.step, wait=True)
            # Marked before the checkpoint, so that the final score stays in the history after a restart.
            basis = self.member.recorder.mark()
            if checkpoint:
                self._save_now(ending, meanwhile=lambda: self._decide(lambda: self.scoring.hand_over(basis)))
            else:
                self.commands.note_ending(ending.reason or "")
                self._decide(lambda: self.scoring.hand_over(basis))

    # Orders

    def _obey_own(self, task: Task) -> None:
        if isinstance(task.arguments, orders.Abort):
            self._abort(task, task.arguments.to)
            return
        self.member.standing = self._standing()
        snapshot = self.member.snapshot()

        def answer(error: CannotWrite | None) -> None:
            self._hold_if_failed(error)
            if error:
                self.member.answer(task.id, "refused", str(error), applied_at=snapshot)
            else:
                self.member.answer(
                    task.id, applied_at=snapshot.model_copy(update={"checkpoint": self.member.checkpoint})
                )

        self._save(answer)

    def _abort(self, task: Task, step: int | None) -> None:
        saver, crew = self._saver, self._crew
        checkpoint = saver and read_together(self.member, lambda: saver.read(step))
        checkpoint = crew.together("abort", lambda: self._check_way_back(checkpoint or self._restore_point.read(step)))
        # The user's code runs on the way back, and expects its model on the GPU.
        self._bring_back()
        since = self.commands.since.between(last_number=checkpoint.content["position"]["changes"])
        if saver and checkpoint.path:
            saver.shelf.go_back(checkpoint.path, saver.capture(self._capture), since)
        self.commands.since = since
        self._cut_stepping_short("abort")
        self._return_to(checkpoint)
        if saver and checkpoint.outcome:
            # It was continued past that ending, and a restart must not find it ended again.
            saver.want_one()
        if not task.is_local:
            self._hold = f"it was aborted to step {checkpoint.step} by {task.by}"
        self.aborting, self.member.gate.attention = task, True

    def _check_way_back(self, checkpoint: Checkpoint) -> Checkpoint:
        problems = [self.obstacle_to_abort(checkpoint), *self.member.registry.misfits(checkpoint.content["state"])]
        if problem := next(filter(None, problems), None):
            raise BusrunError(f"it cannot go back to step {checkpoint.step}: {problem}")
        return checkpoint
