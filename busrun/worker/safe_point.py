"""The safe point: the one place where a command, a signal or a request of the user's code changes a worker."""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

from pydantic import JsonValue

from busrun.notices import say
from busrun.protocol import arguments as orders
from busrun.protocol.errors import BusrunError
from busrun.protocol.lifecycle import State
from busrun.protocol.messages import Outcome, Weights
from busrun.protocol.names import model_key
from busrun.protocol.records import Mark
from busrun.protocol.snapshot import Snapshot
from busrun.state.checkpoint import CannotWrite
from busrun.state.devices import Offload
from busrun.state.modules import load_weights, weights_of
from busrun.state.weights import pack_weights, unpack_weights
from busrun.transport.channel import Channel
from busrun.worker.calls import call_exposed
from busrun.worker.courier import upload_modules
from busrun.worker.gate import NEVER
from busrun.worker.member import Member
from busrun.worker.orders import Task
from busrun.worker.owner import PARKED, Owner
from busrun.worker.signals import Signals


class Leave(BaseException):
    """Carries the loop from a safe point to the end of the `with` block. `except Exception` does not stop it."""


@dataclass
class Ending:
    state: State
    reason: str | None = None
    applied: list[str] = field(default_factory=list)


@dataclass
class Stepping:
    task: Task
    first: int
    last: int


class SafePoint:
    """What trainers and evaluators share. All of it runs on the training thread."""

    def __init__(self, member: Member, signals: Signals, owner: Owner | None) -> None:
        self.member = member
        self.owner = owner or Owner()
        self.ending: Ending | None = None
        self._signals = signals
        self._progress = member.progress
        self._hold: str | None = None
        """Why it holds."""
        self._stepping: Stepping | None = None
        self._requested_end: str | None = None
        self._end_is_blocked = False
        self._owner_knows_of_hold = False
        self._is_with_owner = False
        member.on_order = self._answer_while_parked
        self._offload = Offload(member.registry)
        self._settings = member.options.settings
        if self._settings.start_interrupted and member.link:
            self._hold = "it was started interrupted"
        elif self._settings.start_interrupted:
            say("start_interrupted is ignored: with no bus, nobody could resume this worker.")

    def pass_through(self) -> Generator[Any, None, bool]:
        """As `reach`, for a loop that may have an owner to hand its thread back to."""
        owner = self.owner
        while not self.reach():
            if not owner.is_parked:
                return False
            yield PARKED
            with owner.parking:
                owner.is_parked = False
        return True

    def reach(self, may_park: bool = True) -> bool:
        """True when the next step may be made; False if the loop has to unwind first. Raises Leave at the end."""
        member, gate, owner = self.member, self.member.gate, self.owner
        if member.link:
            member.link.give_turn()
        while not self.ending:
            gate.attention = False
            self._finish_stepping()
            self._do_what_is_due()
            owner.at_safe_point()
            if self._progress.step >= owner.park_at:
                owner.why_park = owner.why_park or "it has made the steps that its script asked for"
            if self._requested_end is not None and not self._end_is_blocked:
                self._end_as_requested()
            elif self._signals.received:
                self._preempt(f"it got {self._signals.received.name}")
            elif owner.why_leave:
                self._preempt(owner.why_leave)
            elif task := member.orders.begin_next(self._can_begin):
                self._obey(task)
                if self._must_return():
                    return False
            elif owner.why_park and may_park:
                self._park()
                return False
            elif self._hold is None and self._has_work():
                if self.tell_owner(holds=False):
                    continue
                member.become("running")
                gate.next_stop = min(self._stepping.last if self._stepping else NEVER, owner.park_at, self._next_due())
                if member.link:
                    member.link.give_turn()
                return True
            elif not self.tell_owner(holds=self._hold is not None):
                member.become(*self._standing())
                gate.wait()
        gate.attention = True
        raise Leave

    def request_end(self, reason: str) -> None:
        """For any thread."""
        if self._requested_end is None:
            self._requested_end = reason
            self.member.gate.knock()

    def complete(self) -> None:
        """The block has come to its end."""
        if not self.ending and self._requested_end is None and self._begin_finishing():
            self.reach(may_park=False)
        while not self.ending:
            reason = self._requested_end
            try:
                self._end(Ending("completed" if reason is None else "terminated", reason), checkpoint=True)
            except CannotWrite as error:
                if not self.member.link:
                    raise
                self._end_is_blocked = True
                self._hold_for(error)
                self.reach(may_park=False)

    def outcomes(self, snapshot: Snapshot) -> dict[str, Outcome]:
        """The answers that go with the goodbye."""
        assert self.ending
        answers = {order: Outcome(fate="applied", snapshot=snapshot) for order in self.ending.applied}
        if stepping := self._stepping:
            made, asked = self._progress.step - stepping.first, stepping.last - stepping.first
            message = (
                None if made >= asked else f"it made {made} of the {asked} steps, and then ended as {self.ending.state}"
            )
            answers[stepping.task.id] = Outcome(
                fate="refused" if message else "applied", snapshot=snapshot, message=message
            )
        return answers

    def open(self) -> None:
        """Prepare, once the name is the worker's."""

    def close(self, wait: bool) -> None:
        """Release what the worker holds, after work in the background is done if told to `wait`."""

    # What each role decides

    def _do_what_is_due(self) -> None:
        pass

    def _next_due(self) -> int:
        return NEVER

    def _has_work(self) -> bool:
        return True

    def _begin_finishing(self) -> bool:
        """Whether there is to be one more safe point, after the last step."""
        return False

    def _must_return(self) -> bool:
        """Whether the loop has to unwind before anything else is obeyed."""
        return False

    def _standing(self) -> tuple[State, str | None]:
        if self.owner.why_park and self._hold is None:
            return "interrupted", f"{self.owner.why_park}. Commands wait until its script calls run() again"
        return ("running", None) if self._hold is None else ("interrupted", self._hold)

    def _can_begin(self, arguments: orders.Arguments) -> bool:
        return not (self._stepping and isinstance(arguments, orders.Step))

    def _save_now(self) -> None:
        pass

    def _save_ending(self, ending: Ending, checkpoint: bool) -> None:
        pass

    def _remember_change(self, params: dict[str, Any], rates: dict[str, tuple[float, float]]) -> None:
        pass

    def _basis(self) -> Mark | None:
        return None

    def _obey_own(self, task: Task) -> None:
        raise NotImplementedError

    # The owner

    def tell_owner(self, holds: bool) -> bool:
        """True if that was news, on which the owner may have asked for something."""
        if holds == self._owner_knows_of_hold:
            return False
        self._owner_knows_of_hold = holds
        self._is_with_owner = True
        (self.owner.hold_begins if holds else self.owner.hold_ends)()
        self._is_with_owner = False
        return True

    def _park(self) -> None:
        self.tell_owner(holds=True)
        state, reason = self._standing()
        self.member.become(state, f"{reason}, and its script has yet to call run() again" if self._hold else reason)
        with self.owner.parking:
            self.owner.is_parked = True

    def _answer_while_parked(self, task: Task) -> bool:
        """On the link's thread. An interrupt is the one order that touches nothing of the script's."""
        with self.owner.parking:
            if (
                answered := self.owner.is_parked
                and task.arguments == orders.Interrupt()
                and self.member.orders.is_empty()
            ):
                self._cut_stepping_short("interrupt")
                self._hold = self._hold or f"it was interrupted by {task.by}"
                self.member.answer(task.id)
        return answered

    # Orders

    def _obey(self, task: Task) -> None:
        try:
            match task.arguments:
                case orders.Interrupt() as interrupt:
                    self._interrupt(task, interrupt)
                case orders.Resume():
                    self._release("resume")
                    self._acknowledge(task)
                case orders.Step(n=count):
                    self._release("step")
                    self._stepping = Stepping(task, self._progress.step, self._progress.step + count)
                case orders.Terminate(checkpoint=checkpoint):
                    self._terminate(task, checkpoint)
                case orders.Set(values=values):
                    params, rates = self.member.tuning.plan(values)
                    self._remember_change(params, rates)
                    self.member.tuning.apply(params, rates)
                    self._acknowledge(task)
                case orders.Call(function=name, arguments=arguments):
                    result = call_exposed(self.member.options.functions, name, arguments)
                    self._acknowledge(task, result)
                case orders.GetWeights(follower=follower):
                    self._send_weights(task, follower)
                case orders.LoadWeights():
                    load_weights(self.member.registry.model(), unpack_weights(task.modules["model"]))
                    self._acknowledge(task)
                case _:
                    self._obey_own(task)
        except BusrunError as error:
            if self._is_with_owner:
                raise
            self.member.standing = self._standing()
            self.member.answer(task.id, "refused", str(error))

    def _acknowledge(self, task: Task, result: JsonValue = None) -> None:
        if self._hold:
            self.tell_owner(holds=True)
        self.member.standing = self._standing()
        self.member.answer(task.id, result=result)

    def _interrupt(self, task: Task, interrupt: orders.Interrupt) -> None:
        if interrupt.checkpoint:
            self._save_now()
        self._cut_stepping_short("interrupt")
        self._hold = self._hold or f"it was interrupted by {task.by}"
        if interrupt.offload:
            self.tell_owner(holds=True)
            self._offload.move_out()
            self.member.measure_memory()
        self._acknowledge(task)

    def _bring_back(self) -> None:
        try:
            self._offload.move_back()
        except RuntimeError as error:
            raise BusrunError(f"its state cannot go back to the GPU, so it still holds: {error}") from None

    def _release(self, command: str) -> None:
        self._bring_back()
        self._cut_stepping_short(command)
        self._hold, self._end_is_blocked = None, False

    def _finish_stepping(self) -> None:
        if (stepping := self._stepping) and self._progress.step >= stepping.last:
            # What is due at this step comes first, so that the acknowledgement finds it done.
            self._do_what_is_due()
            self._stepping, self._hold = None, self._hold or f"it made the steps that {stepping.task.by} asked for"
            self._acknowledge(stepping.task)

    def _cut_stepping_short(self, command: str) -> None:
        if stepping := self._stepping:
            self._stepping = None
            made, asked = self._progress.step - stepping.first, stepping.last - stepping.first
            self.member.answer(
                stepping.task.id, "refused", f"it made {made} of the {asked} steps, and then came {command}"
            )

    def _send_weights(self, task: Task, follower: str | None) -> None:
        member, modules = self.member, self.member.registry.modules
        if follower is None:
            keys = [model_key(list(modules))]
        else:
            keys = [
                key for key in modules if all(each.wants(key) for each in member.followers if each.name == follower)
            ]
        parcel = {key: pack_weights(weights_of(modules[key]), copy=True) for key in keys}
        member.standing = self._standing()
        snapshot, basis = member.snapshot(), self._basis()

        def upload(channel: Channel) -> None:
            blobs = upload_modules(channel, parcel)
            weights = Weights(step=snapshot.step, basis=basis, modules=blobs, available=list(modules))
            member.answer(task.id, applied_at=snapshot, weights=weights)

        assert member.courier
        member.courier.send(upload, lambda error: member.answer(task.id, "refused", str(error)))

    # Endings

    def _terminate(self, task: Task, checkpoint: bool) -> None:
        try:
            self._end(Ending("terminated", f"it was terminated by {task.by}", [task.id]), checkpoint)
        except CannotWrite as error:
            self._hold_for(error)
            raise BusrunError(f"{error}. It holds; make room and try again, or terminate with no checkpoint.") from None

    def _end_as_requested(self) -> None:
        try:
            self._end(Ending("terminated", self._requested_end), checkpoint=True)
        except CannotWrite as error:
            if not self.member.link:
                raise
            self._end_is_blocked = True
            self._hold_for(error)

    def _preempt(self, reason: str) -> None:
        try:
            self._end(Ending("preempted", reason), checkpoint=True)
        except CannotWrite as error:
            say(f"{error}. A restart continues from the checkpoint before.")
            self.ending = Ending("preempted", f"{reason}, and {error}")

    def _end(self, ending: Ending, checkpoint: bool) -> None:
        self._save_ending(ending, checkpoint)
        self.ending = ending
        if ending.state != "preempted":
            # The script goes on after the block, and expects its model where it put it.
            try:
                self._offload.move_back()
            except RuntimeError:
                say("the GPU has no room, so the model and the optimizer stay on the CPU.")

    def _hold_for(self, error: BusrunError) -> None:
        self._cut_stepping_short("a failed checkpoint")
        self._hold = f"{error}. Make room, then resume"
        say(f"{self._hold}.")
