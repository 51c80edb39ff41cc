"""How fast a loop goes, and how long it has left, from looks at its counters. Pure."""

import collections
from typing import NamedTuple

_WINDOW_SECONDS = 30.0
_SHORTEST_INTERVAL_SECONDS = 0.2
# A look comes up to a quarter of a second after the step that it sees, so a shorter window is worse than an old rate.
_TRUSTED_SECONDS = 1.0
_SHORTEST_PAUSE_SECONDS = 1.0


class Look(NamedTuple):
    time: float
    step: int
    epoch: int


class Rate:
    def __init__(self) -> None:
        self.per_second: float | None = None
        self.between_epochs = 0.0
        """The seconds of the last validation, or whatever stood there, if it was long enough to tell from the steps."""
        self._is_inherited = False
        self._intervals: collections.deque[tuple[float, int]] = collections.deque()
        self._seconds, self._steps = 0.0, 0
        self._since: Look | None = None
        self.has_stepped = False

    def inherit(self, per_second: float | None, between_epochs: float) -> None:
        """From the process before this one."""
        self.per_second, self.between_epochs, self._is_inherited = per_second, between_epochs, per_second is not None

    def note(self, look: Look, is_running: bool) -> None:
        """The first look and the last of a stretch of running are made as it begins and ends."""
        since = self._since
        if since and look.step > since.step:
            # The first step may compile, or start the loader's workers.
            if self.has_stepped:
                self._add(look.time - since.time, look.step - since.step, look.epoch != since.epoch)
            self.has_stepped = True
        if not (is_running and since and look.step == since.step):
            self._since = look if is_running else None

    def lose_place(self) -> None:
        """The time and the steps until the next look say nothing of the rate."""
        self._since = None

    def seconds_for(self, steps: int, epochs: float = 0) -> float | None:
        return max(steps, 0) / self.per_second + epochs * self.between_epochs if self.per_second else None

    def seconds_until(self, last_step: int | None, step: int, epochs: float) -> float | None:
        """The epochs to come are taken to be as long as the `epochs` so far."""
        if last_step is None:
            return None
        steps = max(last_step - step, 0)
        return self.seconds_for(steps, steps * epochs / max(step, 1))

    def _add(self, seconds: float, steps: int, ends_epoch: bool) -> None:
        if ends_epoch and self.per_second:
            expected = steps / self.per_second
            is_pause = seconds > max(3 * expected, _SHORTEST_PAUSE_SECONDS)
            self.between_epochs = seconds - expected if is_pause else 0.0
            if is_pause:
                return
        self._seconds, self._steps, intervals = self._seconds + seconds, self._steps + steps, self._intervals
        if intervals and intervals[-1][0] < _SHORTEST_INTERVAL_SECONDS:
            short = intervals.pop()
            seconds, steps = seconds + short[0], steps + short[1]
        intervals.append((seconds, steps))
        while self._seconds - intervals[0][0] >= _WINDOW_SECONDS:
            old = intervals.popleft()
            self._seconds, self._steps = self._seconds - old[0], self._steps - old[1]
        if self._seconds > (_TRUSTED_SECONDS if self._is_inherited else 0):
            self.per_second, self._is_inherited = self._steps / self._seconds, False
