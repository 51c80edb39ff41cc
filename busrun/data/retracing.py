"""Going through a pass over a loader again, with the random numbers that it had the first time."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

from busrun.data import replayed
from busrun.data.feed import Notes, check_first
from busrun.data.fingerprint import fingerprint
from busrun.state.randomness import generator_states, restore_global_states

# For a wrapper that loads ahead in this process, and so has drawn for the next batch between two earlier steps.
_NOTED_FETCHES = 4
_FIRST_WATCHED, _WATCHED_EVERY = 16, 128
_END = object()


class Retracing:
    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        """Made just before `iter`, unless it is `saved`."""
        self._at_start: dict[str, Any] = saved["at_start"] if saved else generator_states()
        noted: list[tuple[int, dict[str, Any]]] = list(saved["before_fetches"]) if saved else []
        self._before_first = noted[:1]
        """A `zip` may start another loader between `iter` and the first batch."""
        self._before_fetches = collections.deque(noted[1:], maxlen=_NOTED_FETCHES)

    def capture(self) -> dict[str, Any]:
        return {"at_start": self._at_start, "before_fetches": [*self._before_first, *self._before_fetches]}

    def noting(self, source: Iterator[Any], start: int, notes: Notes, is_plain: bool) -> Generator[Any, None, None]:
        """One that `is_plain` loads nothing ahead in this process."""
        drawn_from: set[str] = set()
        for number in itertools.count(start):
            # To read all generators takes a tenth of a small step, so most fetches note only those that one has used.
            is_watched = not is_plain and (number - start < _FIRST_WATCHED or number % _WATCHED_EVERY == 0)
            is_whole = is_watched or not number
            before = generator_states(None if is_whole else drawn_from) if is_whole or drawn_from else {}
            if not number:
                self._before_first = [(0, before)]
            elif before:
                self._before_fetches.append((number, before))
            if (batch := next(source, _END)) is _END:
                return
            if is_watched and number:
                after = generator_states()
                drawn_from |= {name for name in before if _differ(before[name], after[name])}
            if not (number or is_plain):
                notes.first = fingerprint([batch])
            yield batch
            del batch

    def replay(
        self, begin: Callable[[], Iterator[Any]], start: int, notes: Notes, earlier: Notes | None
    ) -> Iterator[Any]:
        """What `begin` gives, with batch `start` next. The caller restores the random state."""
        restore_global_states(self._at_start)
        source, noted = begin(), dict(self.capture()["before_fetches"])

        def again() -> Iterator[Any]:
            for number in itertools.count():
                if number in noted:
                    restore_global_states(noted[number])
                if (batch := next(source, _END)) is _END:
                    return
                if not number:
                    check_first(fingerprint([batch]), notes, earlier)
                yield batch

        replayed.replay(again(), start, done=0)
        return source


def _differ(state: object, other: object) -> bool:
    return state != other if type(state) is tuple else fingerprint(state) != fingerprint(other)
