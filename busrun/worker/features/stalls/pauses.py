"""How long a loop has been seen to stand still at each place in its code, and so when it is overdue. Pure.

A place is a number for a whole stack. So a validation or a save is known wherever the script has it, and however long
it is, a loader that hangs is noticed as soon as ever.
"""

import heapq
from collections.abc import Mapping

LEAST_SECONDS = 30.0
_FACTOR = 3
_MOST_PLACES = 256
_MOST_WORKING_SECONDS = 3600.0


class Pauses:
    def __init__(self) -> None:
        self.longest: dict[int, float] = {}
        """By place, the longest pause in which the loop was seen there. It is replaced, and never changed."""
        self.seconds = 0.0
        """Of the present one."""
        self._places: set[int] = set()
        self._worked_at = self._last_seconds = 0.0

    @property
    def is_worth_a_look(self) -> bool:
        return self.seconds > LEAST_SECONDS / 10

    def see(self, place: int) -> None:
        if len(self._places) < _MOST_PLACES:
            self._places.add(place)

    def note_work(self) -> None:
        if self.seconds < _MOST_WORKING_SECONDS:
            self._worked_at = self.seconds

    def excuse(self) -> None:
        """The time so far was no sign of a hang."""
        self._worked_at = self.seconds

    def end(self, is_learned: bool) -> None:
        if is_learned and self._places and _FACTOR * self.seconds > LEAST_SECONDS:
            self.learn(dict.fromkeys(self._places, self.seconds))
        self._last_seconds, self.seconds, self._worked_at, self._places = self.seconds, 0.0, 0.0, set()

    def learn(self, pauses: Mapping[int, float]) -> None:
        known = self.longest | {place: max(each, self.longest.get(place, 0)) for place, each in pauses.items()}
        self.longest = dict(heapq.nlargest(4 * _MOST_PLACES, known.items(), key=lambda item: item[1]))

    def is_long(self, steps_per_second: float | None) -> bool:
        """Whether it is far beyond both a step and whatever has stood here before."""
        step = 1 / steps_per_second if steps_per_second else self._last_seconds
        usual = max([step, *(self.longest.get(each, 0) for each in self._places)])
        return self.seconds > max(LEAST_SECONDS, _FACTOR * usual)

    @property
    def has_worked_lately(self) -> bool:
        return self.seconds - self._worked_at <= LEAST_SECONDS
