"""Who is on the bus, and where each of them stands."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from busrun.coordinator.effects import Publish, Remember, Route, Turn
from busrun.protocol.errors import BusrunError
from busrun.protocol.events import StateEvent
from busrun.protocol.lifecycle import LIVE
from busrun.protocol.messages import Follower, Hello, Launch
from busrun.protocol.model import Model
from busrun.protocol.names import is_glob, matches
from busrun.protocol.snapshot import Snapshot, name_taken

REJOIN_SECONDS = 2.0
"""How long a new coordinator waits for the workers that its predecessor knew, before it calls them lost."""


class StoredMember(Model):
    incarnation: str
    snapshot: Snapshot


@dataclass
class Member:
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
        self.members = {each.snapshot.worker: Member(each.snapshot, each.incarnation) for each in stored}
        self._by_route: dict[Route, Member] = {}
        self._rejoin_deadline = now + REJOIN_SECONDS
        self._unsaved: set[str] = set()
        self.changed: set[str] = set()
        """The names whose member has changed. Whoever reacts to that clears it."""

    def at(self, route: Route) -> Member | None:
        return self._by_route.get(route)

    def select(self, target: Sequence[str]) -> list[Member]:
        globs = [pattern for pattern in target if is_glob(pattern)]
        names = self.members.keys() & set(target)
        if globs:
            names |= {name for name in self.members if matches(name, globs)}
        return [self.members[name] for name in sorted(names)]

    def routes(self) -> set[Route]:
        return {*self._by_route, *(member.launcher for member in self.members.values() if member.launcher)}

    def join(self, turn: Turn, route: Route, hello: Hello) -> Member:
        name = hello.snapshot.worker
        holder = self.members.get(name)
        if holder and holder.route and holder.incarnation != hello.incarnation:
            raise name_taken(holder.snapshot)
        if route in self._by_route and self._by_route[route] is not holder:
            raise BusrunError("this connection belongs to another worker already.")
        if hello.token:
            self._forget_launches(lambda member: member.token == hello.token and member.name != name)
        if holder and holder.route:
            del self._by_route[holder.route]

        member = Member(hello.snapshot, hello.incarnation, route, hello.commands, hello.follower, hello.token)
        self.members[name] = self._by_route[route] = member
        same = holder and (holder.incarnation, holder.snapshot.state) == (hello.incarnation, hello.snapshot.state)
        self._store(turn, member, hello.snapshot, announce=not same)
        return member

    def update(self, turn: Turn, member: Member, snapshot: Snapshot) -> None:
        if snapshot.worker != member.name:
            raise BusrunError(f"{member.name!r} cannot report for {snapshot.worker!r}.")
        self._store(turn, member, snapshot, announce=snapshot.state != member.snapshot.state)

    def launched(self, turn: Turn, launcher: Route | None, launch: Launch) -> None:
        known = next((member for member in self.members.values() if member.token == launch.token), None)
        told = launch.snapshot
        if told.state == "starting":
            holder = self.members.get(told.worker)
            if known is None and not (holder and holder.route):
                self.members[told.worker] = Member(
                    told, None, token=launch.token, launcher=launcher, predecessor=holder
                )
                self.changed.add(told.worker)
        elif known and known.incarnation is None and known.predecessor and launch.guessed:
            self._forget_launches(lambda member: member is known)
        elif known and known.incarnation is None:
            known.incarnation, known.launcher, known.predecessor = launch.token, None, None
            self.update(turn, known, told)
        elif known and (known.live or known.snapshot.state == "lost"):
            self._lose(turn, known, told.reason)

    def disconnected(self, turn: Turn, route: Route) -> None:
        if member := self._by_route.get(route):
            self._lose(turn, member, "its connection broke: it was killed, stopped or cut off")
        self._forget_launches(lambda member: member.launcher == route)

    def tick(self, turn: Turn) -> None:
        if turn.now >= self._rejoin_deadline:
            for member in self.members.values():
                if member.rejoining:
                    self._lose(turn, member, "it has not come back since the coordinator restarted")
        for name in list(self._unsaved):
            self._save(turn, name)

    def _lose(self, turn: Turn, member: Member, reason: str | None) -> None:
        self.update(turn, member, member.snapshot.model_copy(update={"state": "lost", "reason": reason}))

    def _store(self, turn: Turn, member: Member, snapshot: Snapshot, announce: bool) -> None:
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
            turn.do(Remember("member", name, StoredMember(incarnation=member.incarnation, snapshot=member.snapshot)))

    def _forget_launches(self, chosen: Callable[[Member], bool]) -> None:
        for member in [each for each in self.members.values() if each.incarnation is None and chosen(each)]:
            del self.members[member.name]
            if member.predecessor:
                self.members[member.name] = member.predecessor
            self.changed.add(member.name)
