"""Commands that are given without waiting: any number are outstanding, and none holds another up."""

import contextlib
import time
from typing import NamedTuple

from busrun.protocol.arguments import Arguments, name_of, to_wire
from busrun.protocol.errors import BusrunError, NoCoordinator
from busrun.protocol.messages import Command, Error, Outcome, Ping, Reply, Status, Withdraw
from busrun.protocol.snapshot import Snapshot
from busrun.transport.channel import Channel
from busrun.transport.directory import BusLocation

_LOOK_SECONDS = 0.25


class Answer(NamedTuple):
    worker: str
    command: Arguments
    outcomes: list[Outcome]
    """One for each rank. There are none if the command's fate went with the connection."""

    @property
    def failure(self) -> Outcome | None:
        return next((each for each in self.outcomes if each.fate != "applied"), None)


class Pipeline:
    """One connection, for one thread."""

    def __init__(self, bus: BusLocation) -> None:
        self._channel = Channel(bus)
        self._outstanding: dict[str, tuple[str, Arguments]] = {}
        self._withdrawn: dict[str, tuple[str, Arguments]] = {}
        self._answers: list[Answer] = []
        self._status_id: str | None = None
        self._next_look = 0.0

    def give(self, worker: str, arguments: Arguments) -> None:
        command = Command(name=name_of(arguments), target=[worker], args=to_wire(arguments))
        self._outstanding[command.id] = worker, arguments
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
        """What is known of the workers is out of date."""
        self._status_id, self._next_look = None, 0.0

    def listen(self) -> tuple[list[Snapshot], list[Answer]] | None:
        """Waits for a moment. None until there are new snapshots, which come with the answers that are older."""
        news = None
        try:
            if not self._channel.is_connected:
                self._channel.connect(patience=0.2)
            if self._status_id is None and (self._answers or time.monotonic() >= self._next_look):
                self._channel.send(status := Status(target=["*"]))
                self._status_id = status.id
            for message in self._channel.receive():
                if isinstance(message, Reply) and message.id == self._status_id:
                    self._status_id, self._next_look = None, time.monotonic() + _LOOK_SECONDS
                    news, self._answers = (message.snapshots, self._answers), []
                elif isinstance(message, Reply | Error):
                    self._take(message)
        except NoCoordinator:
            lost = [Answer(worker, arguments, []) for worker, arguments in self._outstanding.values()]
            self._answers = [*(news[1] if news else ()), *self._answers, *lost]
            self._outstanding, self._withdrawn, self._status_id = {}, {}, None
            raise
        return news

    def close(self) -> None:
        """The coordinator then withdraws what is outstanding."""
        self._channel.close()

    def _take(self, message: Reply | Error) -> None:
        if asked := self._outstanding.pop(message.id, None) or self._withdrawn.pop(message.id, None):
            self._answers.append(Answer(*asked, message.outcomes if isinstance(message, Reply) else []))
