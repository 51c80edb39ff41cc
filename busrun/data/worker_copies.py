"""A loader's workers have the data set as it was when they started, and those of a restart have to get it so again."""

import contextlib
import copy
import itertools
import operator
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from busrun.data.survey import reachable
from busrun.protocol.model import SCALARS
from busrun.torch_compat import loader_iterators

Outdated = tuple[Any, ...]
"""An object, the name of an attribute, and the value that the workers have for it unless they have none."""

_MOST_OBJECTS, _MOST_COPIED_ITEMS = 500, 10_000
_APART = (type, types.FunctionType, types.MethodType, torch.nn.Module, torch.optim.Optimizer)
_at_start: "weakref.WeakKeyDictionary[Any, Copies]" = weakref.WeakKeyDictionary()


class Copies:
    """The attributes of a data set, a collator and their parts, as workers that start now get them."""

    def __init__(self, dataset: object, collate: object) -> None:
        found = reachable({"dataset": dataset, "collate": collate}, enters=lambda each: not _is_apart(each))
        parts = (each for _, each in itertools.islice(found, _MOST_OBJECTS))
        owners = (each for each in parts if type(each).__dictoffset__ and not _is_apart(each))
        self._attributes = [(each, {name: _kept(value) for name, value in vars(each).items()}) for each in owners]

    def outdated(self) -> list[Outdated]:
        """What has changed in this process since."""
        return [
            (owner, name, *([then[name]] if name in then else ()))
            for owner, then in self._attributes
            for name, value in vars(owner).items()
            if not (name in then and _is_same(then[name], value))
        ]


def note_start(iterator: Any) -> None:
    _at_start[iterator] = Copies(*loader_iterators.copied_to_workers(iterator))


def outdated_in(iterator: Any) -> list[Outdated]:
    """Workers that are older than the run go by when they were first seen."""
    if iterator not in _at_start:
        note_start(iterator)
    return _at_start[iterator].outdated()


def has_outdated(iterator: Any, wanted: Iterable[Outdated]) -> bool:
    """Whether its workers have those values."""
    own = {(id(owner), name): value for owner, name, *value in outdated_in(iterator)}
    pairs = ((own.get((id(owner), name)), value) for owner, name, *value in wanted)
    return all(now is not None and len(now) == len(then) and all(map(_is_same, now, then)) for now, then in pairs)


@contextlib.contextmanager
def as_workers_had(outdated: Iterable[Outdated]) -> Iterator[None]:
    with contextlib.ExitStack() as undoing:
        for owner, name, *value in outdated:
            attributes: Any = vars(owner)
            if name in attributes:
                undoing.callback(attributes.__setitem__, name, attributes[name])
                attributes.update({name: value[0]}) if value else attributes.pop(name)
        yield


def _is_apart(value: object) -> bool:
    return issubclass(type(value), _APART)


def _kept(value: Any) -> Any:
    """A copy of a small one, which may change in place. The workers see such changes only in shared memory."""
    kind = type(value)
    if kind in (list, dict) and len(value) <= _MOST_COPIED_ITEMS:
        return copy.copy(value)
    if kind is np.ndarray and value.size <= _MOST_COPIED_ITEMS and value.flags.owndata and not value.dtype.hasobject:
        return value.copy()
    is_plain = kind is torch.Tensor and value.is_cpu and value.layout == torch.strided and not value.requires_grad
    return value.clone() if is_plain and value.numel() <= _MOST_COPIED_ITEMS and not value.is_shared() else value


def _is_same(then: Any, now: Any) -> bool:
    kind = type(then)
    if then is now or kind is not type(now):
        return then is now
    if kind in (list, dict):
        items = (then, now) if kind is list else ([*then, *then.values()], [*now, *now.values()])
        return len(then) == len(now) and all(map(operator.is_, *items))
    if kind in (np.ndarray, torch.Tensor):
        is_alike = (then.shape, then.dtype) == (now.shape, now.dtype) and getattr(now, "is_cpu", True)
        return is_alike and _kept(then) is not then and bool(((then == now) | (then != then)).all())
    return kind in SCALARS and repr(then) == repr(now)
