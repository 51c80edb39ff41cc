"""Which step was the first with a value that is not finite, or with a spike. Pure."""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from busrun.protocol.records import Row
from busrun.protocol.settings import Recover

WINDOW = 128
_LEAST_FOR_A_SPIKE = 10
MOST_OVERFLOWS = 32
"""In a row. A GradScaler halves its scale after each, and needs fewer to come down from any that it starts with."""


class Bad(NamedTuple):
    step: int
    what: str


class Section(NamedTuple):
    """Of a checkpoint, which has each `Bad` as a list."""

    last_step: int = -1
    window: Sequence[float] = ()
    overflows: int = 0
    overflow: list[Any] | None = None
    bad: list[Any] | None = None


class Watch:
    def __init__(self, rule: Recover) -> None:
        self.bad: Bad | None = None
        self._overflow: Bad | None = None
        """The first of the last values, if none of those is finite and a GradScaler may yet mend that."""
        self.has_scaler = False
        self._rule, self._last_step, self._overflows = rule, -1, 0
        self._window: collections.deque[float] = collections.deque(maxlen=WINDOW)

    def note(self, rows: Iterable[Row]) -> bool:
        """True if one of them is the first bad one."""
        key, spike, window = self._rule.metric, self._rule.spike, self._window
        for step, _, values in () if self.bad else rows:
            if (value := values.get(key)) is None or step <= self._last_step:
                continue
            self._last_step = step
            if not math.isfinite(value):
                self._overflow, self._overflows = self._overflow or Bad(step, f"{key} was {value}"), self._overflows + 1
                self.bad = self._overflow if not self.has_scaler or self._overflows >= MOST_OVERFLOWS else None
            else:
                self._overflow, self._overflows = None, 0
                if spike is not None:
                    self.bad = self._judge(step, value, spike)
                    window.append(value)
            if self.bad:
                return True
        return False

    def capture(self) -> Section:
        overflow, bad = (list(each) if each else None for each in (self._overflow, self.bad))
        return Section(self._last_step, list(self._window), self._overflows, overflow, bad)

    def restore(self, saved: Section) -> None:
        self._last_step, self._overflows = saved.last_step, saved.overflows
        self._window = collections.deque(saved.window, maxlen=WINDOW)
        self._overflow, self.bad = (Bad(*each) if each else None for each in (saved.overflow, saved.bad))

    def _judge(self, step: int, value: float, spike: float) -> Bad | None:
        window = self._window
        if len(window) < _LEAST_FOR_A_SPIKE or value <= (mean := sum(window) / len(window)):
            return None
        deviation = math.dist(window, [mean] * len(window)) / math.sqrt(len(window))
        # Rounding alone must not make a spike of a value that stays the same.
        if value - mean <= max(spike * deviation, 1e-6 * abs(mean)):
            return None
        return Bad(step, f"{self._rule.metric} was {value:.4g}, against {mean:.4g} ± {deviation:.2g} before")
