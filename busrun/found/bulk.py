"""Containers with too many items to go into one by one, such as a data set's samples or a sampler's indices."""

import array
import collections
import itertools
import marshal
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from busrun.found.arrays import writes_to
from busrun.found.kinds import Kind, Sorter
from busrun.found.node import Context, Node
from busrun.protocol.model import SCALARS

# The most objects that a walk takes from one container. Lists, dicts and objects change inside more often than samples.
_MOST_SAMPLES, _MOST_CONTAINED, _MOST_OBJECTS = 256, 2048, 20_000
_MOST_IN_DATA_SET = 32
_MOST_DEPTH = 6
_PLAIN = (list, tuple, dict, set, collections.deque)
_MOST_MARSHALLED, _MOST_GLANCED = 200_000, 20_000
_MOST_PROBED = 256


class Column(list[Any]):
    """A copy of a container's items. Unlike a list, it can be referred to weakly."""


class Columns:
    """Copying a million items takes ten times as long as seeing that they are still the same."""

    def __init__(self) -> None:
        self._last: weakref.WeakValueDictionary[int, Column] = weakref.WeakValueDictionary()

    def copy(self, container: object, items: Collection[Any]) -> Column:
        last = self._last.get(id(container))
        if last is None or type(items) is not list or not are_the_same([last], [items]):
            self._last[id(container)] = last = Column(items)
        return last


def is_bulk(items: Collection[Any], node: Node, sorter: Sorter) -> bool:
    """It goes by one item, which is enough to tell samples from the parts of a program."""
    item = next(iter(items))
    kind = sorter.kind_of(item)
    if node.context & Context.WEIGHTS and kind is not Kind.VALUE:
        return False
    if issubclass(type(item), torch.nn.Module | torch.optim.Optimizer | torch.nn.Parameter):
        return False
    if node.context & Context.DATA and kind is not Kind.VALUE and not _is_step_of_loading(item):
        most = _MOST_IN_DATA_SET
    elif kind in (Kind.VALUE, Kind.TUPLE):
        most = _MOST_SAMPLES
    else:
        most = _MOST_CONTAINED if kind in (Kind.LIST, Kind.DICT, Kind.ARRAY) else _MOST_OBJECTS
    return len(items) * _weight(item, _MOST_DEPTH) > most


def _is_step_of_loading(item: object) -> bool:
    return callable(item) or issubclass(type(item), Dataset)


def _weight(item: Any, depth: int) -> int:
    """About how many objects it is made of. Numbers count for a tenth."""
    if type(item) not in _PLAIN or not item or not depth:
        return 1
    first = next(iter(item.values() if type(item) is dict else item))
    return 1 + (len(item) // 10 if type(first) in (int, float, str) else len(item) * _weight(first, depth - 1))


def are_the_same(columns: Sequence[list[Any]], others: Sequence[list[Any]]) -> bool:
    """`==` passes over items that are the same object at the speed of memory. It stops at the first that is not."""
    try:
        return bool(columns == others)
    except Exception:
        return False


def can_change_inside(items: list[Any], sorter: Sorter) -> bool:
    def can(item: Any) -> bool:
        return any(map(can, item[:16])) if type(item) is tuple else sorter.kinds.get(type(item)) is not Kind.VALUE

    return any(map(can, spread(items, 4)))


def probes_in(items: list[Any], node: Node) -> list[Any]:
    most = _MOST_IN_DATA_SET if node.context & Context.DATA else _MOST_PROBED
    return spread(items, max(most // _weight(items[0], _MOST_DEPTH), 4))


def glance_at(items: list[Any]) -> int | None:
    """It shows, in this process, that an item's part was set or that torch has written to it. None for too many."""

    def mark(part: Any) -> Any:
        if type(part) in SCALARS:
            return part
        return id(part), writes_to(part) if type(part) is torch.Tensor else len(part) if type(part) in _PLAIN else None

    def parts_of(item: Any) -> Iterable[Any]:
        holder = vars(item) if type(item).__dictoffset__ and not isinstance(item, torch.Tensor | dict) else item
        return holder.values() if isinstance(holder, dict) else holder if type(holder) in _PLAIN else (holder,)

    if len(items) * len(list(parts_of(items[0]))) > 5 * _MOST_GLANCED or len(items) > _MOST_GLANCED:
        return None
    return hash(tuple(mark(part) for item in items for part in parts_of(item)))


def spread(items: list[Any], count: int) -> list[Any]:
    return items[:: max(len(items) // count, 1)][:count]


def plain_bytes(items: list[Any]) -> bytes | None:
    """Of all that is in them, if that is quick."""
    if (
        not items
        or type(items[0]) not in (list, dict)
        or len(items) * _weight(items[0], _MOST_DEPTH) > _MOST_MARSHALLED
    ):
        return None
    try:
        # Later versions write an object that comes twice as a reference, and go by reference counts for that.
        return marshal.dumps(list(items), 2)
    except ValueError:
        return None


def packed(items: list[Any]) -> NDArray[Any] | None:
    """Whole numbers alone, or floats alone, as an array."""
    code = {int: "q", float: "d"}.get(type(items[0])) if items else None
    if code is None or len(set(map(type, items))) > 1:
        return None
    try:
        return np.frombuffer(array.array(code, items), code)
    except OverflowError:
        return None


def places_in(earlier: list[Any], items: list[Any]) -> NDArray[np.int64]:
    """Where each of the items was, or -1."""
    places = dict(zip(map(id, earlier), itertools.count(), strict=False))
    return np.fromiter(map(places.get, map(id, items), itertools.repeat(-1)), np.int64, len(items))
