"""The journal's older records, which are kept as row groups: how they get there, and how they are read."""

import bisect
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgpack
from zlib_ng import zlib_ng

from busrun.coordinator.salvage import Value
from busrun.protocol.events import RecordsEvent, RowGroupEvent
from busrun.protocol.row_groups import Head, numbers_in, row_group, runs_of, transposed

TABLES = (
    """row_groups (
    seq INTEGER PRIMARY KEY,
    since INTEGER, until INTEGER, batches INTEGER,
    worker TEXT, rank INTEGER, branch TEXT, first_step INTEGER, last_step INTEGER,
    origin TEXT, last_mark INTEGER,
    chunk INTEGER,
    checksum INTEGER
)""",
    "chunks (id INTEGER PRIMARY KEY, body BLOB, checksum INTEGER)",
)
INDEX = "row_groups_by_origin ON row_groups (origin, last_mark)"
_COPY, _KEYS, _MARKS, _HEAD, _FIRST_COLUMN = range(5)
_MOST_CHUNKS = 2**22
"""Of a span, which has fewer bytes than that."""


class Entry(NamedTuple):
    """A row of `row_groups`."""

    seq: int
    """Of its first batch."""
    since: int
    until: int
    """The events after `since`, and up to this one, were compacted together."""
    batches: int
    worker: str
    rank: int
    branch: str | None
    first_step: int
    last_step: int
    origin: str
    """With a mark's number, the key by which a batch that comes again is known."""
    last_mark: int
    chunk: int
    """The first of its chunks: a copy of this, its keys, its marks, its head, and then a column for each key."""


def entry_in(columns: Sequence[Value]) -> Entry | None:
    *fields, checksum = columns
    is_sound = len(fields) == len(Entry._fields) and checksum == _checksum(*fields)
    return Entry(*fields) if is_sound else None  # type: ignore[arg-type]


def entry_copied_in(chunk: Sequence[Value]) -> Entry | None:
    """One page of `row_groups` would otherwise take the records of a hundred pages with it."""
    try:
        columns = msgpack.unpackb(chunk[1])
    except (ValueError, TypeError):
        return None
    return entry_in(columns) if isinstance(columns, list) and columns else None


def is_sound_chunk(columns: Sequence[Value]) -> bool:
    match columns:
        case [int(number), bytes(body), int(checksum)]:
            return checksum == zlib_ng.crc32(body, number & 0xFFFFFFFF)
    return False


def end_of(database: sqlite3.Connection) -> int:
    """The last event that has been compacted."""
    return next((each.until for each in _entries(database, "ORDER BY seq DESC LIMIT 1")), 0)


def add(database: sqlite3.Connection, since: int, until: int, events: Sequence[tuple[RecordsEvent, str]]) -> None:
    """Each comes with its key."""
    keys = {event.seq: key.rpartition("/") for event, key in events}
    # Never the number of one that damage has taken, or has left with no entry.
    number = max(until * _MOST_CHUNKS, database.execute("SELECT coalesce(max(id), 0) + 1 FROM chunks").fetchone()[0])
    for batches in runs_of((event for event, _ in events), lambda each: keys[each.seq][0]):
        group, marks = row_group(batches), [int(keys[each.seq][2]) for each in batches]
        entry = Entry(
            *(group.seq, since, until, len(batches), group.worker, group.rank, group.branch),
            *(group.first_step, group.last_step, keys[group.seq][0], max(marks), number),
        )
        names, numbers = (zlib_ng.compress(each) for each in (msgpack.packb(group.keys), transposed("q", marks)))
        bodies = [msgpack.packb([*entry, _checksum(*entry)]), names, numbers, group.head, *group.columns.values()]
        insert_entry(database, entry)
        insert_chunks(
            database, ((n, body, zlib_ng.crc32(body, n & 0xFFFFFFFF)) for n, body in enumerate(bodies, number))
        )
        number += len(bodies)


def insert_entry(database: sqlite3.Connection, entry: Entry) -> None:
    places = ", ".join("?" * (len(entry) + 1))
    database.execute(f"INSERT OR IGNORE INTO row_groups VALUES ({places})", [*entry, _checksum(*entry)])


def insert_chunks(database: sqlite3.Connection, chunks: Iterable[Sequence[Value]]) -> None:
    database.executemany("INSERT OR IGNORE INTO chunks VALUES (?, ?, ?)", chunks)


def has(database: sqlite3.Connection, once: str) -> bool:
    return bool(among(database, [once]))


def among(database: sqlite3.Connection, keys: Iterable[str]) -> set[str]:
    """Those of these batches that are in row groups."""
    by_origin: dict[str, dict[int, str]] = {}
    for key in keys:
        origin, _, number = key.rpartition("/")
        if number.isdecimal() and int(number) < 2**63:
            by_origin.setdefault(origin, {})[int(number)] = key
    found: set[str] = set()
    for origin, wanted in by_origin.items():
        for entry in _entries(database, "WHERE origin = ? AND last_mark >= ?", origin, min(wanted)):
            if marks := _chunk(database, entry.chunk + _MARKS):
                found.update(wanted[each] for each in wanted.keys() & numbers_in("q", zlib_ng.decompress(marks)))
    return found


def entries_after(database: sqlite3.Connection, cursor: int) -> list[Entry]:
    """All of the first span that ends after the cursor."""
    before = _entries(database, "WHERE seq <= ? ORDER BY seq DESC LIMIT 1", cursor)
    after = _entries(database, "WHERE seq > ? ORDER BY seq LIMIT 1", cursor)
    if (one := next((each for each in (*before, *after) if each.until > cursor), None)) is None:
        return []
    return list(_entries(database, "WHERE seq > ? AND seq <= ? ORDER BY seq", one.since, one.until))


def read(
    database: sqlite3.Connection, entry: Entry, is_wanted: Callable[[str], bool]
) -> tuple[RowGroupEvent | None, int]:
    """With the columns that are wanted, and how many batches have lost some of those."""
    names, head = _chunk(database, entry.chunk + _KEYS), _chunk(database, entry.chunk + _HEAD)
    if names is None or head is None:
        return None, entry.batches
    keys: list[str] = msgpack.unpackb(zlib_ng.decompress(names))
    wanted = ((number, key) for number, key in enumerate(keys, entry.chunk + _FIRST_COLUMN) if is_wanted(key))
    chunks = {key: _chunk(database, number) for number, key in wanted}
    columns = {key: each for key, each in chunks.items() if each is not None}
    fields = {name: getattr(entry, name) for name in ("seq", "worker", "rank", "branch", "first_step", "last_step")}
    group = RowGroupEvent(**fields, keys=keys, head=head, columns=columns)
    return group, entry.batches * (len(columns) < len(chunks))


def drop_doubles(database: sqlite3.Connection) -> None:
    """Among what was salvaged, pages that were free may have events as they were before their compaction."""
    entries = list(_entries(database, "ORDER BY seq"))
    ends = [each.until for each in entries]
    rows = database.execute("SELECT seq FROM events WHERE kind = 'records' AND seq <= ?", [max(ends, default=0)])
    for until in {ends[bisect.bisect_left(ends, seq)] for (seq,) in rows.fetchall()}:
        for entry in entries[bisect.bisect_left(ends, until) : bisect.bisect_right(ends, until)]:
            if (group := read(database, entry, lambda _: False)[0]) is not None:
                seqs = numbers_in("q", Head.of(group.head).seqs)
                database.executemany("DELETE FROM events WHERE seq = ?", zip(seqs))


def _entries(database: sqlite3.Connection, clause: str, *values: Value) -> Iterator[Entry]:
    for columns in database.execute(f"SELECT * FROM row_groups {clause}", values).fetchall():
        if (entry := entry_in(columns)) is None:
            raise sqlite3.DatabaseError("a row group is damaged")
        yield entry


def _chunk(database: sqlite3.Connection, number: int) -> bytes | None:
    if (columns := database.execute("SELECT * FROM chunks WHERE id = ?", [number]).fetchone()) is None:
        return None
    if columns[0] != number or not is_sound_chunk(columns):
        raise sqlite3.DatabaseError("a chunk is damaged")
    body: bytes = columns[1]
    return body


def _checksum(*fields: Value) -> int:
    return zlib_ng.crc32(ascii(fields).encode())
