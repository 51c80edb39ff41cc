"""Commands on their way: each is followed on every worker until its fate is known."""

import hmac
import math
from dataclasses import dataclass, field

from busrun.coordinator.effects import Publish, Route, Turn
from busrun.coordinator.offers import Offers
from busrun.coordinator.roster import Member, Roster
from busrun.protocol.arguments import BY_COMMAND, COMMANDS, Arguments, cannot_obey, is_already_done
from busrun.protocol.codec import pack
from busrun.protocol.errors import BusrunError
from busrun.protocol.events import CommandEvent
from busrun.protocol.lifecycle import FINISHED, LIVE, Fate, describe_ending
from busrun.protocol.messages import Command, Obeyed, Order, Outcome, Progress, Recovered, Reply, Withdraw
from busrun.protocol.model import JsonValue
from busrun.protocol.names import check_known, listing, unknown_worker
from busrun.protocol.ranks import label_of, most_telling
from busrun.protocol.snapshot import Snapshot

WITHDRAW_SECONDS = 1.0
PIN_SECONDS = 0.05
FIRST_PROGRESS_SECONDS = 1.0
PROGRESS_SECONDS = 10.0
_MANY = 50

# These are references, which mean nothing to a reader of the journal.
_UNRECORDED_ARGUMENTS = ("blob", "weights", "run")


Seat = tuple[str, int]
"""A worker's name and a rank."""


@dataclass
class Delivery:
    snapshot: Snapshot
    incarnation: str | None
    sent_on: Route | None = None
    outcome: Outcome | None = None
    """Final."""
    under_way: Outcome | None = None
    """The worker's answer to a withdrawal that came too late."""


@dataclass
class Pending:
    request: Command
    order: Order
    client: Route | None
    """None once nobody waits for the reply. What is still open is followed for the journal's sake."""
    given_at: float
    deadline: float | None
    next_progress: float
    pin_at: float | None
    """When to tell the client whom the command is for. Most commands are over before then."""
    deliveries: dict[Seat, Delivery] = field(default_factory=dict)
    unsettled: set[Seat] = field(default_factory=set)
    withdrawing: bool = False

    def unsettled_of(self, name: str) -> list[Seat]:
        """In order of rank, and in a time that does not grow with the number of workers."""
        seats, rank = [], 0
        while (seat := (name, rank)) in self.deliveries:
            seats += [seat] * (seat in self.unsettled)
            rank += 1
        return seats

    @property
    def by(self) -> str:
        return self.order.by

    @property
    def skips_safe_point(self) -> bool:
        """Each rank then acts by itself. Any other command goes to all through rank 0, which alone can take it back."""
        return BY_COMMAND.get(self.request.name, Arguments).skips_safe_point(self.request.args)


class Commands:
    def __init__(self, roster: Roster, offers: Offers, secret: bytes) -> None:
        self._secret = secret
        self._roster = roster
        self._offers = offers
        self._pending: dict[str, Pending] = {}

    def routes(self) -> set[Route]:
        return {pending.client for pending in self._pending.values() if pending.client}

    def is_amid_many_answers(self) -> bool:
        return any(each.client and len(each.deliveries) >= _MANY for each in self._pending.values())

    def next_deadline(self) -> float:
        moments = [x for each in self._pending.values() for x in (each.deadline, each.pin_at) if x is not None]
        return min(moments, default=math.inf)

    def submit(self, turn: Turn, client: Route, by: str, request: Command) -> None:
        deadline = None if request.timeout is None else turn.now + request.timeout
        if pending := self._pending.get(request.id):
            if pending.by != by:
                raise BusrunError("another user's command has that id.")
            # Its client was taken for dead, and waits after all for what could not be taken back.
            pending.client, pending.withdrawing, pending.deadline = client, False, deadline
            return
        self._offers.note_lent(request.args.get("blob"))
        pending = Pending(
            request,
            self._sealed(request.id, request.name, request.args, by),
            client,
            turn.now - request.age,
            deadline,
            turn.now + FIRST_PROGRESS_SECONDS,
            turn.now + PIN_SECONDS,
        )
        for member in self._resolve(request):
            pinned = (request.pinned or {}).get(member.name)
            pending.deliveries[member.name, 0] = Delivery(member.snapshot, pinned or member.incarnation)
        pending.unsettled = set(pending.deliveries)
        self._pending[request.id] = pending
        self._advance_all(turn, pending, [name for name, _ in pending.deliveries])

    def acknowledged(self, turn: Turn, member: Member, command_id: str, outcome: Outcome) -> None:
        pending, seat = self._pending.get(command_id), (member.name, member.snapshot.rank)
        if pending is None or seat not in pending.unsettled:
            return
        delivery = pending.deliveries[seat]
        if delivery.incarnation != member.incarnation:
            return
        if outcome.fate == "pending":
            delivery.under_way = outcome
        else:
            self._settle(turn, pending, seat, outcome)
        self._reply_if_settled(turn, pending)

    def recall(self, turn: Turn, name: str, recent: list[Obeyed]) -> None:
        """The journal leaves out those that it has."""
        for each in recent:
            order = each.order
            genuine = self._sealed(order.id, order.name, order.args, order.by)
            if hmac.compare_digest(order.seal.encode(), genuine.seal.encode()) and order.id not in self._pending:
                turn.do(_event_of(order, name, each.outcome, turn.wall_time))

    def _sealed(self, command_id: str, name: str, args: dict[str, JsonValue], by: str) -> Order:
        seal = hmac.digest(self._secret, pack([command_id, name, args, by]), "sha256")[:16].hex()
        return Order(id=command_id, name=name, args=args, by=by, seal=seal)

    def members_changed(self, turn: Turn, names: set[str]) -> None:
        for pending in list(self._pending.values()):
            if affected := [name for name in sorted(names) if pending.unsettled_of(name)]:
                self._advance_all(turn, pending, affected)

    def withdraw(self, turn: Turn, command_id: str, by: str | None = None) -> None:
        pending = self._pending.get(command_id)
        if pending is None or pending.withdrawing or by not in (None, pending.by):
            return
        pending.withdrawing, pending.deadline = True, turn.now + WITHDRAW_SECONDS
        for seat in sorted(pending.unsettled):
            delivery = pending.deliveries[seat]
            if delivery.sent_on:
                turn.send(delivery.sent_on, Withdraw(id=command_id))
            elif seat in pending.unsettled and (seat[1] == 0 or pending.skips_safe_point):
                fate: Fate = "withdrawn" if pending.request.pinned is None else "unknown"
                self._conclude(turn, pending, seat, fate, "it had not joined the bus")
        self._reply_if_settled(turn, pending)

    def disconnected(self, turn: Turn, route: Route) -> None:
        for pending in list(self._pending.values()):
            if pending.client == route:
                pending.client = None
                self.withdraw(turn, pending.request.id)

    def tick(self, turn: Turn) -> None:
        for pending in list(self._pending.values()):
            if pending.pin_at is not None and turn.now >= pending.pin_at:
                pending.pin_at = None
                self._report_progress(turn, pending, "")
            if pending.deadline is not None and turn.now >= pending.deadline:
                if pending.withdrawing:
                    self._reply(turn, pending)
                else:
                    self.withdraw(turn, pending.request.id)
            elif turn.now >= pending.next_progress:
                pending.next_progress = turn.now + PROGRESS_SECONDS
                self._report_progress(turn, pending, _waiting_for(pending))

    def _resolve(self, request: Command) -> list[Member]:
        known = self._roster.members
        target = list(request.pinned or request.target)
        if problem := check_known(target, known):
            raise BusrunError(problem)
        selected = self._roster.select(target)
        if not selected:
            raise BusrunError(unknown_worker(target[0], known))
        # A glob means those whom the command can concern: one that finished last week should not make it fail.
        named = set(target)
        concerned = [
            each
            for each in selected
            if each.name in named
            or (each.snapshot.state not in FINISHED and request.name in COMMANDS[each.snapshot.role])
        ]
        return concerned or selected

    def _advance_all(self, turn: Turn, pending: Pending, names: list[str]) -> None:
        for name in names:
            ranks, first = self._roster.ranks_of(name), pending.deliveries[name, 0]
            if ranks and first.incarnation in (None, ranks[0].incarnation):
                # How many ranks it has is known only once one has joined.
                for rank, member in enumerate(ranks):
                    if (name, rank) not in pending.deliveries:
                        pending.deliveries[name, rank] = Delivery(member.snapshot, member.incarnation)
                        pending.unsettled.add((name, rank))
                if len(ranks) > 1:
                    self._refuse_if_incomplete(turn, pending, ranks)
            for seat in pending.unsettled_of(name):
                if seat in pending.unsettled:
                    self._advance(turn, pending, seat, ranks[seat[1]] if seat[1] < len(ranks) else None)
        self._reply_if_settled(turn, pending)

    def _refuse_if_incomplete(self, turn: Turn, pending: Pending, ranks: list[Member]) -> None:
        """A command that one rank could not acknowledge is not begun."""
        seat, worst = (ranks[0].name, 0), most_telling([each.snapshot for each in ranks])
        is_new = seat in pending.unsettled and not pending.deliveries[seat].sent_on and pending.request.pinned is None
        if is_new and worst.rank and worst.state not in LIVE | FINISHED and not pending.skips_safe_point:
            message = f"rank {worst.rank} {describe_ending(worst.state, worst.step, worst.reason)}"
            self._conclude(turn, pending, seat, "refused", message)

    def _advance(self, turn: Turn, pending: Pending, seat: Seat, member: Member | None) -> None:
        """Send the order, or settle it, if the member's present state allows either."""
        delivery, request = pending.deliveries[seat], pending.request
        maybe_applied = delivery.sent_on is not None or request.pinned is not None
        if member is None or delivery.incarnation not in (None, member.incarnation):
            self._conclude(turn, pending, seat, "unknown" if maybe_applied else "refused", "its process is gone")
            return
        if delivery.incarnation != member.incarnation and pending.pin_at is None:
            # The client has been told of no process, and would send the command again for any later one.
            pending.pin_at = turn.now
        delivery.snapshot, delivery.incarnation = member.snapshot, member.incarnation
        if not member.live:
            self._settle(turn, pending, seat, self._outcome_without(member, request, maybe_applied))
        elif member.route is None or member.route == delivery.sent_on:
            return
        elif request.pinned == {} and member.began_at > pending.given_at:
            # The client never heard whom it was for, and the process before this one may have applied it.
            self._conclude(turn, pending, seat, "unknown", "it was started again after the command was given")
        elif problem := cannot_obey(request.name, member.snapshot.role, member.commands):
            self._conclude(turn, pending, seat, "refused", problem)
        else:
            # After a reconnection the order goes out again. The worker knows its id, and applies it once.
            delivery.sent_on = member.route
            turn.send(member.route, pending.order)
            if pending.withdrawing:
                turn.send(member.route, Withdraw(id=request.id))

    def _outcome_without(self, member: Member, request: Command, maybe_applied: bool) -> Outcome:
        snapshot = member.snapshot
        if is_already_done(request.name, snapshot.state):
            return Outcome(fate="applied", snapshot=snapshot)
        if request.name == "weights" and (final := self._offers.final_of(member)):
            return Outcome(fate="applied", snapshot=snapshot, weights=None if snapshot.rank else final)
        # A worker that ends in good order has answered all that it applied, but only to the coordinator of that time.
        unknown = maybe_applied and (snapshot.state == "lost" or request.pinned is not None)
        message = f"it {describe_ending(snapshot.state, snapshot.step, snapshot.reason)}"
        return Outcome(fate="unknown" if unknown else "refused", snapshot=snapshot, message=message)

    def _conclude(self, turn: Turn, pending: Pending, seat: Seat, fate: Fate, message: str) -> None:
        self._settle(
            turn, pending, seat, Outcome(fate=fate, snapshot=pending.deliveries[seat].snapshot, message=message)
        )

    def _settle(self, turn: Turn, pending: Pending, seat: Seat, outcome: Outcome) -> None:
        pending.deliveries[seat].outcome = outcome
        pending.unsettled.discard(seat)
        request, (name, rank) = pending.request, seat
        if rank:
            return
        # The others may never hear of an order that rank 0 has not applied. Only a call has a fate of its own on each.
        is_own_fate = pending.skips_safe_point or (
            request.name == "call" and outcome.fate == "refused" and pending.deliveries[seat].sent_on
        )
        if outcome.fate != "applied" and not is_own_fate:
            for other in pending.unsettled_of(name):
                self._conclude(turn, pending, other, outcome.fate, outcome.message or "")
        turn.do(_event_of(pending.order, name, outcome, turn.wall_time))

    def _reply_if_settled(self, turn: Turn, pending: Pending) -> None:
        if not pending.unsettled:
            del self._pending[pending.request.id]
            self._reply(turn, pending)
        elif pending.withdrawing and all(
            pending.deliveries[name, 0].under_way and (name, 0) in pending.unsettled for name, _ in pending.unsettled
        ):
            self._reply(turn, pending)

    def _reply(self, turn: Turn, pending: Pending) -> None:
        if pending.client:
            silent = "it has not answered"
            outcomes = [
                each.outcome or each.under_way or Outcome(fate="pending", snapshot=each.snapshot, message=silent)
                for _, each in sorted(pending.deliveries.items())
            ]
            turn.send(pending.client, Reply(id=pending.request.id, outcomes=outcomes, timed_out=pending.withdrawing))
        pending.client = pending.deadline = None

    def _report_progress(self, turn: Turn, pending: Pending, text: str) -> None:
        if pending.client:
            pinned = {name: each.incarnation or "" for (name, _), each in pending.deliveries.items()}
            turn.send(pending.client, Progress(id=pending.request.id, text=text, pinned=pinned))


def recovery_event(recovered: Recovered, worker: str, time: float) -> Publish:
    order = Order(id=recovered.id, name="recover", args={"step": recovered.step, "action": recovered.action}, by=worker)
    return _event_of(order, worker, Outcome(fate="applied", snapshot=recovered.snapshot, message=recovered.text), time)


def _event_of(order: Order, worker: str, outcome: Outcome, time: float) -> Publish:
    event = CommandEvent(
        time=time,
        worker=worker,
        command=order.name,
        args={key: value for key, value in order.args.items() if key not in _UNRECORDED_ARGUMENTS},
        by=order.by,
        fate=outcome.fate,
        message=outcome.message,
        snapshot=outcome.snapshot,
    )
    return Publish(event, once=f"{order.id}/{worker}/{outcome.fate}")


def _waiting_for(pending: Pending) -> str:
    def describe(seat: Seat) -> str:
        delivery = pending.deliveries[seat]
        snapshot, name = delivery.snapshot, label_of(delivery.snapshot)
        if delivery.sent_on is None:
            return f"{name} to join the bus"
        reason = f": {snapshot.reason}" if snapshot.reason else ""
        return f"{name} to apply {pending.request.name} ({snapshot.state} at step {snapshot.step}{reason})"

    # One rank's refusal may be what the others wait for.
    refusals = (
        f". On {label_of(each.snapshot)}: {each.outcome.message}"
        for each in pending.deliveries.values()
        if each.outcome and each.outcome.fate == "refused"
    )
    return f"waiting for {listing(map(describe, pending.unsettled), most=5)}{next(refusals, '')}"
