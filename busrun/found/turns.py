"""Telling a script's loops apart by where its own `for` lines around each one stand. Pure."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from busrun.found.fingerprints import digest
from busrun.found.interpreter import RangeIterator
from busrun.found.kinds import SEQUENCE_ITERATORS, TABLE_ITERATORS
from busrun.found.values import spelling_of
from busrun.protocol.model import SCALARS

_MOST_NOTED = 1000


class Turn(NamedTuple):
    """Digests. A list of files may grow, and one of temporary paths has other items in each process."""

    items: int
    places: int


class Turns:
    """The loops that a process has begun."""

    def __init__(self) -> None:
        self.count = 0
        self.noted: dict[int, Turn] = {}
        """By the number of a loop with no block."""

    def begin(self, turn: Turn | None) -> None:
        if turn:
            self.noted.pop(max(self.count - 1, _MOST_NOTED), None)
            self.noted[self.count] = turn
        self.count += 1

    def pass_over(self, earlier: Mapping[int, Turn], now: Turn) -> int:
        """Before a loop: how many the script has left out, since it has their results. They count as gone through."""
        count = loops_passed_over(earlier, self.count, now)
        self.noted |= {each: earlier[each] for each in earlier if self.count <= each < self.count + count}
        self.count += count
        return count

    def has_come_another_way(self, earlier: Mapping[int, Turn]) -> bool:
        """To the loop that has just begun."""
        now = self.noted.get(self.count - 1)
        return now is not None and has_strayed(earlier, self.count - 1, now)


def turn_of(iterators: Iterable[Any]) -> Turn:
    readings = [reading for each in iterators for reading in _read(each)]
    return Turn(digest([item for item, _ in readings]), digest([place for _, place in readings]))


def loops_passed_over(earlier: Mapping[int, Turn], number: int, now: Turn) -> int:
    """How many of an `earlier` process's loops the script has left out before the one that would have that number."""
    alike = (each for each, turn in earlier.items() if each >= number and turn.items == now.items)
    return next(alike, number) - number if number in earlier else 0


def has_strayed(earlier: Mapping[int, Turn], number: int, now: Turn) -> bool:
    then = earlier.get(number, now)
    is_anothers = any(each.items == now.items for each in earlier.values())
    return then.items != now.items and (is_anothers or then.places != now.places)


def _read(iterator: Any) -> Iterator[tuple[object, object]]:
    """Its item and its place. How many more it has may change."""
    kind = type(iterator)
    if kind in (enumerate, zip):
        for each in iterator.__reduce__()[1][: 1 if kind is enumerate else None]:
            yield from _read(each)
    elif kind is RangeIterator:
        _, (numbers,), place = iterator.__reduce__()
        yield (following := numbers.start + (place or 0) * numbers.step), following
    elif kind in SEQUENCE_ITERATORS:
        _, (sequence,), *state = iterator.__reduce__()
        place = state[0] if state else 0
        has_item = type(sequence) in (list, tuple) and 0 < place <= len(sequence) and kind is type(iter(sequence))
        yield sequence[place - 1] if has_item and _is_plain(sequence[place - 1]) else place, place
    elif kind in TABLE_ITERATORS and not kind.__name__.startswith("set"):
        # It tells only what is left.
        yield (left := iterator.__length_hint__()), left


def _is_plain(item: object) -> bool:
    return all(map(_is_plain, item)) if type(item) is tuple else type(item) in SCALARS or bool(spelling_of(type(item)))
