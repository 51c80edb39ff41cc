"""The federation as a worker whose steps are rounds. That gives it checkpoints, a history, evaluators and control."""

from collections.abc import Callable

from busrun.worker.member import Member
from busrun.worker.obeying import Ending
from busrun.worker.owner import Owner
from busrun.worker.signals import Signals
from busrun.worker.trainer_point import TrainerPoint


class FederatorPoint(TrainerPoint):
    # The sites could not follow it back to a checkpoint, or to other weights.
    COMMANDS = ("interrupt", "resume", "step", "terminate", "checkpoint", "stack", "weights")

    def __init__(self, member: Member, signals: Signals, owner: Owner | None) -> None:
        super().__init__(member, signals, owner)
        self.before_end: Callable[[Ending], None] = lambda _: None
        """Called for an end that is for good, before that is on disk. It may turn it into a preemption."""
        self.scoring.keeps_pace = True

    def attend(self) -> None:
        """A safe point, if anything asks for one."""
        if self.member.gate.attention or self.member.has_mail[0]:
            self.reach()

    def go_on(self, is_new: bool) -> None:
        """Past the checkpoint that it started from, and past that one's ending."""
        self.state.begin_loop(None)
        if self.state.returning_to:
            self.state.arrive()
        self.ended_before = None
        if self.commands.since.terminated is not None:
            self.commands.note_ending(None)
        if is_new and self.scoring.stopping:
            self.scoring.stopping.restore(None, (), be_patient=False)

    def count_round(self, values: dict[str, float]) -> None:
        progress = self._progress
        progress.filing_step = progress.step + 1
        self.member.recorder.log(values)
        progress.step = progress.epoch = progress.filing_step
        self.scoring.supplier.note_epoch_end()

    def commit(self, meanwhile: Callable[[], object]) -> None:
        """A safe point that returns when the present state is on disk. If the disk refuses, it holds."""
        assert self._saver
        while True:
            self.want_checkpoint()
            self.reach()
            meanwhile()
            self._saver.wait()
            if self._write_failure is None:
                return
            self.reach()

    def save(self) -> None:
        """With no safe point, and also while there is no model."""
        self._save_now()

    def wait_for_writer(self) -> None:
        assert self._saver
        self._saver.wait()

    def _save_ending(self, ending: Ending, checkpoint: bool) -> None:
        if ending.state != "preempted" and not self.state.returning_to:
            self.before_end(ending)
        if self._is_built():
            super()._save_ending(ending, checkpoint)
