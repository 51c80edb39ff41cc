"""Records as NumPy columns: those that count, one row for each step, worker and rank. Pure."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from busrun.protocol.events import BranchEvent, Event, Lineages, RecordsEvent, RowGroupEvent
from busrun.protocol.messages import Columns
from busrun.protocol.names import listing
from busrun.protocol.records import FIELDS, Record, headings
from busrun.protocol.row_groups import Head, row_group, runs_of

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]
_SLICE_VALUES = 4000
_MOST_WAITING_BYTES = 256 * 1024


class Column(NamedTuple):
    rows: Integers
    """Those that have a value, in rising order. So a metric that is seldom logged takes little room."""
    values: Floats


class Table(NamedTuple):
    sources: Sequence[tuple[str, int]]
    """Each is a worker and a rank."""
    source_numbers: Integers
    steps: Integers
    times: Floats
    columns: dict[str, Column]

    def where(self, is_kept: NDArray[np.bool_]) -> "Table":
        if is_kept.all():
            return self
        places = is_kept.cumsum() - 1
        columns = {
            key: Column(places[rows[kept]], values[kept])
            for key, (rows, values) in self.columns.items()
            if (kept := is_kept[rows]).any()
        }
        return Table(self.sources, self.source_numbers[is_kept], self.steps[is_kept], self.times[is_kept], columns)

    def of_worker(self, worker: str) -> "Table":
        return self.where(np.array([name == worker for name, _ in self.sources], bool)[self.source_numbers])

    def of_rank(self, rank: int) -> "Table":
        return self.where(np.array([each == rank for _, each in self.sources], bool)[self.source_numbers])

    def over_ranks(self) -> "Table":
        """A row for each step and worker. A value is the mean of the ranks that have one."""
        if not any(rank for _, rank in self.sources):
            return self
        names = {name: number for number, name in enumerate(dict.fromkeys(name for name, _ in self.sources))}
        workers = np.array([names[name] for name, _ in self.sources], np.int64)[self.source_numbers]
        is_first = (np.diff(self.steps, prepend=-1) != 0) | (np.diff(workers, prepend=-1) != 0)
        places, columns = is_first.cumsum() - 1, {}
        for key, (rows, values) in self.columns.items():
            starts = np.flatnonzero(np.diff(places[rows], prepend=-1))
            with np.errstate(all="ignore"):
                means = np.add.reduceat(values, starts) / np.diff(starts, append=len(rows))
                # The mean of three equal numbers may be another.
                are_equal = np.minimum.reduceat(values, starts) == np.maximum.reduceat(values, starts)
            columns[key] = Column(places[rows[starts]], np.where(are_equal, values[starts], means))
        return Table(
            [(name, 0) for name in names], workers[is_first], self.steps[is_first], self.times[is_first], columns
        )

    def slices(self) -> Iterator["Table"]:
        """Small enough for each value to become an object."""
        length, count = len(self.steps), sum(len(each.rows) for each in self.columns.values())
        size = max(_SLICE_VALUES * length // max(count, length, 1), 256)
        for start in range(0, length, size):
            part, columns = slice(start, start + size), {}
            for key, (rows, values) in self.columns.items():
                first, end = rows.searchsorted((start, start + size))
                if first < end:
                    columns[key] = Column(rows[first:end] - start, values[first:end])
            yield Table(self.sources, self.source_numbers[part], self.steps[part], self.times[part], columns)

    def records(self) -> Iterator[Record]:
        for part in self.slices():
            values: list[dict[str, float]] = [{} for _ in part.steps]
            for key, column in part.columns.items():
                for row, value in zip(column.rows.tolist(), column.values.tolist(), strict=True):
                    values[row][key] = value
            rows = zip(part.source_numbers.tolist(), part.steps.tolist(), part.times.tolist(), values, strict=True)
            yield from (Record(*self.sources[source], *rest) for source, *rest in rows)

    def arrays(self) -> dict[str, NDArray[Any]]:
        """All of one length, with NaN where a step has no value."""
        workers = np.array([worker for worker, _ in self.sources], str)[self.source_numbers]
        ranks = np.array([rank for _, rank in self.sources], np.int64)[self.source_numbers]
        arrays = dict[str, NDArray[Any]](zip(FIELDS, (workers, ranks, self.steps, self.times), strict=True))
        for heading, (rows, values) in zip(headings(list(self.columns)), self.columns.values(), strict=True):
            arrays[heading] = values if len(rows) == len(self.steps) else np.full(len(self.steps), np.nan)
            arrays[heading][rows] = values
        return arrays


class Decoded(NamedTuple):
    """A row group's rows."""

    steps: Integers
    times: Floats
    bases: Integers
    columns: dict[str, Column]


def decode(group: RowGroupEvent, keys: Iterable[str]) -> Decoded:
    head = Head.of(group.head)
    steps, shape_numbers = _numbers(head.steps, "<i8"), _numbers(head.shape_numbers, "<i8")
    places, shapes = {key: place for place, key in enumerate(group.keys)}, list(map(set, head.shapes))
    columns = {}
    for key in keys:
        has_it = np.array([places[key] in shape for shape in shapes])
        values = _numbers(zlib_ng.decompress(group.columns[key]), "<f8")
        columns[key] = Column(np.flatnonzero(has_it[shape_numbers]), values)
    bases = _numbers(head.bases, "<i8").repeat(_numbers(head.lengths, "<i8"))
    return Decoded(steps, _numbers(head.times, "<f8"), bases, columns)


def _numbers(planes: bytes, kind: str) -> NDArray[Any]:
    numbers = np.empty((len(planes) // 8, 8), np.uint8)
    # Three times as fast as a transposed copy, whose inner loop has eight bytes.
    for place, plane in enumerate(np.frombuffer(planes, np.uint8).reshape(8, -1)):
        numbers[:, place] = plane
    return numbers.view(kind).ravel()


class History:
    """Takes a bus's events, and keeps the records compressed until a table is wanted."""

    def __init__(self, wanted: Columns) -> None:
        self.lineages = Lineages()
        self.keys: dict[str, dict[str, None]] = {}
        """By worker, also those that were not wanted. They are complete once `groups` has been called."""
        self._wanted = wanted
        self._groups: list[RowGroupEvent] = []
        self._waiting: list[RecordsEvent] = []
        self._waiting_bytes = 0

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, BranchEvent):
                self.lineages.add(event)
            elif isinstance(event, RowGroupEvent):
                self._group_waiting()
                self._add_group(event)
            elif isinstance(event, RecordsEvent):
                self._waiting.append(event)
                self._waiting_bytes += len(event.rows)
                if self._waiting_bytes > _MOST_WAITING_BYTES:
                    self._group_waiting()

    def groups(self) -> list[RowGroupEvent]:
        """Each rank's in the order of their arrival."""
        self._group_waiting()
        return self._groups

    def table(self, abandoned: bool = False) -> Table:
        """The records of each worker's current branch or, if `abandoned`, all the others."""
        source = operator.attrgetter("worker", "rank")
        by_source = itertools.groupby(sorted(self.groups(), key=source), source)
        tables = [_joined([self._rows_of(each, abandoned) for each in groups]) for _, groups in by_source]
        # Abandoned branches overlap, and merging them would hide what each one measured.
        return _in_step_order(_joined([each if abandoned else _merged(each) for each in tables]))

    def describe_no_match(self) -> str | None:
        keys = [key for each in self.keys.values() for key in each]
        if not keys or any(map(self._wanted.wants, keys)):
            return None
        asked = " or ".join(self._wanted.metrics) or "an empty name"
        return f"no metric matches {asked}. The metrics are: {listing(keys, most=50)}."

    def _group_waiting(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        for batches in runs_of(waiting):
            self._add_group(row_group(batches, self._wanted.wants))

    def _add_group(self, group: RowGroupEvent) -> None:
        self.keys.setdefault(group.worker, {}).update(dict.fromkeys(group.keys))
        if group.columns:
            self._groups.append(group)

    def _rows_of(self, group: RowGroupEvent, abandoned: bool) -> Table:
        steps, times, bases, columns = decode(group, group.columns)
        last_mark = self.lineages.last_mark(group.worker, group.branch) if group.branch else np.inf
        has_value = np.zeros(len(steps), bool)
        for column in columns.values():
            has_value[column.rows] = True
        is_in_range = (steps >= self._wanted.first_step) & (steps <= self._wanted.last_step)
        table = Table([(group.worker, group.rank)], np.broadcast_to(np.int64(0), len(steps)), steps, times, columns)
        return table.where(((bases <= last_mark) != abandoned) & has_value & is_in_range)


def _joined(tables: Sequence[Table]) -> Table:
    """Each has one source."""
    if len(tables) == 1:
        return tables[0]
    sources = {source: number for number, source in enumerate(dict.fromkeys(each.sources[0] for each in tables))}
    lengths = [len(each.steps) for each in tables]
    pieces: dict[str, list[tuple[int, Column]]] = {}
    for table, start in zip(tables, itertools.accumulate(lengths, initial=0), strict=False):
        for key, column in table.columns.items():
            pieces.setdefault(key, []).append((start, column))
    every_row, numbers = np.arange(sum(lengths)), np.array([sources[each.sources[0]] for each in tables], np.int64)

    def join(parts: list[tuple[int, Column]]) -> Column:
        values = np.concatenate([each.values for _, each in parts])
        is_full = len(values) == len(every_row)
        return Column(every_row if is_full else np.concatenate([each.rows + start for start, each in parts]), values)

    return Table(
        list(sources),
        numbers.repeat(lengths) if len(sources) > 1 else np.broadcast_to(np.int64(0), len(every_row)),
        np.concatenate([np.empty(0, np.int64), *(each.steps for each in tables)]),
        np.concatenate([np.empty(0), *(each.times for each in tables)]),
        {key: join(parts) for key, parts in pieces.items()},
    )


def _merged(table: Table) -> Table:
    """One source's, with a row for each step. A later value of a key replaces an earlier one."""
    if (table.steps[1:] > table.steps[:-1]).all():
        return table
    steps, last = _last_of_each(table.steps)
    places, columns = steps.searchsorted(table.steps), {}
    for key, (rows, values) in table.columns.items():
        merged_rows, chosen = _last_of_each(places[rows])
        columns[key] = Column(merged_rows, values[chosen])
    return Table(table.sources, table.source_numbers[last], steps, table.times[last], columns)


def _last_of_each(numbers: Integers) -> tuple[Integers, Integers]:
    different, from_the_end = np.unique(numbers[::-1], return_index=True)
    return different, len(numbers) - 1 - from_the_end


def _in_step_order(table: Table) -> Table:
    if (table.steps[1:] >= table.steps[:-1]).all():
        return table
    order = table.steps.argsort(kind="stable")
    places, columns = np.empty_like(order), {}
    places[order] = np.arange(len(order))
    for key, (rows, values) in table.columns.items():
        rising = places[rows].argsort(kind="stable")
        columns[key] = Column(places[rows][rising], values[rising])
    columns = dict(sorted(columns.items(), key=lambda each: each[1].rows[0]))
    return Table(table.sources, table.source_numbers[order], table.steps[order], table.times[order], columns)
