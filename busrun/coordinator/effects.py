"""What the pure state asks the server to do."""

from typing import Literal

from msgspec import Struct

from busrun.protocol.events import Event
from busrun.protocol.messages import Message, Records
from busrun.protocol.model import Model

Route = bytes
Topic = Literal["member", "source", "backlog", "alert"]


class Send(Struct):
    route: Route
    message: Message


class SendWhenStored(Struct):
    """Send once everything that was asked for before this is in the journal."""

    send: Send


class Publish(Struct):
    event: Event
    once: str | None = None
    """An event with the same key that is in the journal already makes this one a repeat, to be left out."""


class FileRecords(Struct):
    """Check a batch of records, publish it, and answer its sender. None of that is done on the path of a command."""

    route: Route
    worker: str
    rank: int
    message: Records


class Remember(Struct):
    """Keep a value for the next coordinator of this bus."""

    topic: Topic
    name: str
    value: Model


class DropBlobs(Struct):
    ids: frozenset[str]


class Alert(Struct):
    title: str
    lines: list[str]
    is_trouble: bool


Effect = Alert | Send | SendWhenStored | Publish | FileRecords | Remember | DropBlobs


class Turn:
    """The time of one input, and the effects that it has had so far."""

    def __init__(self, now: float, wall_time: float) -> None:
        self.now = now
        """Monotonic, for deadlines."""
        self.wall_time = wall_time
        self.effects: list[Effect] = []

    def do(self, effect: Effect) -> None:
        self.effects.append(effect)

    def send(self, route: Route, message: Message) -> None:
        self.effects.append(Send(route, message))
