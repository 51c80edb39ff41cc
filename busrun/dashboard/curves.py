"""Every point of every metric, compressed, and those of a curve that are worth drawing."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from busrun.history.table import Floats, Integers, decode
from busrun.protocol.events import BranchEvent, Lineages, RecordsEvent, RowGroupEvent
from busrun.protocol.records import unpack_rows
from busrun.protocol.row_groups import row_group, runs_of

# The span of an axis has to stay finite.
_LARGEST = 1e150
_MOST_WAITING_BYTES = 64 * 1024
_MOST_UNPACKED = 32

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
    groups: int = 0
    """How many of its worker's they are from."""
    steps: Floats = np.empty(0)
    """Rising."""
    sums: Floats = np.empty(0)
    counts: Floats = np.empty(0)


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
        self._unpacked: dict[tuple[str, str], _Points] = {}

    def add(self, event: RecordsEvent | RowGroupEvent) -> None:
        own = self._workers.setdefault(event.worker, _Worker())
        own.events += 1
        if isinstance(event, RowGroupEvent):
            own.keys |= dict.fromkeys(event.columns)
            own.groups.append(event)
            return
        for keys in dict.fromkeys(tuple(values) for _, _, values in unpack_rows(event.rows)):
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
        own, earlier = self._workers[worker], self._unpacked.pop((worker, key), _Points())
        kept = self._unpacked[worker, key] = self._with(earlier, own.groups[earlier.groups :], key)
        if len(self._unpacked) > _MOST_UNPACKED:
            del self._unpacked[next(iter(self._unpacked))]
        group = functools.partial(row_group, is_wanted=key.__eq__)
        _, steps, sums, counts = self._with(kept, list(map(group, runs_of(own.waiting))), key)
        inside = slice(steps.searchsorted(window[0]), steps.searchsorted(window[1], "right")) if window else slice(None)
        return thinned(worker, key, steps[inside], sums[inside] / counts[inside], stretches)

    def _with(self, points: _Points, groups: list[RowGroupEvent], key: str) -> _Points:
        steps, values = [np.empty(0)], [np.empty(0)]
        for group in (each for each in groups if key in each.columns):
            rows = decode(group, [key])
            places, column = rows.columns[key]
            last_mark = self._lineages.last_mark(group.worker, group.branch) if group.branch else np.inf
            is_current = rows.bases[places] <= last_mark
            steps.append(rows.steps[places][is_current].astype(float))
            values.append(column[is_current])
        with np.errstate(all="ignore"):
            more = _by_step(np.concatenate(steps), np.concatenate(values))
            return _Points(points.groups + len(groups), *_merged(points, *more))


def _by_step(steps: Floats, values: Floats) -> tuple[Floats, Floats, Floats]:
    if (steps[1:] > steps[:-1]).all():
        return steps, values, np.ones(len(steps))
    order = steps.argsort(kind="stable")
    starts = np.flatnonzero(np.diff(steps[order], prepend=-1))
    return steps[order[starts]], np.add.reduceat(values[order], starts), np.diff(starts, append=float(len(steps)))


def _merged(points: _Points, steps: Floats, sums: Floats, counts: Floats) -> Sequence[Floats]:
    """The few new points are placed among the many, which are not sorted again for each picture."""
    if not (len(steps) and len(points.steps)):
        return (steps, sums, counts) if len(steps) else points[1:]
    places = points.steps.searchsorted(steps)
    is_known = points.steps.take(places, mode="clip") == steps
    merged = [np.concatenate([old, new[~is_known]]) for old, new in zip(points[1:], (steps, sums, counts), strict=True)]
    merged[1][places[is_known]] += sums[is_known]
    merged[2][places[is_known]] += counts[is_known]
    if (places[~is_known] == len(points.steps)).all():
        return merged
    order = merged[0].argsort(kind="stable")
    return [each[order] for each in merged]


def thinned(worker: str, key: str, steps: Floats, values: Floats, stretches: int) -> Curve:
    """Of each equal stretch of steps, the lowest and the highest point. A mean would flatten a spike."""
    is_finite = np.isfinite(values)
    edges = np.linspace(steps[0], steps[-1], stretches + 1)[:-1] if len(steps) else steps
    faults = steps[~is_finite]
    first_faults = faults[_starts(faults, edges)]
    if len(faults):
        steps, values = steps[is_finite], values[is_finite]
    if len(steps) > 2 * stretches:
        starts = _starts(steps, edges)
        parts = zip(starts, np.split(values, starts[1:]), strict=True)
        extremes = [start + place for start, part in parts for place in (part.argmin(), part.argmax())]
        chosen = np.unique([0, *extremes, len(steps) - 1])
        steps, values = steps[chosen], values[chosen]
    return Curve(worker, key, steps, values.clip(-_LARGEST, _LARGEST), len(faults), first_faults)


def _starts(steps: Floats, edges: Floats) -> Integers:
    starts = np.unique(steps.searchsorted(edges))
    return starts[starts < len(steps)]
