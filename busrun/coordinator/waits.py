"""Requests that are answered from the roster: `status` as soon as it is true, `wait` when its goal is reached."""

import math
from dataclasses import dataclass, field

from busrun.coordinator.commands import FIRST_PROGRESS_SECONDS, PROGRESS_SECONDS
from busrun.coordinator.effects import Route, Turn
from busrun.coordinator.roster import Member, Roster
from busrun.protocol.errors import BusrunError, TimedOut
from busrun.protocol.lifecycle import LIVE, describe_ending
from busrun.protocol.messages import Error, Progress, Reply, Status, Wait
from busrun.protocol.names import check_known, is_glob, listing, matches
from busrun.protocol.ranks import most_telling
from busrun.protocol.snapshot import Snapshot

LOST_SECONDS = 5.0
"""How long a wait outlasts a lost worker: a broken connection may heal, and a launcher may start it again."""


@dataclass
class Waiter:
    request: Wait
    client: Route
    deadline: float | None
    next_progress: float
    arrived: dict[str, list[Snapshot]] = field(default_factory=dict)
    behind: set[str] = field(default_factory=set)
    """The workers that were on the bus at the last look, and have yet to arrive."""
    absent: set[str] = field(default_factory=set)
    """Those that it names, and that were not on the bus then."""
    lost_since: dict[str, float] = field(default_factory=dict)


def has_reached(snapshot: Snapshot, goal: Wait) -> bool:
    if goal.state is not None:
        return snapshot.state == goal.state and snapshot.step >= (goal.step or 0)
    # A worker that is starting has yet to restore its step.
    return snapshot.state != "starting" and snapshot.step >= (goal.step or 0)


def describe_goal(goal: Wait) -> str:
    parts = [f"reach step {goal.step}"] if goal.step is not None else []
    parts += [f"be {goal.state}"] if goal.state else []
    return " and ".join(parts) or "start"


class Waits:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._waiters: dict[str, Waiter] = {}
        self._statuses: list[tuple[Route, Status, Member]] = []
        """Each waits for that member to rejoin, or to count as lost."""

    def routes(self) -> set[Route]:
        return {waiter.client for waiter in self._waiters.values()}

    def next_deadline(self) -> float:
        return min([each.deadline for each in self._waiters.values() if each.deadline is not None], default=math.inf)

    def status(self, turn: Turn, client: Route, request: Status) -> None:
        if problem := check_known(request.target, self._roster.members):
            turn.send(client, Error(id=request.id, code=BusrunError.code, message=problem))
            return
        members = [rank for each in self._roster.select(request.target) for rank in self._roster.ranks_of(each.name)]
        if awaited := next((member for member in reversed(members) if member.rejoining), None):
            self._statuses.append((client, request, awaited))
        else:
            turn.send(client, Reply(id=request.id, snapshots=self._roster.shown(members, turn.now)))

    def submit(self, turn: Turn, client: Route, request: Wait) -> None:
        deadline = None if request.timeout is None else turn.now + request.timeout
        waiter = self._waiters[request.id] = Waiter(request, client, deadline, turn.now + FIRST_PROGRESS_SECONDS)
        self._look(turn, waiter)

    def withdraw(self, turn: Turn, request_id: str, route: Route) -> None:
        if (waiter := self._waiters.get(request_id)) and waiter.client == route:
            self._fail(turn, waiter, BusrunError("the wait was withdrawn."))

    def members_changed(self, turn: Turn, names: set[str]) -> None:
        for waiter in list(self._waiters.values()):
            if any(self._is_news(waiter, name) for name in names):
                self._look(turn, waiter)
        postponed, self._statuses = self._statuses, []
        for client, request, awaited in postponed:
            if awaited.rejoining and any(each is awaited for each in self._roster.ranks_of(awaited.name)):
                self._statuses.append((client, request, awaited))
            else:
                self.status(turn, client, request)

    def disconnected(self, route: Route) -> None:
        self._waiters = {key: waiter for key, waiter in self._waiters.items() if waiter.client != route}
        self._statuses = [each for each in self._statuses if each[0] != route]

    def tick(self, turn: Turn) -> None:
        for waiter in list(self._waiters.values()):
            missing = self._look(turn, waiter)
            if missing and waiter.deadline is not None and turn.now >= waiter.deadline:
                self._fail(turn, waiter, TimedOut(f"timed out waiting for {missing}."))
            elif missing and turn.now >= waiter.next_progress:
                waiter.next_progress = turn.now + PROGRESS_SECONDS
                turn.send(waiter.client, Progress(id=waiter.request.id, text=f"waiting for {missing}"))

    def _is_news(self, waiter: Waiter, name: str) -> bool:
        """Most reports settle nothing, and are not worth a look at every worker that is waited for."""
        goal, ranks = waiter.request, self._roster.ranks_of(name)
        is_awaited = name in waiter.absent or name in waiter.behind or matches(name, goal.target)
        if name in waiter.arrived or not is_awaited:
            return False
        if not ranks or not all(each.live for each in ranks):
            return True
        waiter.lost_since.pop(name, None)
        if any(each.rejoining or not has_reached(each.snapshot, goal) for each in ranks):
            return False
        waiter.arrived[name] = [each.snapshot for each in ranks]
        waiter.behind.discard(name)
        waiter.absent.discard(name)
        return not (waiter.behind or waiter.absent)

    def _look(self, turn: Turn, waiter: Waiter) -> str | None:
        """Answer the waiter if its goal is reached or out of reach. Otherwise, say what is missing."""
        goal = waiter.request
        members = self._roster.select(goal.target)
        known = self._roster.members
        absent = [
            pattern
            for pattern in goal.target
            if not (any(matches(each.name, [pattern]) for each in members) if is_glob(pattern) else pattern in known)
        ]
        waiter.absent = {each for each in absent if not is_glob(each)}
        present = listing(known) or "none yet" if absent else ""
        missing, waiter.behind = [f"{pattern} to join (the workers are: {present})" for pattern in absent], set()
        for member in members:
            ranks = self._roster.ranks_of(member.name)
            behind = [each for each in ranks if each.rejoining or not has_reached(each.snapshot, goal)]
            snapshot = most_telling([each.snapshot for each in behind or ranks])
            if not behind:
                # Kept, because one worker may pass through the state before another gets to it.
                waiter.arrived[member.name] = [each.snapshot for each in ranks]
            elif member.name in waiter.arrived:
                continue
            elif self._is_gone_for_good(turn, waiter, snapshot):
                ending = describe_ending(snapshot.state, snapshot.step, snapshot.reason)
                self._fail(
                    turn,
                    waiter,
                    BusrunError(
                        f"{member.name} will not {describe_goal(goal)}: "
                        f"{f'rank {snapshot.rank}' if len(ranks) > 1 else 'it'} {ending}."
                    ),
                )
                return None
            else:
                waiter.behind.add(member.name)
                missing.append(f"{member.name} to {describe_goal(goal)} ({snapshot.state} at step {snapshot.step})")
        if missing:
            return listing(missing, most=5)
        del self._waiters[goal.id]
        turn.send(
            waiter.client,
            Reply(id=goal.id, snapshots=[each for member in members for each in waiter.arrived[member.name]]),
        )
        return None

    def _is_gone_for_good(self, turn: Turn, waiter: Waiter, snapshot: Snapshot) -> bool:
        if snapshot.state == "lost":
            return turn.now - waiter.lost_since.setdefault(snapshot.worker, turn.now) >= LOST_SECONDS
        waiter.lost_since.pop(snapshot.worker, None)
        return snapshot.state not in LIVE and snapshot.state != "preempted"

    def _fail(self, turn: Turn, waiter: Waiter, error: BusrunError) -> None:
        del self._waiters[waiter.request.id]
        turn.send(waiter.client, Error(id=waiter.request.id, code=error.code, message=str(error)))
