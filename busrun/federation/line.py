"""The federation's one connection for commands: any number are outstanding, and none holds another up."""

import collections
import contextlib
import time
from collections.abc import Sequence
from typing import NamedTuple

from busrun.federation.quorum import Presence, presence_of
from busrun.protocol.arguments import Arguments, name_of, to_wire
from busrun.protocol.errors import BusrunError, NoCoordinator
from busrun.protocol.lifecycle import LIVE
from busrun.protocol.messages import Command, Error, Outcome, Ping, Reply, Status, Withdraw
from busrun.protocol.names import is_glob, matches
from busrun.protocol.ranks import by_worker, summary
from busrun.protocol.snapshot import Snapshot
from busrun.transport.channel import Channel
from busrun.transport.directory import BusLocation

_LOOK_SECONDS = 0.25


class Answer(NamedTuple):
    site: str
    order: Arguments
    outcomes: list[Outcome]
    """One for each rank. There are none if the command's fate went with the connection."""

    @property
    def failure(self) -> Outcome | None:
        return next((each for each in self.outcomes if each.fate != "applied"), None)


class Line:
    def __init__(self, bus: BusLocation, target: Sequence[str], own_name: str) -> None:
        self.snapshots: dict[str, Snapshot] = {}
        """Of the trainers that match the target. They are never older than an answer that has been given out."""
        self.seconds = 0.0
        """A clock that runs only while sites can be heard."""
        self._target, self._own_name = target, own_name
        self._channel = Channel(bus)
        self._outstanding: dict[str, tuple[str, Arguments]] = {}
        self._withdrawn: dict[str, tuple[str, Arguments]] = {}
        self._answers: collections.deque[Answer] = collections.deque()
        self._status_id: str | None = None
        self._next_look = 0.0
        self._away_since: dict[str, float] = {}
        self._unjoined: set[str] = set()

    def sites(self) -> dict[str, Presence]:
        known = {
            name: presence_of(each.state, self.seconds - self._away_since.get(name, self.seconds))
            for name, each in self.snapshots.items()
        }
        return dict(sorted({**dict.fromkeys(self._unjoined, presence_of(None, 0)), **known}.items()))

    def give(self, site: str, order: Arguments) -> None:
        command = Command(name=name_of(order), target=[site], args=to_wire(order))
        self._outstanding[command.id] = site, order
        self._channel.send(command)

    def withdraw_all(self) -> None:
        for command_id in self._outstanding:
            self._channel.send(Withdraw(id=command_id))
        self._withdrawn |= self._outstanding
        self._outstanding = {}

    def withdraw_before_leaving(self) -> None:
        """The coordinator notices a closed connection only after a while, in which a command could still be applied."""
        self.withdraw_all()
        with contextlib.suppress(BusrunError):
            self._channel.ask(Ping(), timeout=1.0)

    def look_again(self) -> None:
        """What is known of the sites is out of date."""
        self._status_id, self._next_look = None, 0.0

    def listen(self) -> list[Answer] | None:
        """Waits for a moment. None until there are new snapshots, and then the answers that came before those."""
        began = time.monotonic()
        try:
            if not self._channel.is_connected:
                self._channel.connect(patience=0.2)
            if self._status_id is None and (self._answers or began >= self._next_look):
                self._channel.send(status := Status(target=["*"]))
                self._status_id = status.id
            taken = None
            for message in self._channel.receive():
                if isinstance(message, Reply) and message.id == self._status_id:
                    self._note(message.snapshots)
                    taken, self._answers = list(self._answers), collections.deque()
                elif isinstance(message, Reply | Error):
                    self._take(message)
        except NoCoordinator:
            self._answers.extend(Answer(site, order, []) for site, order in self._outstanding.values())
            self._outstanding, self._withdrawn, self._status_id = {}, {}, None
            raise
        self.seconds += time.monotonic() - began
        return taken

    def close(self) -> None:
        """The coordinator then withdraws what is outstanding."""
        self._channel.close()

    def _take(self, message: Reply | Error) -> None:
        if asked := self._outstanding.pop(message.id, None) or self._withdrawn.pop(message.id, None):
            self._answers.append(Answer(*asked, message.outcomes if isinstance(message, Reply) else []))

    def _note(self, snapshots: Sequence[Snapshot]) -> None:
        self._status_id, self._next_look = None, time.monotonic() + _LOOK_SECONDS
        workers = {ranks[0].worker: summary(ranks) for ranks in by_worker(snapshots)}
        self._unjoined = {name for name in self._target if not is_glob(name)} - workers.keys()
        self.snapshots = {
            name: each
            for name, each in workers.items()
            if each.role == "trainer" and name != self._own_name and matches(name, self._target)
        }
        away = [name for name, each in self.snapshots.items() if each.state not in LIVE]
        self._away_since = {name: self._away_since.get(name, self.seconds) for name in away}
