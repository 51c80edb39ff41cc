"""Who is on the bus, and where each of them stands."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from busrun.coordinator.effects import Publish, Remember, Route, Turn
from busrun.protocol.errors import BusrunError
from busrun.protocol.events import StateEvent
from busrun.protocol.lifecycle import LIVE
from busrun.protocol.messages import Hello, Launch
from busrun.protocol.model import Model
from busrun.protocol.names import is_glob, matches
from busrun.protocol.ranks import excuse_waiting, mark_laggards, progress_of
from busrun.protocol.snapshot import TIMELESS, Follower, Snapshot, name_taken

REJOIN_SECONDS = 2.0
"""How long a new coordinator waits for the workers that its predecessor knew, before it calls them lost."""
RANK_SECONDS = 10.0
"""The same for a worker's other ranks, once the first has joined."""
MOST_RANKS = 4096
SILENCE_SECONDS = 45.0
"""A running worker reports every few seconds, unless none of its threads can run."""
_SILENT = "its process does not answer: it is in a call that holds the GIL"


class StoredMember(Model):
    incarnation: str
    snapshot: Snapshot
    others: list[Snapshot] = []

    def supersedes(self, known: "StoredMember") -> bool:
        """For one that a worker has spilled: whether it tells of an end, or of steps, that the journal has missed."""
        own, theirs = self.snapshot, known.snapshot
        is_later = own.state not in LIVE or progress_of(own) > progress_of(theirs)
        return self.incarnation == known.incarnation and theirs.state in (*LIVE, "lost") and is_later


@dataclass
class Member:
    """One rank of a worker."""

    snapshot: Snapshot
    incarnation: str | None
    """None stands for a process that was launched and has not said hello yet."""
    route: Route | None = None
    commands: Sequence[str] = ()
    follower: Follower | None = None
    token: str | None = None
    launcher: Route | None = None
    predecessor: "Member | None" = None
    """Whom a launched process hides. It comes back if that process joins under another name."""
    others: "list[Member]" = field(default_factory=list)
    """For rank 0: the worker's other ranks."""
    expected_by: float = math.inf
    """When it counts as lost, if it has no connection by then."""
    moved_at: float = 0.0
    began_at: float = -math.inf
    silent_seconds: float = 0.0
    longest_silence: float | None = None
    """None until it has made a step."""

    @property
    def name(self) -> str:
        return self.snapshot.worker

    @property
    def live(self) -> bool:
        return self.snapshot.state in LIVE

    @property
    def rejoining(self) -> bool:
        return self.live and self.route is None and self.incarnation is not None


class Roster:
    def __init__(self, stored: Iterable[StoredMember], now: float) -> None:
        self.members: dict[str, Member] = {}
        """Each worker's rank 0."""
        for each in stored:
            ranks = [
                Member(one, each.incarnation, expected_by=now + REJOIN_SECONDS) for one in (each.snapshot, *each.others)
            ]
            self.members[each.snapshot.worker], ranks[0].others = ranks[0], ranks[1:]
        self._by_route: dict[Route, Member] = {}
        self._launchers: set[Route | None] = set()
        self._unsaved: set[str] = set()
        self._ticked_at = now
        self.changed: set[str] = set()
        """The names whose member has changed. Whoever reacts to that clears it."""

    def at(self, route: Route) -> Member | None:
        return self._by_route.get(route)

    def ranks_of(self, name: str) -> list[Member]:
        first = self.members.get(name)
        return [first, *first.others] if first else []

    def select(self, target: Sequence[str]) -> list[Member]:
        globs = [pattern for pattern in target if is_glob(pattern)]
        names = self.members.keys() & set(target)
        if globs:
            names |= {name for name in self.members if matches(name, globs)}
        return [self.members[name] for name in sorted(names)]

    def shown(self, members: Sequence[Member], now: float) -> list[Snapshot]:
        """With what only all of a worker's ranks together show."""
        return excuse_waiting(mark_laggards([(each.snapshot, now - each.moved_at) for each in members]))

    def routes(self) -> set[Route]:
        return {*self._by_route, *(member.launcher for member in self.members.values() if member.launcher)}

    def join(self, turn: Turn, route: Route, hello: Hello) -> Member:
        told, name = hello.snapshot, hello.snapshot.worker
        if not told.rank < told.world_size <= MOST_RANKS:
            raise BusrunError(f"a worker cannot be rank {told.rank} of {told.world_size}; the most is {MOST_RANKS}.")
        ranks = self.ranks_of(name)
        is_known = len(ranks) == told.world_size and ranks[0].incarnation == hello.incarnation
        if not is_known and (holder := next((each for each in ranks if each.route), None)):
            raise name_taken(holder.snapshot)
        if route in self._by_route and not (is_known and self._by_route[route] is ranks[told.rank]):
            raise BusrunError("this connection belongs to another worker already.")
        if hello.token:
            self._forget_launches(lambda member: member.token == hello.token and member.name != name)
        if not is_known:
            ranks = [
                Member(
                    _yet_to_join(told, rank), hello.incarnation, token=hello.token, expected_by=turn.now + RANK_SECONDS
                )
                for rank in range(told.world_size)
            ]
            self.members[name], ranks[0].others = ranks[0], ranks[1:]

        member = ranks[told.rank]
        if member.route:
            del self._by_route[member.route]
        member.route, member.commands, member.follower, member.token = (
            route,
            hello.commands,
            hello.follower,
            hello.token,
        )
        self._by_route[route], member.began_at = member, turn.now - hello.age
        self._store(turn, member, told, announce=not is_known or member.snapshot.state != told.state)
        return member

    def update(self, turn: Turn, member: Member, snapshot: Snapshot) -> None:
        if (snapshot.worker, snapshot.rank) != (member.name, member.snapshot.rank):
            raise BusrunError(f"{member.name!r} cannot report for rank {snapshot.rank} of {snapshot.worker!r}.")
        self._store(turn, member, snapshot, announce=snapshot.state != member.snapshot.state)

    def launched(self, turn: Turn, launcher: Route | None, launch: Launch) -> None:
        known = next((member for member in self.members.values() if member.token == launch.token), None)
        told = launch.snapshot
        self._launchers.add(launcher)
        if told.state == "starting":
            holder = self.members.get(told.worker)
            if known is None and not any(each.route for each in self.ranks_of(told.worker)):
                self.members[told.worker] = Member(
                    told, None, token=launch.token, launcher=launcher, predecessor=holder
                )
                self.changed.add(told.worker)
        elif known and known.incarnation is None and known.predecessor and launch.guessed:
            self._forget_launches(lambda member: member is known)
        elif known and known.incarnation is None:
            known.incarnation, known.launcher, known.predecessor = launch.token, None, None
            self.update(turn, known, told)
        elif known:
            for rank in self.ranks_of(known.name):
                if rank.live or rank.snapshot.state == "lost":
                    self._lose(turn, rank, told.reason)

    def disconnected(self, turn: Turn, route: Route, why: str) -> None:
        if member := self._by_route.get(route):
            self._lose(turn, member, why)
        if route in self._launchers:
            self._launchers.remove(route)
            self._forget_launches(lambda member: member.launcher == route)

    def tick(self, turn: Turn) -> None:
        # Counted in ticks, since this process may have been suspended along with its workers.
        elapsed, self._ticked_at = min(turn.now - self._ticked_at, 1.0), turn.now
        for first in self.members.values():
            for member in (first, *first.others):
                member.silent_seconds += elapsed
                if member.silent_seconds > SILENCE_SECONDS:
                    self._note_silence(member)
                if member.rejoining and turn.now >= member.expected_by:
                    has_joined = member.snapshot.pid
                    why = "it has not come back since the coordinator restarted" if has_joined else "it has not joined"
                    self._lose(turn, member, why)
        for name in list(self._unsaved):
            self._save(turn, name)

    def _note_silence(self, member: Member) -> None:
        snapshot, longest = member.snapshot, member.longest_silence
        is_watched = member.route and snapshot.state == "running" and longest is not None
        if is_watched and member.silent_seconds > 3 * (longest or 0):
            stall = {"stalled_seconds": float(round(member.silent_seconds)), "place": _SILENT}
            member.snapshot = snapshot.replace(**TIMELESS | stall)
            self.changed.add(member.name)

    def _lose(self, turn: Turn, member: Member, reason: str | None) -> None:
        self.update(turn, member, member.snapshot.replace(state="lost", reason=reason, **TIMELESS))

    def _store(self, turn: Turn, member: Member, snapshot: Snapshot, announce: bool) -> None:
        if progress_of(snapshot) != progress_of(member.snapshot) or announce:
            member.moved_at = turn.now
        before, silence, member.silent_seconds = member.snapshot, member.silent_seconds, 0.0
        # A worker of a release that has no rate reports only what has changed.
        has_stepped = snapshot.steps_per_second is not None and snapshot.step > before.step
        if before.state == "running" and (has_stepped or member.longest_silence is not None):
            member.longest_silence = max(member.longest_silence or 0, silence)
        member.snapshot = snapshot
        if not member.live and member.route:
            del self._by_route[member.route]
            member.route = None
        self.changed.add(member.name)
        self._unsaved.add(member.name)
        if announce:
            turn.do(Publish(StateEvent(time=turn.wall_time, worker=member.name, snapshot=snapshot)))
            self._save(turn, member.name)

    def _save(self, turn: Turn, name: str) -> None:
        self._unsaved.discard(name)
        member = self.members.get(name)
        if member and member.incarnation:
            others = [each.snapshot for each in member.others]
            turn.do(
                Remember(
                    "member",
                    name,
                    StoredMember(incarnation=member.incarnation, snapshot=member.snapshot, others=others),
                )
            )

    def _forget_launches(self, chosen: Callable[[Member], bool]) -> None:
        for member in [each for each in self.members.values() if each.incarnation is None and chosen(each)]:
            del self.members[member.name]
            if member.predecessor:
                self.members[member.name] = member.predecessor
            self.changed.add(member.name)


def _yet_to_join(sibling: Snapshot, rank: int) -> Snapshot:
    same = {name: getattr(sibling, name) for name in ("worker", "role", "world_size", "follows")}
    return Snapshot(**same, rank=rank, state="starting", host="", pid=0)
