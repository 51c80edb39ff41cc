"""The journal's rows: how events and memories are stored, and which rows can be trusted."""

import contextlib
import re
import sqlite3
from collections.abc import Collection, Generator, Iterable, Sequence
from typing import Any

import msgpack
from zlib_ng import zlib_ng

from busrun.coordinator import compacted
from busrun.coordinator.alerts import Told
from busrun.coordinator.effects import Publish, Remember
from busrun.coordinator.following import Backlog, Source
from busrun.coordinator.roster import StoredMember
from busrun.coordinator.salvage import PAGE_BYTES, Value
from busrun.protocol.codec import pack
from busrun.protocol.errors import BusrunError
from busrun.protocol.events import BranchEvent, RecordsEvent, parse_events
from busrun.protocol.messages import Branch, Records
from busrun.protocol.model import Model
from busrun.protocol.names import new_id
from busrun.protocol.records import check_rows

FORMAT = 2
SPAN_BYTES = 1024 * 1024
"""Of the events that are compacted together."""
GAP = "gap"
"""The kind of a row that stands for a lost event, so that no later one takes its number."""

_FROM_FORMAT_1 = f"""
{"".join(f"CREATE TABLE {each};" for each in compacted.TABLES)}
CREATE INDEX {compacted.INDEX};
PRAGMA user_version = {FORMAT};
"""
MIGRATION = f"BEGIN; {_FROM_FORMAT_1} COMMIT;"
SCHEMA = f"""
PRAGMA page_size = {PAGE_BYTES};
PRAGMA auto_vacuum = INCREMENTAL;
BEGIN;
CREATE TABLE events (
    seq INTEGER PRIMARY KEY,
    kind TEXT NOT NULL,
    worker TEXT NOT NULL,
    once TEXT UNIQUE,
    body BLOB NOT NULL,
    checksum INTEGER
);
CREATE TABLE memory (topic TEXT NOT NULL, name TEXT NOT NULL, value BLOB NOT NULL, PRIMARY KEY (topic, name));
{_FROM_FORMAT_1}
COMMIT;
"""
_TOPICS: dict[Value, type[Model]] = {"member": StoredMember, "source": Source, "backlog": Backlog, "alert": Told}
_UNDECODABLE = (ValueError, TypeError, BusrunError)


def published(message: Records | Branch, worker: str, rank: int, time: float) -> Publish:
    """Its key is the same whichever way it comes, and however often."""
    if isinstance(message, Branch):
        opened = BranchEvent(time=time, worker=worker, branch=message.branch, ancestors=message.ancestors)
        return Publish(opened, once=f"{worker}/{message.branch}")
    event = RecordsEvent(time=time, worker=worker, rank=rank, basis=message.basis, rows=message.rows)
    return Publish(event, once=f"{worker}/{message.mark.branch}/{message.mark.number}")


def insert(database: sqlite3.Connection, events: Collection[Publish], memories: Iterable[Remember]) -> None:
    repeats = compacted.among(database, (each.once or "" for each in events if each.event.kind == "records"))
    rows = ((x.event.kind, x.event.worker, x.once, pack(x.event)) for x in events if x.once not in repeats)
    database.executemany(
        "INSERT OR IGNORE INTO events VALUES (NULL, ?, ?, ?, ?, ?)",
        ((kind, worker, once, body, _checksum(kind, worker, body)) for kind, worker, once, body in rows),
    )
    database.executemany(
        "INSERT OR REPLACE INTO memory VALUES (?, ?, ?)",
        ((each.topic, each.name, pack(each.value)) for each in memories),
    )


def newest(database: sqlite3.Connection) -> int:
    return int(database.execute("SELECT coalesce(max(seq), 0) FROM events").fetchone()[0])


def has(database: sqlite3.Connection, once: str) -> bool:
    is_a_row = database.execute("SELECT 1 FROM events WHERE once = ?", [once]).fetchall()
    return bool(is_a_row) or compacted.has(database, once)


def events_between(
    database: sqlite3.Connection, since: int, until: int, most: int = -1, kind: str | None = None
) -> Generator[Any]:
    """Each one's seq, kind, worker, key and body."""
    query = "SELECT * FROM events WHERE seq > ? AND seq <= ? AND coalesce(kind = ?, true) ORDER BY seq LIMIT ?"
    with contextlib.closing(database.execute(query, (since, until, kind, most))) as selected:
        for seq, *columns in selected:
            if not (since < seq <= until and is_sound_event(columns)):
                raise sqlite3.DatabaseError("an event is damaged")
            since = seq
            yield seq, *columns[:4]


def next_span(database: sqlite3.Connection, since: int, most_bytes: int) -> tuple[int, int]:
    """Its last event, and the bytes of all after `since`, counted no further than that many.

    The newest event is in no span, since the next takes its number from it.
    """
    until, total = since, 0
    query = "SELECT seq, length(body) FROM events WHERE seq > ? AND seq < ? ORDER BY seq"
    with contextlib.closing(database.execute(query, (since, newest(database)))) as selected:
        for seq, size in selected:
            until, total = seq if total < SPAN_BYTES else until, total + (size or 0)
            if total >= most_bytes and total >= SPAN_BYTES:
                break
    return until, total


def compact(database: sqlite3.Connection, since: int, until: int) -> None:
    batches = [
        (RecordsEvent.parse({**msgpack.unpackb(body), "seq": seq}), once)
        for seq, _, _, once, body in events_between(database, since, until, kind="records")
        # A key that damage has changed is left as it is.
        if re.fullmatch(r".+/[0-9]{1,18}", once or "")
    ]
    compacted.add(database, since, until, batches)
    database.executemany("DELETE FROM events WHERE seq = ?", ([event.seq] for event, _ in batches))


def insert_gap(database: sqlite3.Connection, seq: int | None = None) -> None:
    database.execute(
        "INSERT OR IGNORE INTO events VALUES (?, ?, '', NULL, x'', ?)", (seq, GAP, _checksum(GAP, "", b""))
    )


def is_sound_event(columns: Sequence[Value]) -> bool:
    """`columns` are those after `seq`. A row from before there were checksums has to make sense."""
    match columns:
        case [str(kind), str(worker), str() | None, bytes(body), int(checksum)]:
            return checksum == _checksum(kind, worker, body)
        case [str(kind), str(worker), str() | None, bytes(body), *rest] if rest in ([], [None]):
            with contextlib.suppress(*_UNDECODABLE):
                [event] = parse_events([msgpack.unpackb(body)])
                if isinstance(event, RecordsEvent):
                    check_rows(event.rows)
                return (event.kind, event.worker) == (kind, worker)
    return False


def memory_in(columns: Sequence[Value]) -> dict[str, Any] | None:
    match columns:
        case [topic, str(), bytes(value)] if topic in _TOPICS:
            with contextlib.suppress(*_UNDECODABLE):
                fields: dict[str, Any] = msgpack.unpackb(value)
                _TOPICS[topic].parse(fields)
                return fields
    return None


def refill(database: sqlite3.Connection, found: Iterable[tuple[int, list[Value]]], length: int | None) -> None:
    """A new journal from the rows of a damaged one, which had `length` events if that is known."""
    memories = []
    for row_id, columns in found:
        if is_sound_event(columns[1:]):
            database.execute("INSERT OR IGNORE INTO events VALUES (?, ?, ?, ?, ?, ?)", [row_id, *columns[1:], None][:6])
        elif memory_in(columns) is not None:
            memories.append((row_id, columns))
        elif entry := compacted.entry_in([row_id, *columns[1:]]) if columns[1:] else None:
            compacted.insert_entry(database, entry)
        elif compacted.is_sound_chunk(chunk := [row_id, *columns[1:]]):
            compacted.insert_chunks(database, [chunk])
            if entry := compacted.entry_copied_in(chunk):
                compacted.insert_entry(database, entry)
    compacted.drop_doubles(database)
    # A row gets a higher id each time that it is replaced.
    memories.sort(key=lambda each: each[0])
    database.executemany("INSERT OR REPLACE INTO memory VALUES (?, ?, ?)", (columns for _, columns in memories))
    if (end := compacted.end_of(database)) >= max(newest(database), length or 0, 1):
        insert_gap(database, end + 1)
    elif length != 0:
        insert_gap(database, length)
    _restore_from_each_other(database)


def _restore_from_each_other(database: sqlite3.Connection) -> None:
    """Without its branch, none of a trainer's records would count, and without its snapshot nobody would know it."""
    sources = database.execute("SELECT name, value FROM memory WHERE topic = 'source'").fetchall()
    for name, source in ((name, Source.parse(msgpack.unpackb(value))) for name, value in sources):
        if source.branch:
            insert(database, [published(Branch(branch=source.branch, ancestors=source.ancestors), name, 0, 0.0)], [])
    states = database.execute(
        "SELECT body FROM events WHERE kind = 'state' "
        "AND worker NOT IN (SELECT name FROM memory WHERE topic = 'member') ORDER BY seq"
    ).fetchall()
    members = (StoredMember.parse({**msgpack.unpackb(body), "incarnation": new_id()}) for (body,) in states)
    insert(database, [], [Remember("member", each.snapshot.worker, each) for each in members if not each.snapshot.rank])


def _checksum(kind: str, worker: str, body: bytes) -> int:
    return zlib_ng.crc32(body, zlib_ng.crc32(f"{kind}/{worker}".encode()))
