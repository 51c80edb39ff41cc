"""The coordinator's decisions: an input comes in, and effects go out. No sockets, threads, disks or clocks."""

import itertools
from collections.abc import Iterable, Mapping, Set
from typing import Any

from busrun.coordinator.alerts import Alerts, Told
from busrun.coordinator.commands import Commands, recovery_event
from busrun.coordinator.effects import FileRecords, Route, Send, SendWhenStored, Turn
from busrun.coordinator.following import Backlog, Source
from busrun.coordinator.offers import Offers
from busrun.coordinator.roster import Member, Roster, StoredMember
from busrun.coordinator.waits import Waits
from busrun.protocol import messages
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Error, Message, Ping, Reply

_MOST_PROBES = 500

Memory = Mapping[str, Mapping[str, Any]]
"""What earlier coordinators were asked to remember, by topic and name."""


class CoordinatorState:
    def __init__(self, memory: Memory, now: float, secret: bytes = b"", alerts_of: str | None = None) -> None:
        """`alerts_of` is the bus as alerts name it, if there are any."""
        self.roster = Roster(map(StoredMember.parse, memory.get("member", {}).values()), now)
        self.offers = Offers(
            self.roster,
            {name: Source.parse(value) for name, value in memory.get("source", {}).items()},
            {name: Backlog.parse(value) for name, value in memory.get("backlog", {}).items()},
        )
        self._commands = Commands(self.roster, self.offers, secret)
        self._waits = Waits(self.roster)
        told = {name: Told.parse(value) for name, value in memory.get("alert", {}).items()}
        self._alerts = Alerts(self.roster, told, alerts_of) if alerts_of else None
        self._unprobed: set[Route] = set()

    def receive(self, turn: Turn, route: Route, user: str, message: Message) -> None:
        try:
            if isinstance(message, messages.FromWorker):
                self._from_worker(turn, route, message)
            else:
                self._from_client(turn, route, user, message)
        except BusrunError as error:
            turn.send(route, Error(id=message.id, code=error.code, message=str(error)))
        self._react(turn)

    def launched(self, turn: Turn, launch: messages.Launch) -> None:
        """A launch by the process that this coordinator is embedded in."""
        self._launch(turn, None, launch)
        self._react(turn)

    def disconnected(
        self, turn: Turn, route: Route, why: str = "its connection broke: it was killed, stopped or cut off"
    ) -> None:
        self.roster.disconnected(turn, route, why)
        self._waits.disconnected(route)
        self._commands.disconnected(turn, route)
        self._react(turn)

    def tick(self, turn: Turn, is_last: bool = False) -> None:
        self.roster.tick(turn)
        self._react(turn)
        if self._alerts:
            self._alerts.tick(turn, is_last)
        self._commands.tick(turn)
        self._waits.tick(turn)

    def probe(self, turn: Turn, others: Iterable[Route] = (), heard: Set[Route] = frozenset()) -> None:
        """ZeroMQ tells of a closed connection only to someone who sends on it.

        On a large bus the connections take turns, and one that was `heard` since the last probe misses its turn.
        """
        ping, routes = Ping(), self.roster.routes() | self._commands.routes() | self._waits.routes() | set(others)
        if len(routes) > _MOST_PROBES:
            waiting = (self._unprobed & routes) or routes
            routes = set(itertools.islice(waiting - heard, _MOST_PROBES))
            self._unprobed = waiting - routes - heard
        for route in routes:
            turn.send(route, ping)

    def is_amid_many_answers(self) -> bool:
        return self._commands.is_amid_many_answers()

    def next_deadline(self) -> float:
        return min(self._commands.next_deadline(), self._waits.next_deadline())

    def _react(self, turn: Turn) -> None:
        if changed := self.roster.changed:
            self.roster.changed = set()
            # Followers first, so that a trainer knows of its evaluators before it hears `resume`.
            self.offers.members_changed(turn, changed)
            self._commands.members_changed(turn, changed)
            self._waits.members_changed(turn, changed)
            if self._alerts:
                self._alerts.members_changed(turn, changed)

    def _launch(self, turn: Turn, launcher: Route | None, launch: messages.Launch) -> None:
        if self._alerts and launch.snapshot.state == "starting":
            self._alerts.before_replacing(turn, launch.snapshot.worker, None)
        self.roster.launched(turn, launcher, launch)

    def _from_client(self, turn: Turn, route: Route, user: str, message: Message) -> None:
        match message:
            case messages.Command():
                self._commands.submit(turn, route, user, message)
            case messages.Status():
                self._waits.status(turn, route, message)
            case messages.Wait():
                self._waits.submit(turn, route, message)
            case messages.Withdraw():
                self._commands.withdraw(turn, message.id, user)
                self._waits.withdraw(turn, message.id, route)
            case messages.Launch():
                self._launch(turn, route, message)
                turn.send(route, Reply(id=message.id))
            case messages.Release():
                self.offers.give_back(turn, set(message.blobs))
                turn.send(route, Reply(id=message.id))
            case messages.Ping():
                turn.send(route, Reply(id=message.id))

    def _from_worker(self, turn: Turn, route: Route, message: messages.FromWorker) -> None:
        if isinstance(message, messages.Hello):
            if self._alerts:
                self._alerts.before_replacing(turn, message.snapshot.worker, message.incarnation)
            joined = self.roster.join(turn, route, message)
            if joined.snapshot.rank == 0:
                self.offers.joined(turn, joined, message.rescore)
                self._commands.recall(turn, joined.name, message.recent)
            turn.send(route, Reply(id=message.id))
        elif member := self.roster.at(route):
            self._from_member(turn, route, member, message)
        else:
            raise BusrunError(f"{message.type!r} is for workers, and this connection is not a live worker's.")

    def _from_member(self, turn: Turn, route: Route, member: Member, message: messages.FromWorker) -> None:
        match message:
            case messages.Report():
                self.roster.update(turn, member, message.snapshot)
                return
            case messages.Ack():
                if message.records:
                    self._from_member(turn, route, member, message.records)
                self._commands.acknowledged(turn, member, message.id, message.outcome)
                self.roster.update(turn, member, message.latest or message.outcome.snapshot)
                return
            case messages.Take():
                self.offers.take(turn, member, route, message.id)
                return
            case messages.Records():
                turn.do(FileRecords(route, member.name, member.snapshot.rank, message))
                return
            case messages.Branch():
                self.offers.branched(turn, member, message)
            case messages.Offer():
                self.offers.offered(turn, member, message)
            case messages.Scored():
                self.offers.scored(turn, member, message)
            case messages.Recovered():
                turn.do(recovery_event(message, member.name, turn.wall_time))
                if self._alerts:
                    self._alerts.recovered(turn, member.name, message)
            case messages.Bye():
                for command_id, outcome in message.outcomes.items():
                    self._commands.acknowledged(turn, member, command_id, outcome)
                self.roster.update(turn, member, message.snapshot)
        turn.do(SendWhenStored(Send(route, Reply(id=message.id))))
