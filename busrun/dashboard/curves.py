"""Every point of every metric, compressed, and those of a curve that are worth drawing."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from busrun.history.table import Floats, Integers, decode
from busrun.protocol.events import BranchEvent, Lineages, RecordsEvent, RowGroupEvent
from busrun.protocol.records import unpack_rows
from busrun.protocol.regular_rows import regular_keys
from busrun.protocol.row_groups import row_group, runs_of

# The span of an axis has to stay finite.
_LARGEST = 1e150
_MOST_WAITING_BYTES = 64 * 1024
_MOST_UNPACKED = 32
_LEAST_UNTOUCHED = 10_000

Window = tuple[float, float]
"""A first and a last step."""


class Curve(NamedTuple):
    worker: str
    key: str
    steps: Floats
    values: Floats
    not_finite: int
    """How many of its values are NaN or infinite."""
    not_finite_steps: Floats
    """The first of those in each stretch."""


class _Points(NamedTuple):
    steps: Floats = np.empty(0)
    """Rising."""
    means: Floats = np.empty(0)
    counts: Floats = np.empty(0)

    def within(self, part: slice) -> "_Points":
        return _Points(*(each[part] for each in self))


@dataclass
class _Worker:
    keys: dict[str, None] = field(default_factory=dict)
    groups: list[RowGroupEvent] = field(default_factory=list)
    waiting: list[RecordsEvent] = field(default_factory=list)
    """Until they are enough for a group."""
    waiting_bytes: int = 0
    events: int = 0


class Curves:
    def __init__(self) -> None:
        self._workers: dict[str, _Worker] = {}
        self._lineages = Lineages()
        self._unpacked: dict[tuple[str, str], tuple[int, _Points]] = {}
        """Each with how many of its worker's groups it is from."""

    def add(self, event: RecordsEvent | RowGroupEvent) -> None:
        own = self._workers.setdefault(event.worker, _Worker())
        own.events += 1
        if isinstance(event, RowGroupEvent):
            own.keys |= dict.fromkeys(event.columns)
            own.groups.append(event)
            return
        keys = regular_keys(event.rows) or (key for _, _, values in unpack_rows(event.rows) for key in values)
        own.keys |= dict.fromkeys(keys)
        own.waiting.append(event)
        own.waiting_bytes += len(event.rows)
        if own.waiting_bytes > _MOST_WAITING_BYTES:
            own.groups += map(row_group, runs_of(own.waiting))
            own.waiting, own.waiting_bytes = [], 0

    def branch(self, event: BranchEvent) -> None:
        self._lineages.add(event)
        self._unpacked.clear()

    def keys(self, worker: str) -> list[str]:
        return list(self._workers[worker].keys) if worker in self._workers else []

    def version(self, worker: str) -> int:
        """It rises when any of its curves may have grown."""
        return self._workers[worker].events

    def draw(self, worker: str, key: str, stretches: int, window: Window | None = None) -> Curve:
        """The current branch, as the mean over its ranks."""
        own, (count, kept) = self._workers[worker], self._unpacked.pop((worker, key), (0, _Points()))
        if count < len(own.groups):
            kept = _joined(_merged(kept, self._points_in(own.groups[count:], key)))
        self._unpacked[worker, key] = len(own.groups), kept
        if len(self._unpacked) > _MOST_UNPACKED:
            del self._unpacked[next(iter(self._unpacked))]
        newest = self._points_in([row_group(each, key.__eq__) for each in runs_of(own.waiting)], key)
        parts = _merged(kept, newest)
        if window:
            parts = [
                x.within(slice(x.steps.searchsorted(window[0]), x.steps.searchsorted(window[1], "right")))
                for x in parts
            ]
        return _thinned(worker, key, [each for each in parts if len(each.steps)], stretches)

    def _points_in(self, groups: list[RowGroupEvent], key: str) -> _Points:
        steps, values = [np.empty(0)], [np.empty(0)]
        for group in (each for each in groups if key in each.columns):
            rows = decode(group, [key])
            places, column = rows.columns[key]
            last_mark = self._lineages.last_mark(group.worker, group.branch) if group.branch else np.inf
            is_current = rows.bases[places] <= last_mark
            steps.append(rows.steps[places][is_current].astype(float))
            values.append(column[is_current])
        return _by_step(np.concatenate(steps), np.concatenate(values), np.ones(sum(map(len, steps))))


def _by_step(steps: Floats, means: Floats, counts: Floats) -> _Points:
    if (steps[1:] > steps[:-1]).all():
        return _Points(steps, means, counts)
    order = steps.argsort(kind="stable")
    starts = np.flatnonzero(np.diff(steps[order], prepend=-1))
    with np.errstate(all="ignore"):
        sums, totals = (np.add.reduceat(each[order], starts) for each in (means * counts, counts))
    return _Points(steps[order[starts]], sums / totals, totals)


def _merged(points: _Points, more: _Points) -> list[_Points]:
    """In parts, so that the many old points are neither sorted again nor copied for each picture."""
    places, parts, end = points.steps.searchsorted(more.steps), [], 0
    starts = np.flatnonzero(np.diff(places, prepend=-_LEAST_UNTOUCHED) >= _LEAST_UNTOUCHED)
    for first, after in itertools.pairwise([*starts, len(places)]):
        touched = slice(places[first], places[after - 1] + 1)
        parts.append(points.within(slice(end, touched.start)))
        parts.append(_by_step(*_joined([points.within(touched), more.within(slice(first, after))])))
        end = touched.stop
    return [*parts, points.within(slice(end, None))]


def _joined(parts: Sequence[_Points]) -> _Points:
    return _Points(*map(np.concatenate, zip(*parts, strict=True)))


def _thinned(worker: str, key: str, parts: Sequence[_Points], stretches: int) -> Curve:
    edges = np.linspace(parts[0].steps[0], parts[-1].steps[-1], stretches + 1)[:-1] if parts else np.empty(0)
    pieces = [(np.empty(0),) * 3]
    for steps, values, _ in parts:
        is_finite = np.isfinite(values)
        faults = steps[~is_finite]
        finite = (steps[is_finite], values[is_finite]) if len(faults) else (steps, values)
        pieces.append((*_extremes(*finite, edges), faults))
    steps, values, faults = map(np.concatenate, zip(*pieces, strict=True))
    steps, values = _extremes(steps, values, edges)
    return Curve(worker, key, steps, values.clip(-_LARGEST, _LARGEST), len(faults), faults[_starts(faults, edges)])


def _extremes(steps: Floats, values: Floats, edges: Floats) -> tuple[Floats, Floats]:
    """Of each equal stretch of steps, the lowest and the highest point. A mean would flatten a spike."""
    if len(steps) <= 2 * len(edges):
        return steps, values
    starts = _starts(steps, edges)
    parts = zip(starts, np.split(values, starts[1:]), strict=True)
    extremes = [start + place for start, part in parts for place in (part.argmin(), part.argmax())]
    chosen = np.unique([0, *extremes, len(steps) - 1])
    return steps[chosen], values[chosen]


def _starts(steps: Floats, edges: Floats) -> Integers:
    starts = np.unique(steps.searchsorted(edges))
    return starts[starts < len(steps)]
