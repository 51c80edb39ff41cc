"""Seeing through what scripts put around a loader: `enumerate`, `zip`, `islice` and progress bars."""

import inspect
import itertools
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from busrun.data.feed import SEQUENCES, length_of
from busrun.torch_compat import loader_iterators

PYTHONS_OWN = frozenset(map(type, (iter([]), iter(()), iter(range(0)), itertools.count(), itertools.repeat(0))))


def without_bars(iterable: Any) -> tuple[Any, list[Any]]:
    """What gives the items, and the bars of tqdm that were around it, which cannot be put at a later item."""
    if _is_bar(iterable):
        inner, bars = without_bars(iterable.iterable)
        return inner, [iterable, *bars]
    if type(iterable) is enumerate:
        parts: Any = iterable.__reduce__()[1]
        source, count = parts
        is_new = type(source) is types.GeneratorType and inspect.getgeneratorstate(source) == inspect.GEN_CREATED
        if is_new and _is_bar(bar := source.gi_frame.f_locals.get("self")):
            inner, bars = without_bars(bar)
            return enumerate(inner, count), bars
    return iterable, []


def is_moved_by_hand(value: Any) -> bool:
    """A bar with no iterable, which the script updates."""
    return _is_tqdms(value) and value.iterable is None


def _is_bar(value: Any) -> bool:
    return _is_tqdms(value) and value.iterable is not None


def _is_tqdms(value: Any) -> bool:
    """Not one of a class that does something of its own with the items."""
    kind = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    return kind is not None and issubclass(type(value), kind) and type(value).__iter__.__module__.startswith("tqdm.")


def moving_bars(items: Iterator[Any], bars: Sequence[Any], done: int) -> Iterator[Any]:
    if done:
        move_bars(bars, done, is_jump=True)
    for item in items:
        yield item
        del item
        for bar in bars:
            bar.update()
    close_bars(bars, None)


def close_bars(bars: Sequence[Any], done: int | None) -> None:
    if done is not None:
        move_bars(bars, done, is_jump=False)
    for bar in bars:
        bar.close()


def move_bars(bars: Sequence[Any], done: int, is_jump: bool) -> None:
    for bar in (each for each in bars if not each.disable):
        if is_jump:
            # The rate counts from `initial`.
            bar.n = bar.last_print_n = bar.initial = done
        bar.update(done - bar.n)


def parts_of(iterator: Any) -> list[Any]:
    """The iterators at the bottom of it."""
    if type(iterator) in (enumerate, zip):
        inner = iterator.__reduce__()[1][: 1 if type(iterator) is enumerate else None]
        return [part for each in inner for part in parts_of(each)]
    return [iterator]


def is_stream(data: Any) -> bool:
    """Of a loader, or of one of the `parts_of` an iterator. It may draw at any batch, and keep what it has drawn."""
    if isinstance(data, Iterator):
        return not (_loads_by_index(data) or type(data) in PYTHONS_OWN)
    return isinstance(data.dataset, IterableDataset) if isinstance(data, DataLoader) else type(data) not in SEQUENCES


def is_plain(iterator: Any) -> bool:
    """Whether it loads each batch by its indices, and none ahead in this process."""
    return all(map(_loads_by_index, parts_of(iterator)))


def _loads_by_index(part: Any) -> bool:
    return type(part) in loader_iterators.LOADER_ITERATORS and not loader_iterators.reads_stream(part)


def only_counts(iterable: Any) -> bool:
    """The loop then gets its data in another way, which may well be at random."""
    counters = (range, type(iter(range(0))), itertools.count, itertools.repeat)
    return all(type(each) in counters for each in parts_of(iterable))


def length_through(iterable: Any) -> int | None:
    """Of one that has given nothing yet."""
    lengths = [_length(each) for each in parts_of(iterable)]
    return None if not lengths or None in lengths or min(lengths) == sys.maxsize else min(lengths)  # type: ignore[type-var]


def _length(part: Any) -> int | None:
    if type(part) in (itertools.count, itertools.cycle):
        return sys.maxsize
    if type(part) in loader_iterators.LOADER_ITERATORS:
        is_known = not (loader_iterators.reads_stream(part) or loader_iterators.place_of(part)["given"])
        return length_of(part) if is_known else None
    is_counted = type(part) in (type(iter(range(0))), type(iter([])), type(iter(())))
    return part.__length_hint__() if is_counted else length_of(part)
