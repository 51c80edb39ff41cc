"""`interrupt`, `resume`, `step` and `terminate`: whether the loop goes on."""

from collections.abc import Callable

from busrun.protocol import arguments as orders
from busrun.worker import states as s
from busrun.worker.control import Control
from busrun.worker.features.base import Feature, Handlers
from busrun.worker.features.offload import Offloading
from busrun.worker.gate import NEVER
from busrun.worker.orders import Task
from busrun.worker.progress import Progress


class Pacing(Feature):
    def __init__(self, control: Control, progress: Progress, offloading: Offloading, save: Callable[[], None]) -> None:
        self._control, self._progress, self._offloading, self._save = control, progress, offloading, save

    def handlers(self) -> Handlers:
        return {
            orders.Interrupt: self._interrupt,
            orders.Resume: self._resume,
            orders.Step: self._step,
            orders.Terminate: self._terminate,
        }

    def can_begin(self, arguments: orders.Arguments) -> bool:
        return not (isinstance(arguments, orders.Step) and isinstance(self._control.state.pace, s.Stepping))

    def next_due(self) -> int:
        pace = self._control.state.pace
        return pace.last if isinstance(pace, s.Stepping) else NEVER

    def release(self, cause: str) -> None:
        self._offloading.bring_back()
        self._control.send(s.Release(cause, self._progress.step))

    def _interrupt(self, task: Task, interrupt: orders.Interrupt) -> s.Applied:
        if interrupt.offload:
            self._offloading.check()
        if interrupt.checkpoint:
            self._save()
        self._control.hold(f"it was interrupted by {task.by}", "interrupt")
        if interrupt.offload:
            # The script's hooks expect their model where it was.
            self._control.tell_driver(holds=True)
            self._offloading.move_out()
        return s.Applied()

    def _resume(self, _task: Task, _resume: orders.Resume) -> s.Applied:
        self.release("resume")
        return s.Applied()

    def _step(self, task: Task, step: orders.Step) -> s.Deferred:
        self.release("step")
        self._control.send(s.MakeSteps(task.id, task.by, self._progress.step, step.n))
        return s.Deferred()

    def _terminate(self, task: Task, terminate: orders.Terminate) -> s.Deferred:
        reason = f"it was terminated by {task.by}"
        self._control.send(
            s.End(s.Ending("terminated", reason, task.id, "checkpoint" if terminate.checkpoint else "note"))
        )
        return s.Deferred()
