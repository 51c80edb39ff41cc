"""NumPy's mapped files. One that may be larger than memory is saved as where it is, and not as what it holds."""

from pathlib import Path
from typing import Any

import numpy as np

from busrun.data.fingerprint import fingerprint
from busrun.found import arrays
from busrun.found.values import numpy_dtype


def stays_in_its_file(array: Any, is_data: bool) -> bool:
    """The mode "w+" empties the file at each start. What a data set writes to one is a cache, which workers share."""
    mode = _mode_of(array)
    return mode == "r" or (mode == "r+" and is_data) or (mode in ("r+", "c") and arrays.is_sampled(_whole(array)))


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


def written_file(array: Any) -> str | None:
    """The file that writes to it go to."""
    return _file_of(array) if _mode_of(array) in ("r+", "w+") else None


def digest_of(array: Any) -> int | None:
    """Of some rows and the file's time. None for one that cannot be written to."""
    if array.mode == "r":
        return None
    file = written_file(array)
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
