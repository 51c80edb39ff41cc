"""A loader's workers have the data set as it was when they started, and those of a restart have to get it so again."""

import contextlib
import itertools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from busrun.data.survey import reachable
from busrun.protocol.model import SCALARS
from busrun.torch_compat import loader_iterators

Outdated = tuple[Any, ...]
"""An object, the name of an attribute, and the value that the workers have for it unless they have none."""

_MOST_OBJECTS, _MOST_COPIED_ITEMS = 500, 10_000
_MOST_NESTED_ITEMS, _MOST_DEPTH = 32, 3
_APART = (type, types.FunctionType, types.MethodType, torch.optim.Optimizer, Iterator)
_AT_START = "_busrun_copies"
_UNTRACKED = object()


class Copies:
    """The attributes of a data set, a collator and their parts, as workers that start now get them."""

    def __init__(self, dataset: object, collate: object) -> None:
        owners = (each for each in _parts_of([dataset, collate]) if type(each).__dictoffset__ and not _is_apart(each))
        self._attributes = [
            (held, {name: _UNTRACKED if _leads_to_iterator(x) else _kept(x) for name, x in vars(each).items()})
            for each in owners
            if (held := _held(each))
        ]

    def outdated(self) -> list[Outdated]:
        """What has changed in this process since."""
        found: list[Outdated] = []
        for held, then in self._attributes:
            if (owner := held()) is None:
                continue
            now = vars(owner)
            found += [(owner, name) for name in now if name not in then]
            tracked = ((name, each) for name, each in then.items() if each is not _UNTRACKED)
            found += [(owner, name, each) for name, each in tracked if not _is_same(each, now.get(name, _UNTRACKED))]
        return found


def note_start(iterator: Any) -> None:
    vars(iterator)[_AT_START] = Copies(*loader_iterators.copied_to_workers(iterator))


def outdated_in(iterator: Any) -> list[Outdated]:
    """Workers that are older than the run go by when they were first seen."""
    if _AT_START not in vars(iterator):
        note_start(iterator)
    copies: Copies = vars(iterator)[_AT_START]
    return copies.outdated()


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
            undoing.callback(_put, attributes, name, [attributes[name]] if name in attributes else [])
            _put(attributes, name, value)
        yield


def _put(attributes: dict[str, Any], name: str, value: list[Any]) -> None:
    if value:
        attributes[name] = value[0]
    else:
        attributes.pop(name, None)


def _parts_of(value: object) -> Iterator[Any]:
    found = reachable({"": value}, enters=lambda each: not _is_apart(each))
    return (each for _, each in itertools.islice(found, _MOST_OBJECTS))


def _is_apart(value: Any) -> bool:
    """A transform may be a module too, but has no parameters."""
    kind = type(value)
    return issubclass(kind, _APART) or (issubclass(kind, torch.nn.Module) and any(True for _ in value.parameters()))


def _leads_to_iterator(value: object) -> bool:
    """To keep that would keep an earlier loader's workers alive, and through its copies all before it."""
    return type(value) not in SCALARS and any(issubclass(type(each), Iterator) for each in _parts_of(value))


def _held(owner: object) -> Callable[[], Any] | None:
    if not _leads_to_iterator(owner):
        return lambda: owner
    return weakref.ref(owner) if type(owner).__weakrefoffset__ else None


def _kept(value: Any, depth: int = 0) -> Any:
    """A copy of a small one, which may change in place. The workers see such changes only in shared memory."""
    kind = type(value)
    if kind not in (list, dict) or len(value) > _MOST_COPIED_ITEMS or depth > _MOST_DEPTH:
        return (value.copy() if kind is np.ndarray else value.clone()) if _is_small_and_private(value) else value
    if len(value) > _MOST_NESTED_ITEMS:
        return value.copy()
    return (
        [_kept(x, depth + 1) for x in value] if kind is list else {key: _kept(value[key], depth + 1) for key in value}
    )


def _is_small_and_private(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.size <= _MOST_COPIED_ITEMS and value.flags.owndata and not value.dtype.hasobject
    if type(value) is not torch.Tensor or not value.is_cpu or value.layout != torch.strided or value.is_nested:
        return False
    # Memory that torch cannot resize is another library's, and may be shared too.
    is_private = value.untyped_storage().resizable() and not value.is_shared()
    return is_private and value.numel() <= _MOST_COPIED_ITEMS and not value.requires_grad


def _is_same(then: Any, now: Any, depth: int = 0) -> bool:
    kind = type(then)
    if then is now or kind is not type(now):
        return then is now
    if kind in (list, dict):
        if len(then) != len(now) or len(then) > _MOST_COPIED_ITEMS or depth > _MOST_DEPTH:
            return False
        pairs = (
            zip(then, now, strict=True)
            if kind is list
            else zip([*then, *then.values()], [*now, *now.values()], strict=True)
        )
        return all(one is other or _is_same(one, other, depth + 1) for one, other in pairs)
    if kind in (np.ndarray, torch.Tensor):
        is_plain = _is_small_and_private(then) and getattr(now, "is_cpu", True) and not getattr(now, "is_nested", False)
        is_alike = is_plain and (then.shape, then.dtype) == (now.shape, now.dtype)
        return is_alike and bool(((then == now) | (then != then)).all())
    return kind in SCALARS and repr(then) == repr(now)
