"""A trainer whose framework writes the model and the optimizer in a format of its own.

busrun's checkpoint then holds the rest: the position, the history's lineage, params and the random state.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from busrun.adapters.hosted import Adapter
from busrun.protocol.errors import UsageError
from busrun.state.checkpoint import CannotWrite, Checkpoint
from busrun.state.registry import Registry
from busrun.state.shelf import Shelf
from busrun.worker.member import Member
from busrun.worker.obeying import Ending
from busrun.worker.orders import Task
from busrun.worker.owner import Owner
from busrun.worker.signals import Signals
from busrun.worker.trainer_point import TrainerPoint


class NotSavedYet(BaseException):
    """The framework saves only once its hook has returned. The safe point then goes on where it was."""


class Framework(Owner):
    can_abort = False

    def choose(self, head: Checkpoint | None, at_or_before: Callable[[int], Checkpoint | None]) -> Checkpoint | None:
        """On rank 0: busrun's checkpoint for the place that the framework starts from."""
        raise NotImplementedError

    def resumes_from(self, checkpoint: Checkpoint) -> Path:
        raise NotImplementedError

    def note_written(self) -> None:
        """On the writer's thread of rank 0."""


class NativePoint(TrainerPoint):
    COMMANDS = tuple(each for each in TrainerPoint.COMMANDS if each != "abort")
    owner: Framework

    def __init__(self, member: Member, signals: Signals, owner: Owner | None) -> None:
        super().__init__(member, signals, owner)
        self._postponed: Task | None = None

    def reach(self) -> bool:
        """False if the framework has to save first."""
        try:
            return super().reach()
        except NotSavedYet:
            self._crew.adjourn()
            self._crew.schedule()
            self.member.gate.attention = True
            return False

    def _obey(self, task: Task) -> None:
        try:
            super()._obey(task)
        except NotSavedYet:
            self._postponed = task
            raise

    def _ask_leader(self) -> tuple[Task | None, str | None, int]:
        task, self._postponed = self._postponed, None
        return (task, self._obstacle, 0) if task else super()._ask_leader()

    def _choose(self, shelf: Shelf) -> Checkpoint | None:
        def at_or_before(step: int) -> Checkpoint | None:
            assert self._saver
            steps = [each.step for each in shelf.entries() if each.step <= step]
            return self._saver.read(steps[-1]) if steps else None

        return self.owner.choose(super()._choose(shelf), at_or_before)

    def _return_to(self, checkpoint: Checkpoint, be_patient: bool = False) -> None:
        super()._return_to(checkpoint, be_patient)
        self.member.checkpoint = str(self.owner.resumes_from(checkpoint))

    def _save(self, written: Callable[[CannotWrite | None], None], ending: Ending | None = None) -> None:
        def note(error: CannotWrite | None) -> None:
            if not error and self._crew.leads:
                self.owner.note_written()
            written(error)

        assert self._saver
        # The last write may yet need the framework's files as they are.
        self._saver.wait()
        super()._save(note, ending)


class NativeCallback(Adapter):
    def __init__(self, *, state: Mapping[str, Any] | None = None, role: str = "trainer", **keywords: Any) -> None:
        """It takes the keywords of `busrun.attach`. `state` is for what the framework does not save by itself."""
        if role != "trainer":
            raise UsageError(
                "this callback is for trainers. To score their weights, use busrun.attach(role='evaluator', ...) or "
                "busrun.Evaluator."
            )
        super().__init__("trainer", keywords)
        self._state = {} if state is None else state
        Registry(self._state)

    def _registry(self, native: Mapping[str, Any], own: Mapping[str, Any]) -> Registry:
        if taken := self._state.keys() & {*native, *own}:
            raise UsageError(f"state[{min(taken)!r}] is one that the callback registers by itself. Leave it out.")
        registry = Registry({**native, **own, **self._state})
        registry.saved_natively = set(native)
        return registry
