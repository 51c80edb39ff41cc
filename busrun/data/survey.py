"""Looking through the user's data objects for what else draws or delivers: private generators and inner loaders."""

import collections
import functools
import gc
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from busrun.state.randomness import kind_of

_MOST_OBJECTS = 20_000
_MOST_DEPTH = 12
# A container larger than this holds samples, not transforms.
_MOST_ITEMS = 256
_LEAVES = (type(None), bool, int, float, str, bytes, torch.Tensor, np.ndarray, np.generic, types.ModuleType)
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "busrun"} - {"__main__"}


def reachable(
    roots: Mapping[str, object], skip: object = None, enters: Callable[[object], bool] = lambda _: True
) -> Iterator[tuple[str, object]]:
    """Objects with their paths, nearest first, in an order that is the same in every process."""
    queue = collections.deque((path, value, 0) for path, value in roots.items())
    seen = {id(skip): skip}
    while queue and len(seen) < _MOST_OBJECTS:
        path, value, depth = queue.popleft()
        if id(value) in seen or issubclass(type(value), _LEAVES):
            continue
        seen[id(value)] = value
        yield path, value
        if depth < _MOST_DEPTH and not kind_of(value) and enters(value):
            queue.extend((f"{path}.{name}", part, depth + 1) for name, part in _parts(value))


def private_generators(roots: Mapping[str, object], skip: object = None) -> dict[str, Any]:
    return {path: value for path, value in reachable(roots, skip) if kind_of(value)}


def scripts_generators(roots: Mapping[str, object], skip: object = None) -> dict[str, Any]:
    """Less those in the globals of installed packages, which nobody seeds."""

    def enters(value: object) -> bool:
        is_code = issubclass(type(value), type | types.FunctionType)
        file = is_code and getattr(sys.modules.get(value.__module__), "__file__", None)
        return not (isinstance(file, str) and ("/site-packages/" in file or "/dist-packages/" in file))

    return {path: value for path, value in reachable(roots, skip, enters) if kind_of(value)}


def _parts(value: Any) -> Iterable[tuple[object, object]]:
    kind = type(value)
    if issubclass(kind, list | tuple | dict):
        items = value.values() if issubclass(kind, dict) else value
        return list(enumerate(items)) if len(value) <= _MOST_ITEMS else ()
    if kind is types.FunctionType:
        cells = [(f"cell{index}", _content(cell)) for index, cell in enumerate(value.__closure__ or ())]
        return () if _is_library(value) else [*cells, *_globals_used(value.__code__, value.__globals__)]
    if kind is types.GeneratorType:
        frame = value.gi_frame
        return [*frame.f_locals.items(), *_globals_used(frame.f_code, frame.f_globals)] if frame else ()
    if kind in (types.MethodType, types.BuiltinMethodType):
        return [("self", value.__self__), ("function", getattr(value, "__func__", None))]
    if kind in (zip, map, filter, enumerate) or kind.__module__ == "itertools":
        return enumerate(gc.get_referents(value))
    if kind is functools.partial:
        return [("function", value.func), ("args", value.args), ("keywords", value.keywords)]
    if issubclass(kind, type):
        return () if _is_library(value) else [*vars(value).items(), ("bases", value.__bases__)]
    if kind.__module__.startswith("busrun.") and not kind.__module__.startswith("busrun.examples."):
        return ()
    try:
        # Not getattr: a proxy's __getattr__ may load something.
        return [*object.__getattribute__(value, "__dict__").items(), ("class", kind)]
    except AttributeError:
        return [("class", kind)]


def _globals_used(code: types.CodeType, namespace: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    yield from ((name, namespace[name]) for name in code.co_names if name in namespace)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _globals_used(constant, namespace)


def _content(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _is_library(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] in _LIBRARIES
