"""NumPy's mapped files. One that may be larger than memory is saved as where it is, and not as what it holds."""

import ast
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from busrun.data.fingerprint import fingerprint
from busrun.found import arrays
from busrun.found.kinds import Kind
from busrun.found.node import Context, Node
from busrun.found.syntax import nodes_of
from busrun.found.values import numpy_dtype

# A checkpoint may choose a file of these kinds and what is written to it. No program runs or unpickles one.
_OF_ARRAYS = (".npy", ".dat", ".mmap", ".memmap")
_LOADING = frozenset({"__init__", "__getitem__", "__getitems__", "__iter__"})


def sort(node: Node, sources: Iterable[str]) -> None:
    """Whether its content is saved. `sources` are the script's files. The mode "w+" empties it at each start."""
    mode = _mode_of(node.value)
    is_written = mode == "r+" and any(node.key in _stored_into(each) for each in sources)
    # What a data set writes as it loads is a cache, which its workers share.
    is_cache = mode == "r+" and node.context & Context.DATA and not is_written
    if mode == "r" or is_cache or (mode in ("r+", "c") and arrays.is_sampled(_whole(node.value))):
        node.kind = Kind.MAPPED
    node.context |= Context.WRITTEN * is_written


def _stored_into(source: str) -> frozenset[str]:
    return _stored_into_in(next(iter(nodes_of(source)), None))


@functools.lru_cache(64)
def _stored_into_in(tree: ast.AST | None) -> frozenset[str]:
    """The variables and attributes that have `[...] =` or `+=` behind them, outside a data set's own methods."""
    names, pending = set(), [tree] if tree else []
    while pending:
        node = pending.pop()
        is_store = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        target = node.target if isinstance(node, ast.AugAssign) else node if is_store else None
        while isinstance(target, ast.Subscript):
            target = target.value
        names.add(getattr(target, "id", None) or getattr(target, "attr", ""))
        pending += () if getattr(node, "name", None) in _LOADING else ast.iter_child_nodes(node)
    return frozenset(names - {""})


def place_of(array: Any) -> list[Any]:
    """Its file, how that is mapped, and its own part of that."""
    whole = _whole(array)
    part = [list(array.shape), np.lib.format.dtype_to_descr(array.dtype), list(array.strides)]
    return [_file_of(array), array.mode, whole.offset, whole.nbytes, *part, array.ctypes.data - whole.ctypes.data]


def open_at(place: list[Any]) -> Any:
    """None if the file is gone, or too short."""
    file, mode, start, size, shape, dtype, strides, offset = place
    try:
        # NumPy would lengthen one that it may write to.
        if mode not in ("r", "r+", "c") or Path(file).stat().st_size < start + size:
            return None
        whole = np.memmap(file, np.uint8, mode, start, size)
    except (OSError, TypeError):
        return None
    array = np.ndarray.__new__(np.memmap, shape, numpy_dtype(dtype), whole, offset, strides)
    vars(array).update(vars(whole))
    return array


def written_place(array: Any) -> list[Any] | None:
    """For one whose writes go to a file with a name: how to map that again without emptying it."""
    is_written = _mode_of(array) in ("r+", "w+") and array.filename
    return [_file_of(array), "r+", *place_of(array)[2:]] if is_written else None


def may_fill(place: list[Any]) -> bool:
    return str(place[0]).endswith(_OF_ARRAYS)


def digest_of(array: Any) -> int | None:
    """Of some rows and the file's time. None for one that cannot be written to."""
    if array.mode == "r":
        return None
    file = _file_of(array) if array.mode == "r+" else None
    changed = Path(file).stat().st_mtime_ns if file and Path(file).exists() else 0
    return fingerprint((changed, arrays.digest_of(_whole(array), may_sample=True)))


def _mode_of(array: Any) -> str | None:
    return vars(array).get("mode") if issubclass(type(array), np.memmap) else None


def _file_of(array: Any) -> str | None:
    """From the working directory if it is in there, since that may move."""
    return str(array.filename).removeprefix(f"{Path.cwd()}/") if array.filename else None


def _whole(array: Any) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
