"""The commands that a worker has been given. Each is applied at most once, or taken back before it is begun."""

import collections
import threading
from collections.abc import Callable
from typing import Any, Self

from msgspec import Struct, field

from busrun.protocol.arguments import Arguments, name_of, parse_arguments, to_wire
from busrun.protocol.codec import pack
from busrun.protocol.messages import Obeyed, Order, Outcome

_REMEMBERED = 1000
_RECENT, _MOST_RECENT_BYTES = 64, 40_000


class QueuedCommand(Struct):
    id: str
    arguments: Arguments
    by: str
    ready: bool = True
    """False while its weights are still on their way."""
    modules: dict[str, memoryview] = field(default_factory=dict)
    is_local: bool = False
    """Given in the worker's own process."""

    def describe(self) -> list[Any]:
        """For the other ranks."""
        return [self.id, name_of(self.arguments), to_wire(self.arguments), self.by, list(self.modules)]

    @classmethod
    def described_by(cls, description: list[Any]) -> Self:
        command_id, name, args, by, keys = description
        return cls(command_id, parse_arguments(name, args), by, modules={key: memoryview(b"") for key in keys})


class CommandQueue:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queued: dict[str, QueuedCommand] = {}
        self._under_way: set[str] = set()
        self._finished: collections.OrderedDict[str, Outcome] = collections.OrderedDict()
        self._recent: collections.deque[Order] = collections.deque(maxlen=_RECENT)

    def note(self, order: Order) -> None:
        with self._lock:
            self._recent.append(order)

    def recent(self) -> list[Obeyed]:
        """The last ones that were finished, as many as fit in a greeting."""
        with self._lock:
            finished = [(order, self._finished[order.id]) for order in self._recent if order.id in self._finished]
        chosen, room = [], _MOST_RECENT_BYTES
        for order, outcome in reversed(finished):
            each = Obeyed(order=order, outcome=outcome.replace(result=None, weights=None))
            if (size := len(pack(each))) <= room:
                chosen.append(each)
                room -= size
        return chosen[::-1]

    def outcome_of(self, command_id: str) -> Outcome | None:
        return self._finished.get(command_id)

    def add(self, command: QueuedCommand) -> bool:
        """False for a command that it has already."""
        with self._lock:
            if command.id in self._queued or command.id in self._under_way or command.id in self._finished:
                return False
            self._queued[command.id] = command
            return True

    def begin_next(self, can_begin: Callable[[Arguments], bool]) -> QueuedCommand | None:
        with self._lock:
            command = next((each for each in self._queued.values() if each.ready and can_begin(each.arguments)), None)
            if command:
                del self._queued[command.id]
                self._under_way.add(command.id)
            return command

    def take_back(self, command_id: str) -> bool:
        """True if the command has not been begun, and now never will be."""
        with self._lock:
            self._queued.pop(command_id, None)
            return command_id not in self._under_way and command_id not in self._finished

    def forget_queued(self) -> None:
        """Nobody can withdraw them while the connection is down, so none may be applied late."""
        with self._lock:
            self._queued.clear()

    def is_empty(self) -> bool:
        return not self._queued

    def finish(self, command_id: str, outcome: Outcome) -> None:
        with self._lock:
            self._queued.pop(command_id, None)
            self._under_way.discard(command_id)
            self._finished[command_id] = outcome
            if len(self._finished) > _REMEMBERED:
                self._finished.popitem(last=False)
