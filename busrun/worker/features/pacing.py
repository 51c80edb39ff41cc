"""`interrupt`, `resume`, `step` and `terminate`: whether the loop goes on."""

from collections.abc import Callable

from busrun.gate import NEVER
from busrun.protocol import arguments as commands
from busrun.state.progress import Progress
from busrun.worker import states as s
from busrun.worker.commands import QueuedCommand
from busrun.worker.control import Control
from busrun.worker.features.base import Feature, Handlers
from busrun.worker.features.offload import Offloading


class Pacing(Feature):
    def __init__(self, control: Control, progress: Progress, offloading: Offloading, save: Callable[[], None]) -> None:
        self._control, self._progress, self._offloading, self._save = control, progress, offloading, save

    def handlers(self) -> Handlers:
        return {
            commands.Interrupt: self._interrupt,
            commands.Resume: self._resume,
            commands.Step: self._step,
            commands.Terminate: self._terminate,
        }

    def next_due(self) -> int:
        pace = self._control.state.pace
        return pace.last if isinstance(pace, s.Stepping) else NEVER

    def make_ready(self) -> None:
        """For a release that must not fail."""
        self._offloading.bring_back()

    def release(self, cause: str) -> None:
        self._offloading.bring_back()
        self._control.send(s.Release(cause, self._progress.step))

    def _interrupt(self, command: QueuedCommand, interrupt: commands.Interrupt) -> s.Applied:
        if interrupt.offload:
            self._offloading.check()
        if interrupt.checkpoint:
            self._save()
        self._control.hold(f"it was interrupted by {command.by}", "interrupt")
        if interrupt.offload:
            # The script's hooks expect their model where it was.
            self._control.tell_of_hold()
            self._offloading.move_out()
        return s.Applied()

    def _resume(self, _command: QueuedCommand, _resume: commands.Resume) -> s.Applied:
        self.release("resume")
        return s.Applied()

    def _step(self, command: QueuedCommand, step: commands.Step) -> s.Deferred:
        self.release("step")
        self._control.send(s.MakeSteps(command.id, command.by, self._progress.step, step.n))
        return s.Deferred()

    def _terminate(self, command: QueuedCommand, terminate: commands.Terminate) -> s.Deferred:
        reason = f"it was terminated by {command.by}"
        self._control.send(
            s.End(s.Ending("terminated", reason, command.id, "checkpoint" if terminate.checkpoint else "note"))
        )
        return s.Deferred()
