"""Loops that keep the script's own iterables, as `busrun.epochs` and `busrun.steps` do. Each counts from its start."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any

from busrun.data import wrappers
from busrun.data.feed import SEQUENCES, length_of
from busrun.gate import NEVER
from busrun.worker.loop.training import Training
from busrun.worker.run_state import RunState

_END = object()


def epochs_of(given: Any, loops: Training, state: RunState) -> Generator[Any, None, None]:
    iterable, bars = wrappers.without_bars(given)
    first, iterable = loops.begin_anew()[1], loops.as_it_began(iterable)
    length = length_of(iterable)
    items = _Indexed(iterable) if type(iterable) in SEQUENCES else _Drawn(iter(iterable), state, first)
    with contextlib.closing(loops.epochs(NEVER if length is None else min(first + length, NEVER))) as numbers:
        for number in numbers:
            wrappers.move_bars(bars, number - first, is_jump=state.returning_to is not None)
            if (item := items.at(number - first)) is _END:
                break
            yield item
            del item
    wrappers.close_bars(bars, state.worker.progress.epoch - first)


def steps_of(given: Any, accumulate: int, loops: Training) -> Iterator[Any]:
    """`given` is a number of steps, None for no end, or an iterable."""
    if given is not None and not isinstance(given, int):
        return loops.one_pass(given, accumulate)
    is_inner = loops.is_in_epochs()
    passes = loops.one_pass(range(NEVER if given is None else given * accumulate), accumulate, not is_inner)
    return _in_steps(passes, accumulate) if is_inner and accumulate > 1 else passes


def _in_steps(passes: Generator[int, None, None], accumulate: int) -> Iterator[int]:
    with contextlib.closing(passes):
        for number in passes:
            yield number // accumulate


class _Indexed:
    def __init__(self, sequence: Any) -> None:
        self._sequence = sequence

    def at(self, place: int) -> Any:
        return self._sequence[place] if place < len(self._sequence) else _END


class _Drawn:
    """Drawing an epoch's item is part of its opening code, and is done again from the same state."""

    def __init__(self, source: Iterator[Any], state: RunState, first: int) -> None:
        self._source, self._found = source, state.found if state.found and state.found.search.carry(source) else None
        self._items: list[Any] = []
        """Of one that found state cannot take back."""
        position = state.returning_to.position if state.returning_to else None
        if not self._found and position and position["loop"] == state.loop.number + 1:
            self._items += itertools.islice(source, position["epoch"] - first)

    def at(self, place: int) -> Any:
        if self._found:
            return next(self._found.search.epoch_items, _END)
        self._items += itertools.islice(self._source, max(place + 1 - len(self._items), 0))
        return self._items[place] if place < len(self._items) else _END
