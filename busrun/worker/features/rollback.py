"""`rollback`: back to a checkpoint, and from there on to the step that was asked for."""

import threading

from msgspec import Struct

from busrun.checkpoint.lines import Route
from busrun.gate import NEVER
from busrun.notices import say
from busrun.protocol import arguments as commands
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Message, Withdraw
from busrun.worker import states as s
from busrun.worker.commands import QueuedCommand
from busrun.worker.control import Control
from busrun.worker.features.base import Feature, Handlers
from busrun.worker.features.going_back import GoingBack
from busrun.worker.features.pacing import Pacing
from busrun.worker.link.repeats import check_repeats
from busrun.worker.requests import RankRequests
from busrun.worker.worker import Worker


class _Journey(Struct):
    command: QueuedCommand
    route: Route
    first_step: int
    left_at: str
    """The name of the discarded checkpoint that has the state from before."""
    is_withdrawn: bool = False


class Rollback(Feature):
    def __init__(self, worker: Worker, control: Control, going_back: GoingBack, pacing: Pacing) -> None:
        self._worker, self._control, self._going_back, self._pacing = worker, control, going_back, pacing
        self._journey: _Journey | None = None
        self._lock = threading.Lock()
        self._can_be_withdrawn: str | None = None
        self._is_withdrawal_asked = False

    def handlers(self) -> Handlers:
        return {commands.Rollback: self._rollback}

    def hear(self, message: Message) -> bool:
        with self._lock:
            if is_ours := isinstance(message, Withdraw) and message.id == self._can_be_withdrawn:
                self._is_withdrawal_asked = True
                self._worker.gate.knock()
        return is_ours

    def next_due(self) -> int:
        return self._journey.route.step if self._journey else NEVER

    def turns_back(self, requests: RankRequests) -> bool:
        journey = self._journey
        if journey is None or journey.is_withdrawn or not self._worker.ranks.decide("a rollback", self._is_taken_back):
            return False
        try:
            self._going_back.go(self._going_back.find(lambda reach: reach.route_to(journey.left_at)))
        except BusrunError as error:
            self._worker.answer(journey.command.id, "pending", f"it could not be taken back: {error}")
            return False
        task, journey.is_withdrawn = self._control.task("rollback"), True
        assert task
        self._control.send(s.BeginTask(task._replace(doing="it returns to where it was before a rollback")))
        if task.hold_before:
            self._control.hold(task.hold_before.reason, "rollback")
        return True

    def settle(self, requests: RankRequests) -> None:
        worker, journey = self._worker, self._journey
        if journey is None or not (journey.is_withdrawn or worker.progress.step >= journey.route.step):
            return
        self._journey = None
        if journey.is_withdrawn:
            self._control.send(s.EndTask("rollback", "it is where it was before", "withdrawn"))
            return
        reason = f"it was rolled back to step {journey.route.step} by {journey.command.by}"
        if doubt := check_repeats(worker, worker.options.name, journey.route.line.lineage, journey.first_step):
            reason = f"{reason}, but {doubt}"
        self._control.hold(reason, "rollback", replaces=True)
        self._control.send(s.EndTask("rollback"))

    def begin_saving_end(self, ending: s.Ending) -> None:
        journey, self._journey = self._journey, None
        if journey:
            end = f"ended as {ending.state} at step {self._worker.progress.step}. A start goes on from there"
            self._control.send(s.EndTask("rollback", f"it went back to step {journey.first_step}, and {end}"))

    def _is_taken_back(self) -> bool:
        assert self._journey
        with self._lock:
            is_asked, self._is_withdrawal_asked = self._is_withdrawal_asked, False
            if self._worker.progress.step >= self._journey.route.step and not is_asked:
                self._can_be_withdrawn = None
        return is_asked

    def _rollback(self, command: QueuedCommand, rollback: commands.Rollback) -> s.Deferred:
        worker, control = self._worker, self._control
        if worker.round is not None:
            raise BusrunError("a site cannot make its rounds again. `abort` takes it to a checkpoint")
        with self._lock:
            self._can_be_withdrawn, self._is_withdrawal_asked = command.id, False
        stop = s.StopStepping("rollback", worker.progress.step)
        try:
            route, hold_before = self._going_back.find(lambda reach: reach.route_to(rollback.to)), control.held
            left_at = self._going_back.go(route)
        except BusrunError:
            self._can_be_withdrawn = None
            raise
        control.send(stop)
        self._pacing.release("rollback")
        self._journey = _Journey(command, route, step := worker.progress.step, left_at)
        doing = f"it makes the steps from {step} to {route.step} again, for a rollback" if route.step > step else None
        control.send(s.BeginTask(s.Task("rollback", doing, command.id, hold_before)))
        if doing and worker.ranks.leads:
            say(f"{doing}.")
        return s.Deferred()
