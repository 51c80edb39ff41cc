"""Messages that must reach the coordinator: kept, in order and within a bound, until it has answered them."""

import collections
import threading

from busrun.protocol.messages import Bye, Message, Records, Take
from busrun.protocol.records import unpack_rows

WINDOW = 64
MOST_BYTES = 64 * 1024 * 1024
_OVERHEAD_BYTES = 1024


class Outbox:
    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self.dropped_records = 0
        self.answered = 0
        self.is_closed = False
        self._most_bytes = most_bytes
        self._bytes = 0
        self._lock = threading.Lock()
        self._unsent: collections.deque[Message] = collections.deque()
        self._sent: dict[str, Message] = {}

    def add(self, message: Message) -> None:
        with self._lock:
            self._unsent.append(message)
            self._bytes += _size(message)
            self.is_closed |= isinstance(message, Bye)
            while self._bytes > self._most_bytes:
                oldest = next((index for index, each in enumerate(self._unsent) if isinstance(each, Records)), None)
                if oldest is None:
                    break
                self._drop(oldest)

    def take_sendable(self) -> list[Message]:
        with self._lock:
            taken = [self._unsent.popleft() for _ in range(min(len(self._unsent), WINDOW - len(self._sent)))]
            self._sent.update((message.id, message) for message in taken)
            return taken

    def settle(self, message_id: str) -> Message | None:
        with self._lock:
            if message := self._sent.pop(message_id, None):
                self._bytes -= _size(message)
                self.answered += 1
            return message

    def start_over(self) -> None:
        """Whatever is unanswered may have died with the connection."""
        with self._lock:
            self._unsent.extendleft(reversed(self._sent.values()))
            self._sent.clear()

    def is_empty(self) -> bool:
        # A request for weights may never be answered, and does not have to be.
        return all(isinstance(message, Take) for message in self.pending())

    def undelivered(self) -> list[Records]:
        return [message for message in self.pending() if isinstance(message, Records)]

    def pending(self) -> list[Message]:
        with self._lock:
            return [*self._sent.values(), *self._unsent]

    def _drop(self, index: int) -> None:
        message = self._unsent[index]
        assert isinstance(message, Records)
        del self._unsent[index]
        self._bytes -= _size(message)
        self.dropped_records += len(unpack_rows(message.rows))


def _size(message: Message) -> int:
    return len(message.rows) + _OVERHEAD_BYTES if isinstance(message, Records) else 0
