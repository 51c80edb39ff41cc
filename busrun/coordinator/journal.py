"""The SQLite file that keeps a bus's events, and what a coordinator needs from its predecessor."""

import contextlib
import functools
import itertools
import os
import sqlite3
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

from busrun.coordinator import compacted, rows
from busrun.coordinator.effects import Publish, Remember
from busrun.coordinator.pages import Page, read_page
from busrun.coordinator.salvage import PAGE_BYTES, salvage_rows
from busrun.files import sync
from busrun.folders import is_same_file
from busrun.notices import say
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Read
from busrun.transport.directory import BusDirectory

Result = TypeVar("Result")

FAILURES = (sqlite3.Error, OSError)
# The newest are left as they came, for the subscribers that are about to read them.
_UNCOMPACTED_BYTES = 2 * rows.SPAN_BYTES
_LEAST_WORTH_COMPACTING = rows.SPAN_BYTES // 8
_LAST_SPANS = 8
_EVENT_BYTES = 100
# The statements are fixed, so a plain error means that the tables are not what they were.
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_TOOBIG)
_LAST_LIKELY_FORMAT = 100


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
        self._compacted = self._bytes_until_due = 0

    def write(self, events: Collection[Publish], memories: Collection[Remember]) -> None:
        """All of them or none. Raises one of FAILURES."""

        def insert(database: sqlite3.Connection) -> None:
            with database:
                rows.insert(database, events, memories)
            self._note_length(database)

        self._use(insert)
        self._bytes_until_due -= sum(len(getattr(each.event, "rows", b"")) + _EVENT_BYTES for each in events)

    def memory(self) -> dict[str, dict[str, Any]]:
        with self._explaining_failure():
            return self._use(_read_memory)

    def read(self, request: Read) -> Page:
        with self._explaining_failure():
            return self._use(functools.partial(read_page, request=request))

    def has(self, once: str | None) -> bool:
        with self._explaining_failure():
            return once is not None and self._use(lambda database: rows.has(database, once))

    def compact(self, waiting_bytes: int = _UNCOMPACTED_BYTES) -> bool:
        """One span, in one transaction, if that many bytes wait. Raises one of FAILURES."""

        def compact_span(database: sqlite3.Connection) -> bool:
            since = max(self._compacted, compacted.end_of(database))
            until, size = rows.next_span(database, since, waiting_bytes)
            if size < waiting_bytes:
                self._bytes_until_due = waiting_bytes - size
                return False
            with database:
                rows.compact(database, since, until)
            self._compacted = until
            return True

        return self._use(compact_span)

    def trim(self) -> None:
        """Give back the room that a burst of records took before it was compacted."""

        def vacuum(database: sqlite3.Connection) -> None:
            if database.execute("PRAGMA freelist_count").fetchone()[0] * PAGE_BYTES > 2 * _UNCOMPACTED_BYTES:
                database.executescript("PRAGMA incremental_vacuum")

        self._use(vacuum)

    def has_uncompacted(self, size: int) -> bool:
        with self._explaining_failure():
            return self._use(lambda database: rows.next_span(database, compacted.end_of(database), size)[1] >= size)

    def is_due_for_compaction(self) -> bool:
        return self._bytes_until_due <= 0

    def shrink(self) -> None:
        """For the end of a coordinator, which must not take long: a large journal of format 1 is left for the next."""
        for _ in range(_LAST_SPANS):
            if not self.compact(_LEAST_WORTH_COMPACTING):
                break
        self._use(lambda database: database.executescript("PRAGMA incremental_vacuum"))

    def compact_all(self) -> None:
        while self.compact(_LEAST_WORTH_COMPACTING):
            pass
        self._use(lambda database: database.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM"))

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
        self._database, self._length_file, self._files, self._compacted = None, None, {}, 0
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
        # Reading in WAL mode makes an index beside the journal. Without locks, SQLite keeps that in memory.
        is_sealed = not (self._writable or os.access(path.parent, os.W_OK) or Path(f"{path}-shm").exists())
        sealed = "ro&vfs=unix-none" if is_sealed and Path(f"{path}-wal").exists() else "ro&immutable=1"
        mode = "rwc" if self._writable else sealed if is_sealed else "ro"
        # Opened by one thread and then handed to another for good.
        self._database = sqlite3.connect(f"{path.absolute().as_uri()}?mode={mode}", uri=True, check_same_thread=False)
        try:
            if is_sealed:
                self._database.execute("PRAGMA locking_mode = EXCLUSIVE")
            self._check(self._database, length)
            if self._writable:
                self._prepare(self._database)
            elif self._format(self._database) == 1:
                for table in compacted.TABLES:
                    self._database.execute(f"CREATE TEMPORARY TABLE {table}")
        except (sqlite3.OperationalError, OSError, BusrunError):
            self.close()
            raise
        return self._database

    @staticmethod
    def _format(database: sqlite3.Connection) -> int:
        return int(database.execute("PRAGMA user_version").fetchone()[0])

    def _check(self, database: sqlite3.Connection, length: int) -> None:
        found = self._format(database)
        if rows.FORMAT < found <= _LAST_LIKELY_FORMAT:
            raise BusrunError(
                f"the journal {self._directory.journal} has format version {found}, and this busrun reads up to "
                f"version {rows.FORMAT}. Upgrade busrun."
            )
        if not 0 <= found <= rows.FORMAT or (rows.newest(database) if found else 0) < length:
            raise sqlite3.DatabaseError("it has lost its head or its end")

    def _prepare(self, database: sqlite3.Connection) -> None:
        if (found := self._format(database)) < rows.FORMAT:
            database.executescript(rows.MIGRATION if found else rows.SCHEMA)
        database.execute("PRAGMA journal_mode = WAL")
        # A commit then survives a kill without waiting for the disk.
        database.execute("PRAGMA synchronous = NORMAL")
        # Some builds write zeros over each page that a compaction frees.
        database.execute("PRAGMA secure_delete = OFF")
        database.execute(f"PRAGMA journal_size_limit = {_UNCOMPACTED_BYTES}")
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
                os.pwrite(self._length_file, b"%19d\n" % rows.newest(database), 0)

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


def _read_memory(database: sqlite3.Connection) -> dict[str, dict[str, Any]]:
    topics: dict[str, dict[str, Any]] = {}
    for columns in database.execute("SELECT topic, name, value FROM memory").fetchall():
        if (fields := rows.memory_in(columns)) is None:
            raise sqlite3.DatabaseError("a memory is damaged")
        topics.setdefault(columns[0], {})[columns[1]] = fields
    return topics
