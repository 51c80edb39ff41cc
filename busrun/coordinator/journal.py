"""The SQLite file that keeps a bus's events, and what a coordinator needs from its predecessor."""

import contextlib
import functools
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgpack

from busrun.coordinator.effects import Publish, Remember
from busrun.protocol.codec import pack
from busrun.protocol.errors import BusrunError
from busrun.protocol.names import matches

FORMAT = 1

_SCHEMA = f"""
BEGIN;
CREATE TABLE events (
    seq INTEGER PRIMARY KEY,
    kind TEXT NOT NULL,
    worker TEXT NOT NULL,
    once TEXT UNIQUE,
    body BLOB NOT NULL
);
CREATE TABLE memory (topic TEXT NOT NULL, name TEXT NOT NULL, value BLOB NOT NULL, PRIMARY KEY (topic, name));
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_PAGE_EVENTS = 2000
_PAGE_BYTES = 256 * 1024


class Page(NamedTuple):
    events: list[dict[str, Any]]
    cursor: int
    """The last event that was looked at, chosen or not."""
    newest: int


class Journal:
    def __init__(self, path: Path, writable: bool) -> None:
        self._path = path
        # Reading in WAL mode creates files beside the journal, unless it is known not to change.
        sealed = not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()
        mode = "rwc" if writable else "ro&immutable=1" if sealed else "ro"
        with self._explaining_failure():
            # Opened by one thread and then handed to another for good.
            self._database = sqlite3.connect(
                f"{path.absolute().as_uri()}?mode={mode}", uri=True, check_same_thread=False
            )
            (found,) = self._database.execute("PRAGMA user_version").fetchone()
            if writable and found in (0, FORMAT):
                self._database.execute("PRAGMA journal_mode = WAL")
                # A commit then survives a kill without waiting for the disk.
                self._database.execute("PRAGMA synchronous = NORMAL")
                if found == 0:
                    self._database.executescript(_SCHEMA)
                return
        if found != FORMAT:
            self._database.close()
            raise BusrunError(
                f"the journal {path} has format version {found}, and this busrun reads version {FORMAT}. "
                "Upgrade busrun."
            )

    def write(self, events: Iterable[Publish], memories: Iterable[Remember]) -> None:
        """All of them or none."""
        with self._database:
            self._database.executemany(
                "INSERT OR IGNORE INTO events (kind, worker, once, body) VALUES (?, ?, ?, ?)",
                ((each.event.kind, each.event.worker, each.once, pack(each.event)) for each in events),
            )
            self._database.executemany(
                "INSERT OR REPLACE INTO memory VALUES (?, ?, ?)",
                ((each.topic, each.name, pack(each.value)) for each in memories),
            )

    def memory(self) -> dict[str, dict[str, Any]]:
        topics: dict[str, dict[str, Any]] = {}
        with self._explaining_failure():
            for topic, name, value in self._database.execute("SELECT topic, name, value FROM memory"):
                topics.setdefault(topic, {})[name] = msgpack.unpackb(value)
        return topics

    def read(self, after: int, target: Sequence[str], kinds: Sequence[str] | None) -> Page:
        with self._explaining_failure():
            return self._read(after, target, kinds)

    def close(self) -> None:
        self._database.close()

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, ValueError) as error:
            raise BusrunError(
                f"cannot read the journal {self._path}: {error}. If it is damaged, move it aside to start an empty one."
            ) from None

    def _read(self, after: int, target: Sequence[str], kinds: Sequence[str] | None) -> Page:
        (newest,) = self._database.execute("SELECT coalesce(max(seq), 0) FROM events").fetchone()
        events, size, cursor = [], 0, min(after, newest)
        rows = self._database.execute(
            "SELECT seq, kind, worker, body FROM events WHERE seq > ? AND seq <= ? ORDER BY seq LIMIT ?",
            (after, newest, _PAGE_EVENTS),
        )
        is_chosen = functools.cache(lambda name: matches(name, target))
        for cursor, kind, worker, body in rows:
            # Everyone's branches are sent, since an evaluator's scores stand or fall with its trainer's.
            if (kinds is None or kind in kinds) and (kind == "branch" or is_chosen(worker)):
                events.append({**msgpack.unpackb(body), "seq": cursor})
                size += len(body)
                if size >= _PAGE_BYTES:
                    break
        rows.close()
        return Page(events, cursor, newest)
