"""A worker's machine at work: it takes events, keeps the state, and gives the answers that follow at once."""

import collections
import functools
import threading
from collections.abc import Sequence
from typing import Any

from busrun.checkpoint.files import CannotWrite, Checkpoint
from busrun.notices import say
from busrun.protocol.lifecycle import Fate
from busrun.protocol.lifecycle import State as Standing
from busrun.protocol.messages import Outcome
from busrun.protocol.snapshot import Snapshot
from busrun.worker import machine
from busrun.worker import states as s
from busrun.worker.features.base import Feature, overriding
from busrun.worker.loop.driver import LoopDriver
from busrun.worker.trace import Trace
from busrun.worker.worker import Worker


class Control:
    """For the training thread, on all ranks at once."""

    def __init__(self, worker: Worker, driver: LoopDriver, features: Sequence[Feature]) -> None:
        self.state = s.State()
        self.work: collections.deque[s.Work] = collections.deque()
        """For the safe point to do."""
        self.trace = Trace(worker.options.name, worker.ranks.rank)
        self.parking = threading.Lock()
        """Held to park or unpark, and by another thread that sends an event while the loop is parked."""
        self._worker, self._driver, self._features = worker, driver, features
        if worker.options.settings.start_interrupted and worker.can_be_resumed:
            self.state = s.State(pace=s.Held("it was started interrupted", is_initial=True))
        elif worker.options.settings.start_interrupted:
            say("start_interrupted is ignored: it needs a bus that is given, as by `busrun run` or $BUSRUN_BUS.")

    @property
    def held(self) -> s.Held | None:
        return self.state.pace if isinstance(self.state.pace, s.Held) else None

    @property
    def is_waiting(self) -> bool:
        return isinstance(self.state.loop, s.Waiting)

    @property
    def returning_to(self) -> Checkpoint | None:
        """From a restart or an abort, until the loop stands where that checkpoint was made."""
        return way.checkpoint if isinstance(way := self.state.way, s.GoingBack) else None

    @property
    def ending(self) -> s.Ending | None:
        return self.state.life.ending if isinstance(self.state.life, s.Ended) else None

    @property
    def is_aborting(self) -> bool:
        return bool(getattr(self.state.way, "commands", ()))

    @property
    def must_unwind(self) -> bool:
        return isinstance(self.state.way, s.GoingBack | s.Dropping)

    def task(self, kind: s.TaskKind) -> s.Task | None:
        return next((each for each in machine.tasks_in(self.state.task) if each.kind == kind), None)

    def send(self, event: s.Event, label: str | None = None) -> None:
        self.state, effects = machine.advance(self.state, event)
        self.trace.note(self._worker.progress.step, event, self.state, label)
        for effect in effects:
            match effect:
                case s.Acknowledge():
                    self.acknowledge(effect.command, effect.result)
                case s.Refuse():
                    self.refuse(effect.command, effect.reason, effect.fate)
                case s.Say():
                    say(effect.text)
                case s.UndoChange():
                    fate = "so what it changed was undone" if effect.change.undo() else "and it could not be undone"
                    self.refuse(effect.command, f"{effect.reason.rstrip('.')}, {fate}")
                case _:
                    self.work.append(effect)

    def hold(self, reason: str, cause: str, replaces: bool = False) -> None:
        self.send(s.Hold(reason, cause, self._worker.progress.step, replaces))

    def hold_for(self, error: CannotWrite) -> None:
        hold, notice = machine.hold_for(str(error), error.remedy, self._worker.progress.step)
        self.send(hold)
        say(notice.text)

    def stop_stepping(self, cause: str) -> None:
        self.send(s.StopStepping(cause, self._worker.progress.step))

    def request_end(self, reason: str) -> None:
        """For any thread. Code that runs only on the way back to a checkpoint is undone, and so is its request."""
        if self._driver.asked.end is None and not self.returning_to:
            self._driver.asked.end = reason
            self._worker.gate.knock()

    def acknowledge(self, command: str, result: Any = None) -> None:
        if self.held:
            self.tell_of_hold()
        self.show_standing()
        self._worker.answer(command, result=result)

    def refuse(self, command: str, reason: str, fate: Fate = "refused") -> None:
        self.show_standing()
        self._worker.answer(command, fate, reason)

    def wait_for(self, obstacle: str | None) -> None:
        """One that rank 0 has found, or none."""
        if event := machine.wait_for(self.state, obstacle):
            self.send(event)

    def find_obstacle(self) -> str | None:
        return next(filter(None, (feature.obstacle() for feature in self._obstructing)), None)

    @functools.cached_property
    def _obstructing(self) -> list[Feature]:
        return overriding(self._features, "obstacle")

    def standing(self) -> tuple[Standing, str | None]:
        state = self.state
        # An acknowledgement comes before the ranks have heard of the obstacle that its command has made or removed.
        is_ahead = self._worker.ranks.leads and not isinstance(state.loop, s.Parked)
        if is_ahead and (event := machine.wait_for(state, self.find_obstacle())):
            state, _ = machine.advance(state, event)
        return machine.standing(state, self._driver.asked.park)

    def show_standing(self) -> None:
        """In the next snapshot, which the caller sees to."""
        self._worker.standing = self.standing()

    def tell_of_hold(self) -> None:
        """Now, so that the script's hooks for it run before an acknowledgement or an offload."""
        self._driver.note_hold(True)

    def last_outcomes(self, snapshot: Snapshot) -> dict[str, Outcome]:
        """The answers that go with the goodbye."""
        return {
            command: Outcome(fate="refused" if refusal else "applied", snapshot=snapshot, message=refusal)
            for command, refusal in machine.last_answers(self.state, self._worker.progress.step).items()
        }
