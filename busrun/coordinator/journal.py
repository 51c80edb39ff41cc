"""The SQLite file that keeps a bus's events, and what a coordinator needs from its predecessor."""

import contextlib
import functools
import itertools
import os
import sqlite3
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgpack

from busrun.coordinator import rows
from busrun.coordinator.effects import Publish, Remember
from busrun.coordinator.salvage import salvage_rows
from busrun.files import sync
from busrun.folders import is_same_file
from busrun.notices import say
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Read
from busrun.protocol.names import matches
from busrun.transport.directory import BusDirectory

Result = TypeVar("Result")

FAILURES = (sqlite3.Error, OSError)
_PAGE_EVENTS = 2000
_PAGE_BYTES = 256 * 1024
# The statements are fixed, so a plain error means that the tables are not what they were.
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_TOOBIG)
_LAST_LIKELY_FORMAT = 100


class Page(NamedTuple):
    events: list[dict[str, Any]]
    cursor: int
    """The last event that was looked at, chosen or not."""
    newest: int
    missing: int
    """How many of those that were looked for had been lost to damage."""


class Journal:
    """It is opened at its first use, and at the next if that fails. Damage is mended whenever it shows.

    Events are numbered without a break, so the journal itself tells what it has lost. The file beside it has their
    count, for the loss of the last ones.
    """

    def __init__(self, directory: BusDirectory, writable: bool) -> None:
        self._directory = directory
        self._writable = writable
        self._database: sqlite3.Connection | None = None
        self._length_file: int | None = None
        self._files: dict[str, os.stat_result] = {}

    def write(self, events: Collection[Publish], memories: Collection[Remember]) -> None:
        """All of them or none. Raises one of FAILURES."""

        def insert(database: sqlite3.Connection) -> None:
            with database:
                rows.insert(database, events, memories)
            self._note_length(database)

        self._use(insert)

    def memory(self) -> dict[str, dict[str, Any]]:
        with self._explaining_failure():
            return self._use(_read_memory)

    def read(self, request: Read) -> Page:
        with self._explaining_failure():
            return self._use(functools.partial(_read, request=request))

    def has(self, once: str | None) -> bool:
        with self._explaining_failure():
            return bool(self._use(lambda each: each.execute("SELECT 1 FROM events WHERE once = ?", [once]).fetchall()))

    def note_loss(self) -> None:
        """Of events that never reached it."""

        def insert(database: sqlite3.Connection) -> None:
            with database:
                rows.insert_gap(database)

        self._use(insert)

    def is_in_place(self) -> bool:
        """Whether the files that it has open are still those in the directory."""
        return all(is_same_file(Path(f"{self._directory.journal}{end}"), each) for end, each in self._files.items())

    def put_back(self) -> None:
        """If its files were deleted, the connection still has all of it."""
        if self._database and not self.is_in_place():
            self._replace(self._database.backup, keeps_old=False)

    def close(self) -> None:
        database, length_file = self._database, self._length_file
        self._database, self._length_file, self._files = None, None, {}
        if database:
            database.close()
        if length_file is not None:
            os.close(length_file)

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            raise CannotRead(f"cannot read the journal {self._directory.journal}: {error}.") from None

    def _use(self, work: Callable[[sqlite3.Connection], Result]) -> Result:
        try:
            return work(self._database or self._open())
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF not in _DAMAGE:
                raise
        return work(self._mend())

    def _open(self) -> sqlite3.Connection:
        path, length = self._directory.journal, self._known_length() or 0
        # Before SQLite, which would delete the log of an empty file.
        if not (path.exists() and path.stat().st_size) and (length or not self._writable):
            raise sqlite3.DatabaseError("it is empty")
        # Reading in WAL mode creates files beside the journal, unless it is known not to change.
        sealed = not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()
        mode = "rwc" if self._writable else "ro&immutable=1" if sealed else "ro"
        # Opened by one thread and then handed to another for good.
        self._database = sqlite3.connect(f"{path.absolute().as_uri()}?mode={mode}", uri=True, check_same_thread=False)
        try:
            self._check(self._database, length)
            if self._writable:
                self._prepare(self._database)
        except (sqlite3.OperationalError, OSError, BusrunError):
            self.close()
            raise
        return self._database

    def _check(self, database: sqlite3.Connection, length: int) -> None:
        (found,) = database.execute("PRAGMA user_version").fetchone()
        if rows.FORMAT < found <= _LAST_LIKELY_FORMAT:
            raise BusrunError(
                f"the journal {self._directory.journal} has format version {found}, and this busrun reads version "
                f"{rows.FORMAT}. Upgrade busrun."
            )
        if found not in (0, rows.FORMAT) or (_newest(database) if found else 0) < length:
            raise sqlite3.DatabaseError("it has lost its head or its end")

    def _prepare(self, database: sqlite3.Connection) -> None:
        if database.execute("PRAGMA user_version").fetchone() == (0,):
            database.executescript(rows.SCHEMA)
        database.execute("PRAGMA journal_mode = WAL")
        # A commit then survives a kill without waiting for the disk.
        database.execute("PRAGMA synchronous = NORMAL")
        if "checksum" not in [column[1] for column in database.execute("PRAGMA table_info(events)")]:
            database.execute("ALTER TABLE events ADD COLUMN checksum INTEGER")
        self._length_file = os.open(self._directory.journal_length, os.O_WRONLY | os.O_CREAT, 0o644)
        self._note_length(database)
        self._files = {end: Path(f"{self._directory.journal}{end}").stat() for end in ("", "-wal")}

    def _known_length(self) -> int | None:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return int(self._directory.journal_length.read_bytes())
        return None

    def _note_length(self, database: sqlite3.Connection) -> None:
        if self._length_file is not None:
            with contextlib.suppress(OSError):
                os.pwrite(self._length_file, b"%19d\n" % _newest(database), 0)

    def _mend(self) -> sqlite3.Connection:
        path, length = self._directory.journal, self._known_length()

        def fill(database: sqlite3.Connection) -> None:
            database.executescript(rows.SCHEMA)
            with database:
                rows.refill(database, salvage_rows(path), length if path.exists() else length or 0)

        if self._writable:
            try:
                self._replace(fill, keeps_old=True)
            except FAILURES:
                # So that the next use finds the damage again, and does not write to it.
                self.close()
                raise
            say(f"the journal {path} was damaged. All that could be read of it is in a new one, and training goes on.")
        else:
            # With no name, it is a temporary one.
            mended = sqlite3.connect("")
            fill(mended)
            self.close()
            self._database = mended
        assert self._database
        return self._database

    def _replace(self, fill: Callable[[sqlite3.Connection], None], keeps_old: bool) -> None:
        path = self._directory.journal
        new = path.with_suffix(".new")
        for leftover in path.parent.glob(f"{new.name}*"):
            leftover.unlink()
        try:
            with contextlib.closing(sqlite3.connect(new)) as database:
                fill(database)
            sync(new)
            self.close()
            aside = next(each for n in itertools.count(1) if not (each := path.with_suffix(f".damaged-{n}")).exists())
            for suffix in ("-wal", "-shm"):
                Path(f"{path}{suffix}").unlink(missing_ok=True)
            if keeps_old and path.exists():
                path.rename(aside)
            new.rename(path)
        finally:
            new.unlink(missing_ok=True)
        self._open()


class CannotRead(BusrunError):
    """The disk has failed, or has no room to mend the journal."""


def _newest(database: sqlite3.Connection) -> int:
    return int(database.execute("SELECT coalesce(max(seq), 0) FROM events").fetchone()[0])


def _read_memory(database: sqlite3.Connection) -> dict[str, dict[str, Any]]:
    topics: dict[str, dict[str, Any]] = {}
    for columns in database.execute("SELECT topic, name, value FROM memory").fetchall():
        if (fields := rows.memory_in(columns)) is None:
            raise sqlite3.DatabaseError("a memory is damaged")
        topics.setdefault(columns[0], {})[columns[1]] = fields
    return topics


def _read(database: sqlite3.Connection, request: Read) -> Page:
    newest, is_wanted = _newest(database), choice_of(request)
    events, size, found = [], 0, 0
    first = cursor = min(request.after, newest)
    query = "SELECT * FROM events WHERE seq > ? AND seq <= ? ORDER BY seq LIMIT ?"
    with contextlib.closing(database.execute(query, (first, newest, _PAGE_EVENTS))) as selected:
        for seq, *columns in selected:
            if not (cursor < seq <= newest and rows.is_sound_event(columns)):
                raise sqlite3.DatabaseError("an event is damaged")
            kind, worker, _, body, *_ = columns
            cursor, found = seq, found + (kind != rows.GAP)
            if kind != rows.GAP and is_wanted(kind, worker):
                events.append({**msgpack.unpackb(body), "seq": seq})
                size += len(body)
                if size >= _PAGE_BYTES:
                    break
    if first == cursor < newest:
        raise sqlite3.DatabaseError("its last events cannot be found")
    return Page(events, cursor, newest, cursor - first - found)


def choice_of(request: Read) -> Callable[[str, str], bool]:
    """Whether it asks for an event of that kind and worker."""
    kinds: Sequence[str] | None = request.kinds

    @functools.cache
    def is_wanted(kind: str, worker: str) -> bool:
        target = request.branches_of if kind == "branch" else request.target
        return (kinds is None or kind in kinds) and matches(worker, target)

    return is_wanted
