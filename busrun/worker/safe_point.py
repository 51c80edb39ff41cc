"""The safe point: the one place where a command, a signal or a request of the user's code changes a worker."""

import signal
import threading
from collections.abc import Generator
from typing import Any

from busrun.protocol import arguments as orders
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import new_id
from busrun.worker.gate import NEVER
from busrun.worker.member import Member
from busrun.worker.obeying import Obeying
from busrun.worker.orders import Task
from busrun.worker.owner import PARKED, Owner
from busrun.worker.signals import Signals
from busrun.worker.wishes import Wishes, agree

# How far a rank has come that waits for the others there.
AFTER_BATCHES, AFTER_EVALUATION, AFTER_BLOCK = 1, 2, 3


class Leave(BaseException):
    """Carries the loop from a safe point to the end of the `with` block. `except Exception` does not stop it."""


class SafePoint(Obeying):
    """What trainers and evaluators share. With several ranks, rank 0 decides what only it can know, and all act."""

    def __init__(self, member: Member, signals: Signals, owner: Owner | None) -> None:
        super().__init__(member, owner)
        self.requested_end: str | None = None
        self._signals = signals
        self._agreed = Wishes()
        self._lingers = 0
        self._may_park = True
        member.on_order = self._answer_while_parked

    def pass_through(self, is_meeting: bool = False) -> Generator[Any, None, bool]:
        """As `reach`, for a loop that may have an owner to hand its thread back to."""
        if is_meeting:
            self._crew.schedule()
        while not self.reach():
            if not self.owner.is_parked:
                return False
            yield PARKED
            with self.owner.parking:
                self.owner.is_parked = False
        return True

    def linger(self, after: int) -> Generator[Any, None, bool]:
        """Stay at a safe point until all ranks have come this far. False if the loop has to unwind first."""
        self._lingers = after
        try:
            while (yield from self.pass_through(is_meeting=True)):
                if self._agreed.lingers == after:
                    return True
            return False
        finally:
            self._lingers = 0

    def wait_for_all(self, after: int) -> None:
        """As `linger`, where there is no loop to unwind or to park."""
        self._may_park = False
        try:
            self._agreed = Wishes()
            while self._agreed.lingers != after:
                for _ in self.linger(after):
                    pass
        finally:
            self._may_park = True

    def reach(self) -> bool:
        """True when the next step may be made; False if the loop has to unwind first. Raises Leave at the end."""
        link, gate = self.member.link, self.member.gate
        if self.member.is_inherited:
            return True
        if link:
            link.give_turn()
        if self.member.is_frozen:
            threading.Event().wait()
        if not (self.ending or self._crew.convene()):
            return True
        while not self.ending:
            gate.attention = False
            goes_on = self._hold_a_round()
            if goes_on is not None:
                if link and goes_on:
                    link.give_turn()
                return goes_on
        gate.attention = True
        raise Leave

    def request_end(self, reason: str) -> None:
        """For any thread."""
        if self.requested_end is None:
            self.requested_end = reason
            self.member.gate.knock()

    def complete(self) -> None:
        """The block has come to its end."""
        if not self.ending and self._crew.size > 1:
            self.wait_for_all(AFTER_BLOCK)
        if not self.ending and self._agreed_end() is None and self._begin_finishing():
            self.wait_for_all(AFTER_BLOCK)
        while not self.ending:
            self._end_or_hold(self._agreed_end())
            if not self.ending:
                self.wait_for_all(AFTER_BLOCK)

    def open(self) -> None:
        """Prepare, once the name is the worker's."""

    def close(self, wait: bool) -> None:
        """Release what the worker holds, after work in the background is done if told to `wait`."""

    # What each role decides

    def _do_what_is_due(self) -> None:
        pass

    def _next_due(self) -> int:
        return NEVER

    def _begin_finishing(self) -> bool:
        """Whether there is to be one more safe point, after the last step."""
        return False

    def _must_return(self) -> bool:
        """Whether the loop has to unwind before anything else is obeyed."""
        return False

    def _can_begin(self, arguments: orders.Arguments) -> bool:
        return not (self._stepping and isinstance(arguments, orders.Step))

    def _own_score(self) -> tuple[float, float] | None:
        return None

    def _make_restore_point(self) -> None:
        raise NotImplementedError

    # A meeting

    def _hold_a_round(self) -> bool | None:
        """Do the one most pressing thing. None if the meeting goes on, and otherwise what `reach` returns."""
        owner = self.owner
        # An abort comes before all that is due, since that would save, score or send what it is to discard.
        owner.catch_up_to_abort()
        self._agreed = wishes = agree(self._crew.confer(self._wishes))
        if wishes.signal:
            self._signals.received = self._signals.received or signal.Signals(wishes.signal)
        if wishes.command == "abort":
            return self._obey_owner(Task(new_id(), orders.Abort(), "its script", is_local=True))
        self._do_what_is_due()
        if (stepping := self._stepping) and wishes.has_stepped:
            self._stepping, self._hold = None, self._hold or f"it made the steps that {stepping.task.by} asked for"
            self._acknowledge(stepping.task)
        elif wishes.command:
            return self._obey_owner(None)
        elif wishes.has_requests:
            owner.serve_requests()
        elif self._agreed.end is not None and not self._end_is_blocked:
            self._end_or_hold(self._agreed.end)
        elif wishes.signal or wishes.leave:
            self._preempt(wishes.leave or f"it got {signal.Signals(wishes.signal or 0).name}")
        else:
            return self._obey_or_go_on(wishes)
        return None

    def _obey_or_go_on(self, wishes: Wishes) -> bool | None:
        member, owner = self.member, self.owner
        if self._lingers and self._must_return():
            # An abort is under way, and no hold must keep it from its end.
            self._crew.adjourn()
            return True
        task, self._obstacle, next_due = self._ask_leader()
        if task:
            self._obey(task)
            return self._unwind_if_need_be()
        if wishes.park and wishes.may_park:
            owner.why_park = wishes.park
            self._park()
            return False
        if self.tell_owner(holds=self._hold is not None):
            return None
        if self._hold is not None or self._obstacle is not None:
            member.become(*self._standing())
            self._crew.wait()
            return None
        member.become("running")
        member.gate.next_stop = min(self._stepping.last if self._stepping else NEVER, owner.park_at, next_due)
        self._crew.adjourn()
        return True

    def _wishes(self) -> Wishes:
        owner, step, received = self.owner, self._progress.step, self._signals.received
        has_made_its_steps = "it has made the steps that its script asked for" if step >= owner.park_at else None
        return Wishes(
            end=self.requested_end,
            signal=received and int(received),
            leave=owner.why_leave,
            park=owner.why_park or has_made_its_steps,
            may_park=self._may_park,
            has_stepped=self._stepping is not None and step >= self._stepping.last,
            lingers=self._lingers,
            score=self._own_score(),
            command=owner.command,
            has_requests=owner.has_requests(),
        )

    def _agreed_end(self) -> str | None:
        """A lone rank need not wait for a meeting to agree with itself."""
        return self._agreed.end if self._crew.size > 1 else self.requested_end

    def _ask_leader(self) -> tuple[Task | None, str | None, int]:
        crew, task = self._crew, None

        def look() -> tuple[Any, str | None, int]:
            nonlocal task
            task = self.member.orders.begin_next(self._can_begin)
            return task and crew.size > 1 and task.describe(), self._find_obstacle(), self._next_due()

        description, obstacle, next_due = crew.decide("an order", look)
        if description:
            task = task or Task.described_by(description)
            task.modules = {key: crew.spread("weights", task.modules[key]) for key in task.modules}
        return task, obstacle, next_due

    def _unwind_if_need_be(self) -> bool | None:
        if self.ending or not self._must_return():
            return None
        self._crew.adjourn()
        self._crew.schedule()
        return False

    # The owner

    def _obey_owner(self, abort: Task | None) -> bool | None:
        owner = self.owner
        if owner.command == self._agreed.command:
            owner.command = None
        try:
            if abort:
                owner.why_park = "it was aborted by its script"
                self._obey_own(abort)
            else:
                self._make_restore_point()
        except BusrunError as error:
            # Raised once the loop has parked, so that it does not fail the run.
            owner.refusal = BusrunError(f"{self._agreed.command} failed: {error}")
            owner.why_park = f"its script's {owner.refusal}"
        return self._unwind_if_need_be()

    def _park(self) -> None:
        self.tell_owner(holds=True)
        state, reason = self._standing()
        self.member.become(state, f"{reason}, and its script has yet to call run() again" if self._hold else reason)
        with self.owner.parking:
            self.owner.is_parked = True

    def _answer_while_parked(self, task: Task) -> bool:
        """On the link's thread. An interrupt is the one order that touches nothing of the script's."""
        is_simple = task.arguments == orders.Interrupt() and self._crew.size == 1 and self.member.orders.is_empty()
        with self.owner.parking:
            if answered := self.owner.is_parked and is_simple:
                self._cut_stepping_short("interrupt")
                self._hold = self._hold or f"it was interrupted by {task.by}"
                self.member.answer(task.id)
        return answered
