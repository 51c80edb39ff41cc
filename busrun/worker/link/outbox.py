"""Messages that must reach the coordinator: kept in order until it has answered them, in memory or in a file."""

import collections
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from busrun.protocol.messages import Branch, Bye, Message, Records, Take
from busrun.protocol.names import new_id
from busrun.protocol.records import unpack_rows

WINDOW = 64
SEGMENT_BYTES = 4 * 1024 * 1024
MOST_BYTES = 64 * 1024 * 1024
"""Of records in memory, while no disk takes them."""
SPILL_SECONDS = 5.0
_OVERHEAD_BYTES = 1024


class Outbox:
    """It does no I/O. A path in its queue stands for the messages in that file."""

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self.dropped_records = 0
        self.answered = 0
        self.is_closed = self.has_had_files = False
        self.branch: Branch | None = None
        """The latest."""
        self.listeners: list[Callable[[Records], None]] = []
        self._most_bytes = most_bytes
        self._lock = threading.Lock()
        self._unsent: collections.deque[Message | Path] = collections.deque()
        self._sent: dict[str, Message] = {}
        self._unsaved: dict[str, tuple[Records | Branch, float]] = {}
        """The part of the history that is in memory only, each with when it came."""
        self._bytes = 0
        self._loaded: dict[Path, set[str]] = {}
        """Files that were read, with their unanswered messages."""

    def add(self, entry: Message | Path) -> None:
        with self._lock:
            self._unsent.append(entry)
            self.is_closed |= isinstance(entry, Bye)
            self.has_had_files |= isinstance(entry, Path)
            if isinstance(entry, Records | Branch):
                self._unsaved[entry.id] = entry, time.monotonic()
                self._bytes += _size(entry)
            if isinstance(entry, Branch):
                self.branch = entry
        if isinstance(entry, Records):
            for listener in self.listeners:
                listener(entry)

    def take_sendable(self) -> list[Message]:
        with self._lock:
            taken = []
            while self._unsent and len(self._sent) < WINDOW and not isinstance(message := self._unsent[0], Path):
                taken.append(message)
                self._sent[message.id] = message
                self._unsent.popleft()
            return taken

    def settle(self, message_id: str) -> Message | None:
        with self._lock:
            if message := self._sent.pop(message_id, None):
                self._forget(message)
                self.answered += 1
                for unanswered in self._loaded.values():
                    unanswered.discard(message_id)
            return message

    def start_over(self) -> None:
        """Whatever is unanswered may have died with the connection."""
        with self._lock:
            self._unsent.extendleft(reversed(self._sent.values()))
            self._sent.clear()
            # The next coordinator may have lost its journal, and records count only within a branch that it knows.
            if self.branch and not any(isinstance(each, Branch) for each in self._unsent):
                self._unsent.appendleft(self.branch)

    def is_empty(self) -> bool:
        # A request for weights may never be answered, and does not have to be.
        with self._lock:
            return all(isinstance(each, Take) for each in (*self._sent.values(), *self._unsent))

    def undelivered(self) -> list[Records]:
        """Those that would go with this process."""
        with self._lock:
            return [each for each, _ in self._unsaved.values() if isinstance(each, Records)]

    def pending(self) -> list[Message]:
        with self._lock:
            return [each for each in (*self._sent.values(), *self._unsent) if not isinstance(each, Path)]

    # Spilling

    def to_spill(self, everything: bool) -> list[Records | Branch]:
        """The oldest, for one file, if they are many or have waited for long."""
        with self._lock:
            _, since = next(iter(self._unsaved.values()), (None, time.monotonic()))
            if not (everything or self._bytes > 4 * SEGMENT_BYTES or time.monotonic() - since > SPILL_SECONDS):
                return []
            chosen, size = [], 0
            for message, _ in self._unsaved.values():
                chosen.append(message)
                if (size := size + _size(message)) >= SEGMENT_BYTES:
                    break
            return chosen

    def note_spilled(self, messages: Sequence[Records | Branch], path: Path) -> None:
        """The file takes the place of the records. A branch stays, since offers that wait behind it need it."""
        with self._lock:
            for message in messages:
                self._forget(message)
            ids = {each.id for each in messages if isinstance(each, Records)}
            places = [index for index, each in enumerate(self._unsent) if getattr(each, "id", None) in ids]
            kept = [each for each in self._unsent if getattr(each, "id", None) not in ids]
            kept.insert(places[0] if places else 0, path)
            self._unsent, self.has_had_files = collections.deque(kept), True

    def drop_excess(self) -> None:
        with self._lock:
            while self._bytes > self._most_bytes:
                spare = (each for each in self._unsent if isinstance(each, Records) and each.id in self._unsaved)
                if (oldest := next(spare, None)) is None:
                    return
                self._unsent.remove(oldest)
                self._forget(oldest)
                self.dropped_records += len(unpack_rows(oldest.rows))

    def next_file(self) -> Path | None:
        """One whose turn it is."""
        with self._lock:
            is_due = self._unsent and len(self._sent) < WINDOW
            return first if is_due and isinstance(first := self._unsent[0], Path) else None

    def load(self, path: Path, messages: Sequence[Message]) -> None:
        # With new ids, since some may be on their way under the old ones.
        renewed = [each.replace(id=new_id()) for each in messages]
        with self._lock:
            self._unsent.remove(path)
            self._unsent.extendleft(reversed(renewed))
            self._loaded[path] = {each.id for each in renewed}

    def take_delivered_files(self) -> list[Path]:
        with self._lock:
            done = [path for path, unanswered in self._loaded.items() if not unanswered]
            for path in done:
                del self._loaded[path]
            return done

    def files(self) -> list[Path]:
        with self._lock:
            return [*self._loaded, *(each for each in self._unsent if isinstance(each, Path))]

    def _forget(self, message: Message) -> None:
        if self._unsaved.pop(message.id, None):
            self._bytes -= _size(message)


def _size(message: Message) -> int:
    return _OVERHEAD_BYTES + (len(message.rows) if isinstance(message, Records) else 0)
