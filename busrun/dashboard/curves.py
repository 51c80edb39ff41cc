"""Every point of every metric, compactly, and few enough of them to draw."""

from array import array
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from busrun.protocol.events import BranchEvent, Lineages, RecordsEvent
from busrun.protocol.records import unpack_rows

# The sum of a bucket, and the span of an axis, have to stay finite.
_LARGEST = 1e150
# A curve grows by this factor before its stretches are cut anew.
_MOST_GROWTH = 1.25


class Curve(NamedTuple):
    worker: str
    key: str
    steps: NDArray[np.float64]
    values: NDArray[np.float64]
    not_finite: int
    """How many points were left out for that reason."""


class _Series:
    __slots__ = ("batches", "steps", "values")

    def __init__(self) -> None:
        self.steps, self.values, self.batches = array("d"), array("d"), array("I")


class _Sums(NamedTuple):
    """Of a series' first points, by stretch of steps. With a million, going through all would hold up the keys."""

    points: int
    first_step: float
    stretch: float
    totals: NDArray[np.float64]
    """A row each for the number of points, their steps and their values."""
    not_finite: int


class Curves:
    def __init__(self) -> None:
        self._series: dict[str, dict[str, _Series]] = {}
        self._lineages = Lineages()
        self._branch_numbers: dict[tuple[str, str | None], int] = {}
        self._batch_branches, self._batch_marks = array("I"), array("d")
        self._sums: dict[tuple[str, str, int], _Sums] = {}

    def add(self, event: RecordsEvent) -> None:
        branch, mark = event.basis or (None, 0)
        batch, own = len(self._batch_marks), self._series.setdefault(event.worker, {})
        self._batch_branches.append(self._branch_numbers.setdefault((event.worker, branch), len(self._branch_numbers)))
        self._batch_marks.append(mark)
        for step, _, values in unpack_rows(event.rows):
            for key, value in values.items():
                series = own.get(key) or own.setdefault(key, _Series())
                series.steps.append(step)
                series.values.append(value)
                series.batches.append(batch)

    def branch(self, event: BranchEvent) -> None:
        self._lineages.add(event)
        self._sums.clear()

    def keys(self, worker: str) -> list[str]:
        return list(self._series.get(worker, ()))

    def size(self, chosen: Iterable[tuple[str, str]]) -> int:
        return sum(len(self._series[worker][key].steps) for worker, key in chosen)

    def draw(self, worker: str, key: str, points: int) -> Curve:
        """The current branch, in about that many points: each the mean of an equal stretch of steps and all ranks."""
        series, earlier = self._series[worker][key], self._sums.get((worker, key, points))
        sums = self._sums[worker, key, points] = self._sum(series, points, earlier)
        counts, steps, values = sums.totals[:, sums.totals[0] > 0]
        return Curve(worker, key, steps / counts, values / counts, sums.not_finite)

    def _sum(self, series: _Series, points: int, earlier: _Sums | None) -> _Sums:
        start, room = earlier.points if earlier else 0, int(points * _MOST_GROWTH) + 1
        steps, values = np.array(series.steps[start:]), np.array(series.values[start:])
        is_current = self._current_batches()[np.array(series.batches[start:], np.intp)]
        is_shown = is_current & np.isfinite(values)
        steps, values = steps[is_shown], values[is_shown].clip(-_LARGEST, _LARGEST)
        first, last = (steps.min(), steps.max()) if len(steps) else (0, 0)
        base = earlier or _Sums(0, first, (last - first + 1) / points, np.zeros((3, room)), 0)
        places = (steps - base.first_step) / base.stretch
        if ((places < 0) | (places >= room)).any():
            return self._sum(series, points, None)
        buckets = places.astype(np.intp)
        return base._replace(
            points=len(series.steps),
            totals=base.totals + [np.bincount(buckets, each, room) for each in (None, steps, values)],
            not_finite=base.not_finite + int(is_current.sum() - is_shown.sum()),
        )

    def _current_batches(self) -> NDArray[np.bool_]:
        last_mark = self._lineages.last_mark
        limits = np.array([last_mark(worker, each) if each else np.inf for worker, each in self._branch_numbers])
        return np.asarray(np.array(self._batch_marks) <= limits[np.array(self._batch_branches)])
