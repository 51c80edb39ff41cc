"""From logged values to one row for each step."""

import math
from collections.abc import Mapping
from typing import Any

from busrun.protocol.records import Row
from busrun.worker.link.values import Share


class Averages:
    """A step stays open after its row is taken, since an epoch's closing code logs under its last step.

    Whatever changes then goes into a further row for that step, whose values replace those of the first.
    """

    def __init__(self) -> None:
        self._rows: list[Row] = []
        self._step = -1
        self._time = 0.0
        self._means: dict[str, float] = {}
        self._sums: dict[str, tuple[float, float]] = {}
        """Only for keys whose mean is not simply their one value."""
        self._changed: dict[str, float] = {}

    def add(self, step: int, time: float, values: dict[str, Any], all_floats: bool) -> None:
        if step != self._step:
            if self._changed:
                self._rows.append((self._step, self._time, self._changed))
            self._step = step
            if self._sums:
                self._sums = {}
            if all_floats:
                self._time = time
                self._means = self._changed = values
                return
            self._means, self._changed = {}, {}
        self._time = time
        for key, value in values.items():
            total, weight = map(float, value) if isinstance(value, Share) else (float(value), 1.0)
            if key in self._means:
                earlier_total, earlier_weight = self._sums.get(key, (self._means[key], 1.0))
                total, weight = earlier_total + total, earlier_weight + weight
            self._sums[key] = total, weight
            self._means[key] = self._changed[key] = total / weight if weight else math.nan

    def add_one_for_each_step(self, steps: list[int], times: list[float], values: list[dict[str, float]]) -> None:
        """As `add` with floats alone and rising steps, at a third of the cost."""
        self.add(steps[0], times[0], values[0], True)
        if len(steps) > 1:
            self.add(steps[-1], times[-1], values[-1], True)
            self._rows += zip(steps[1:-1], times[1:-1], values[1:-1], strict=True)
            self._rows = [row for row in self._rows if row[2]] if not all(values) else self._rows

    @property
    def open_step(self) -> int:
        return self._step

    @property
    def has_rows(self) -> bool:
        return bool(self._rows or self._changed)

    def take_rows(self, with_open_step: bool = True) -> list[Row]:
        if self._changed and with_open_step:
            self._rows.append((self._step, self._time, dict(self._changed)))
            self._changed = {}
        rows, self._rows = self._rows, []
        return rows

    def shares(self) -> dict[str, tuple[float, float]]:
        return {key: self._sums.get(key, (mean, 1.0)) for key, mean in self._means.items()}

    def capture(self) -> dict[str, Any]:
        # A key may be a member of an enum of strings, as MONAI's are, which could not be saved.
        means, sums = ({str.__str__(key): each for key, each in part.items()} for part in (self._means, self._sums))
        return {"step": self._step, "means": means, "sums": sums}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self._step, self._means, self._sums = saved["step"], dict(saved["means"]), dict(saved["sums"])
