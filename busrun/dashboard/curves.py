"""Every point of every metric, compactly, and few enough of them to draw."""

from array import array
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from busrun.protocol.events import BranchEvent, RecordsEvent, last_marks
from busrun.protocol.records import unpack_rows

# The sum of a bucket, and the span of an axis, have to stay finite.
_LARGEST = 1e150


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


class Curves:
    def __init__(self) -> None:
        self._series: dict[str, dict[str, _Series]] = {}
        self._heads: dict[str, BranchEvent] = {}
        self._branch_numbers: dict[str | None, int] = {None: 0}
        self._batch_branches, self._batch_marks = array("I"), array("d")

    def add(self, event: RecordsEvent) -> None:
        branch, mark = event.basis or (None, 0)
        batch, own = len(self._batch_marks), self._series.setdefault(event.worker, {})
        self._batch_branches.append(self._branch_numbers.setdefault(branch, len(self._branch_numbers)))
        self._batch_marks.append(mark)
        for step, _, values in unpack_rows(event.rows):
            for key, value in values.items():
                series = own.get(key) or own.setdefault(key, _Series())
                series.steps.append(step)
                series.values.append(value)
                series.batches.append(batch)

    def branch(self, event: BranchEvent) -> None:
        self._heads[event.worker] = event

    def keys(self, worker: str) -> list[str]:
        return list(self._series.get(worker, ()))

    def size(self, chosen: Iterable[tuple[str, str]]) -> int:
        return sum(len(self._series[worker][key].steps) for worker, key in chosen)

    def draw(self, worker: str, key: str, most_points: int) -> Curve:
        """The current branch. Each point is the mean of an equal stretch of steps, and of all ranks."""
        series, kept = self._series[worker][key], last_marks(self._heads.values())
        limits = np.array([kept.get(each, -1) if each else np.inf for each in self._branch_numbers])
        is_current = (np.array(self._batch_marks) <= limits[np.array(self._batch_branches)])[np.array(series.batches)]
        steps, values = np.array(series.steps), np.array(series.values)
        is_shown = is_current & np.isfinite(values)
        steps, values = steps[is_shown], values[is_shown].clip(-_LARGEST, _LARGEST)
        if len(steps):
            first = steps.min()
            buckets = ((steps - first) * (most_points / (steps.max() - first + 1))).astype(np.intp)
            counts = np.bincount(buckets)
            steps, values = (np.bincount(buckets, each)[counts > 0] / counts[counts > 0] for each in (steps, values))
        return Curve(worker, key, steps, values, int(is_current.sum() - is_shown.sum()))
