"""NumPy's mapped files. One that may be larger than memory is saved as where it is, and not as what it holds."""

import ast
import functools
import shutil
import time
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
    is_variable = node.parent is not None and node.parent.kind in (Kind.SCOPE, Kind.CELL)
    name = node.path if is_variable else f".{node.key}"
    is_written = mode == "r+" and any(name in _stored_into(each) for each in sources)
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
        is_store = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) and not _has_text(node.slice)
        target = node.target if isinstance(node, ast.AugAssign) else node if is_store else None
        while isinstance(target, ast.Subscript):
            target = target.value
        names.add(f".{target.attr}" if isinstance(target, ast.Attribute) else getattr(target, "id", ""))
        pending += () if getattr(node, "name", None) in _LOADING else ast.iter_child_nodes(node)
    return frozenset(names - {""})


def _has_text(index: ast.expr) -> bool:
    return isinstance(index, ast.Constant) and isinstance(index.value, str)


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


def stands_for(array: Any, place: list[Any]) -> bool:
    """Whether it is this start's copy of that file, as in a job's scratch folder."""
    return _mode_of(array) == "w+" or Path(str(getattr(array, "filename", ""))).name == Path(place[0]).name


def copy_aside(place: list[Any]) -> bool:
    """Before a file is put back that no checkpoint has seen change, since the user may have changed it."""
    try:
        with Path(place[0]).open("rb") as file, Path(f"{place[0]}.before-{time.time_ns()}").open("xb") as copy:
            shutil.copyfileobj(file, copy)
    except OSError:
        return False
    return True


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
