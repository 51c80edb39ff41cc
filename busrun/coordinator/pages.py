"""A page of the journal's events, from its rows and its row groups alike."""

import contextlib
import functools
import operator
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgpack

from busrun.coordinator import compacted, rows
from busrun.protocol.messages import Read
from busrun.protocol.names import matches
from busrun.protocol.row_groups import batches_in

_PAGE_EVENTS = 2000
_PAGE_BYTES = 256 * 1024
_PAGE_SPANS = 16


class Page(NamedTuple):
    events: list[dict[str, Any]]
    cursor: int
    """The last event that was looked at, chosen or not."""
    newest: int
    missing: int
    """How many of those that were looked for had been lost to damage."""


def read_page(database: sqlite3.Connection, request: Read) -> Page:
    # A reader in another process must not see a compaction happen between two statements.
    with database:
        database.execute("BEGIN")
        newest = rows.newest(database)
        page = _Filling(database, request, min(request.after, newest))
        for _ in range(_PAGE_SPANS):
            entries = compacted.entries_after(database, page.cursor)
            if not entries or entries[0].since > page.cursor:
                page.add_rows(entries[0].since if entries else newest)
                break
            page.add_span(entries)
            if page.size >= _PAGE_BYTES:
                break
    return Page(page.events, page.cursor, newest, page.missing)


def choice_of(request: Read) -> Callable[[str, str], bool]:
    """Whether it asks for an event of that kind and worker."""
    kinds: Sequence[str] | None = request.kinds

    @functools.cache
    def is_wanted(kind: str, worker: str) -> bool:
        target = request.branches_of if kind == "branch" else request.target
        return (kinds is None or kind in kinds) and matches(worker, target)

    return is_wanted


class _Filling:
    def __init__(self, database: sqlite3.Connection, request: Read, cursor: int) -> None:
        self.events: list[dict[str, Any]] = []
        self.cursor, self.size, self.missing = cursor, 0, 0
        self._database, self._columns, self._is_wanted = database, request.columns, choice_of(request)

    def add_rows(self, end: int) -> None:
        first, found = self.cursor, 0
        for seq, kind, worker, body in self._rows(first, end, _PAGE_EVENTS):
            self.cursor, found = seq, found + (kind != rows.GAP)
            self._add_row(seq, kind, worker, body)
            if self.size >= _PAGE_BYTES:
                break
        if first == self.cursor < end:
            if end == rows.newest(self._database):
                raise sqlite3.DatabaseError("its last events cannot be found")
            self.cursor = end
        self.missing += self.cursor - first - found

    def add_span(self, entries: Sequence[compacted.Entry]) -> None:
        """All the rest of it, since its row groups overlap."""
        since, until, start, found = entries[0].since, entries[0].until, len(self.events), 0
        for seq, kind, worker, body in self._rows(since, until, -1):
            found += kind != rows.GAP
            if seq > self.cursor:
                self._add_row(seq, kind, worker, body)
        for entry in entries:
            found += entry.batches - (self._add_group(entry) if self._is_wanted("records", entry.worker) else 0)
        self.events[start:] = sorted(self.events[start:], key=operator.itemgetter("seq"))
        self.missing += min(max(until - since - found, 0), until - self.cursor)
        self.cursor = until

    def _add_group(self, entry: compacted.Entry) -> int:
        """How many of its batches are damaged."""
        # A reader that is in the middle of the span has had some of its batches.
        columns = self._columns if self.cursor == entry.since else None
        if columns and not columns.overlaps(entry.first_step, entry.last_step):
            return 0
        group, lost = compacted.read(self._database, entry, columns.wants if columns else lambda _: True)
        if group and columns:
            self.events.append(group.as_dict())
            self.size += len(group.head) + sum(map(len, (*group.keys, *group.columns.values())))
        elif group:
            batches = [each for each in batches_in(group) if each.seq > self.cursor]
            self.events += (each.as_dict() for each in batches)
            self.size += sum(len(each.rows) for each in batches)
        return lost

    def _add_row(self, seq: int, kind: str, worker: str, body: bytes) -> None:
        if kind != rows.GAP and self._is_wanted(kind, worker):
            self.events.append({**msgpack.unpackb(body), "seq": seq})
            self.size += len(body)

    def _rows(self, since: int, until: int, most: int) -> Iterator[tuple[int, str, str, bytes]]:
        with contextlib.closing(rows.events_between(self._database, since, until, most)) as found:
            yield from ((seq, kind, worker, body) for seq, kind, worker, _, body in found)
