"""What a trainer adds to the safe point: checkpoints, going back to one, and weights for its evaluators."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from busrun.notices import say, warn
from busrun.protocol import arguments as orders
from busrun.protocol import lifecycle
from busrun.protocol.errors import BusrunError, UsageError
from busrun.protocol.records import Mark
from busrun.state.checkpoint import CannotWrite, Checkpoint
from busrun.state.modules import is_unbuilt
from busrun.state.shelf import Change, Shelf, Since
from busrun.state.staging import Staging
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
from busrun.worker.saver import Saver
from busrun.worker.scoring import Scoring
from busrun.worker.signals import Signals
from busrun.worker.tuning import Rate

Result = TypeVar("Result")

_REMEMBERED_CHANGES = 1000


class TrainerPoint(SafePoint):
    COMMANDS = tuple(each for each in lifecycle.COMMANDS["trainer"] if each not in lifecycle.FOR_SITES)

    def __init__(self, member: Member, signals: Signals, owner: Owner | None) -> None:
        super().__init__(member, signals, owner)
        self._directory = member.options.checkpoint_directory()
        self.state = RunState(member, resumable=self._directory is not None, has_owner=owner is not None)
        self.state.description = self.owner.description = self.owner.description or self.state.description
        self.scoring = Scoring(member, self._directory, self._checkpoint_steps)
        self.state.capture_stopping = self.scoring.capture
        self.obstacle_to_abort: Callable[[Checkpoint], str | None] = lambda _: None
        self.aborting: Task | None = None
        self.ended_before: tuple[lifecycle.Finish, str | None] | None = None
        """How and why this run had ended, unless it is to be continued regardless."""
        self._saver: Saver | None = None
        self._since = Since()
        self._saved_at: object = None
        self._has_doubted_accumulation = False
        self._write_failure: CannotWrite | None = None
        self._restore_point = RestorePoint(wanted=owner is not None and owner.can_abort and not self._directory)

    def open(self) -> None:
        """Take the checkpoint directory, and restore from it if the run is to continue."""
        member, crew, carried = self.member, self._crew, self.owner.carried
        checkpoint, mode = carried, member.options.resume
        if crew.size > 1:
            settle_buckets(member.registry.modules.values())
        if directory := self._directory:
            shelf = crew.together("the start", lambda: Shelf(directory, self._settings.keep, crew.disk))
            self._saver = Saver(shelf, self._settings.checkpoint_every if crew.leads else None, member.gate.knock)
            shelf.prepare(member.registry.is_sharded())
            if not carried or mode == "never":
                stored = read_together(member, lambda: self._choose(shelf))
                self._since, checkpoint = shelf.read_since() if stored else Since(), carried or stored
        crew.decide("the start", self.scoring.open)
        if checkpoint is None:
            self.state.announce_branch()
            self._share_mark()
        else:
            self._return_to(checkpoint, be_patient=mode == "always")
            self._note_earlier_ending(checkpoint)
            self._owner_knows_of_hold = not (carried or checkpoint.outcome)
        if carried:
            self._write_since()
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
        self._write_since(terminated=reason)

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

    def _note_earlier_ending(self, checkpoint: Checkpoint) -> None:
        outcome, reason = checkpoint.outcome, checkpoint.reason
        if self._since.terminated is not None:
            outcome, reason = "terminated", self._since.terminated
        if outcome and self.member.options.resume == "auto":
            self.ended_before = outcome, reason
        elif self._since.terminated is not None:
            self._write_since(terminated=None)

    def _return_to(self, checkpoint: Checkpoint, be_patient: bool = False) -> None:
        self.state.return_to(checkpoint)
        self.member.checkpoint = str(checkpoint.path) if checkpoint.path else None
        if self._saver:
            self._saver.continue_from(checkpoint.step)
        self.scoring.continue_from(checkpoint.step, checkpoint.content.get("stopping"), be_patient)
        self._saved_at = None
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
        for change in self._changes_to_repeat():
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
            self._hold_for(CannotWrite(failure))
        elif failure:
            warn(f"{failure}. Training goes on, and the next checkpoint is tried when it is due.")

    def _find_what_is_due(self) -> tuple[str | None, int, bool, str | None]:
        verdict = self.scoring.attend(self._agreed.score)
        changes = [each.number for each in self._changes_to_repeat() if each.position <= self._position()]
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
        changes = (change.position[0] for change in self._changes_to_repeat())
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

    # `set`, which a restart repeats at the same safe point

    def _changes_to_repeat(self) -> list[Change]:
        return [change for change in self._since.changes if change.number > self.state.changes]

    def _remember_change(self, params: dict[str, Any], rates: dict[str, Rate]) -> None:
        made = self._changes_made()
        self.state.changes += 1
        change = Change(number=self.state.changes, position=self._position(), params=params, rates=rates)
        self._write_since(changes=[*made[-_REMEMBERED_CHANGES:], change])

    def _changes_made(self) -> list[Change]:
        return [change for change in self._since.changes if change.number <= self.state.changes]

    def _write_since(self, **fields: Any) -> None:
        self._since = self._since.model_copy(update=fields)
        if self._saver:
            self._saver.shelf.write_since(self._since)

    # Checkpoints

    def _save(self, written: Callable[[CannotWrite | None], None], ending: Ending | None = None) -> None:
        assert self._saver
        enclose, resume_from = self.owner.save_natively(ending is not None and ending.state == "completed")

        def note(result: Path | CannotWrite) -> None:
            if isinstance(result, Path):
                self.member.checkpoint = os.fspath(resume_from(result))
            written(result if isinstance(result, CannotWrite) else None)

        outcome = ending.state if ending and (ending.state == "completed" or ending.state == "terminated") else None
        # No restart from this checkpoint would make the weights again that are due before it.
        after = self.scoring.clerk.bookmark()
        self._saver.save(self._capture, after, note, outcome, ending.reason if ending else None, enclose)
        self._share_mark()
        self._saved_at = self._position(), self.state.changes

    def _capture(self, staging: Staging) -> dict[str, Any]:
        if not torch.distributed.is_initialized() and self.member.registry.is_sharded():
            raise BusrunError(
                "a sharded model is saved through its process group. Destroy that after the block, not in it."
            )
        return self._crew.together("a checkpoint", lambda: self.state.capture(staging))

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
        if error:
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
            if self._since.terminated is None and ending.state != "preempted":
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
                self._write_since(terminated=ending.reason or "")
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
        if saver and checkpoint.path:
            saver.shelf.go_back(checkpoint.path, saver.capture(self._capture))
        self._cut_stepping_short("abort")
        self._return_to(checkpoint)
        self._write_since(changes=self._changes_made())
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
