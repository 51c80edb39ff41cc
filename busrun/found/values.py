"""Things that cannot change, and so are saved as what they equal. And clocks, which belong to the process."""

import datetime
import decimal
import fractions
import os
import pathlib
import time
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from busrun.protocol.model import SCALARS
from busrun.state.plain import dtype_named

TEXTS = (str, bytes, pathlib.PurePath)

_CLOCKS: dict[str, Callable[[], Any]] = {
    each.__name__: each for each in (time.time, time.monotonic, time.time_ns, time.monotonic_ns)
}
PROCESS_ID = "getpid"
"""It is treated as a clock."""
_SLACK_SECONDS = 60
_FURTHEST_DEADLINE_SECONDS = 60 * 86400
_STARTED = psutil.Process().create_time() - _SLACK_SECONDS


class _Spelling(NamedTuple):
    kind: type
    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


def numpy_dtype(description: Any) -> np.dtype[Any]:
    def fields(described: Any) -> Any:
        if isinstance(described, str):
            return described
        return [(name, fields(kind), *map(tuple, shape)) for name, kind, *shape in described]

    dtype = np.lib.format.descr_to_dtype(fields(description))
    if dtype.hasobject:
        raise ValueError("an array of objects")
    return dtype


def _write_number(number: np.generic) -> Any:
    return [np.lib.format.dtype_to_descr(number.dtype), number.tobytes()]


def _iso(kind: Any) -> _Spelling:
    return _Spelling(kind, kind.isoformat, kind.fromisoformat)


# A subclass comes before its base.
_SPELLINGS = {
    "numpy": _Spelling(np.generic, _write_number, lambda saved: np.ndarray((), numpy_dtype(saved[0]), saved[1])[()]),
    "dtype": _Spelling(torch.dtype, str, dtype_named),
    "numpy dtype": _Spelling(np.dtype, np.lib.format.dtype_to_descr, numpy_dtype),
    "size": _Spelling(torch.Size, list, torch.Size),
    "path": _Spelling(pathlib.PurePath, str, pathlib.Path),
    "datetime": _iso(datetime.datetime),
    "date": _iso(datetime.date),
    "timedelta": _Spelling(
        datetime.timedelta, lambda each: [each.days, each.seconds, each.microseconds], lambda s: datetime.timedelta(*s)
    ),
    "decimal": _Spelling(decimal.Decimal, str, decimal.Decimal),
    "fraction": _Spelling(fractions.Fraction, str, fractions.Fraction),
    "complex": _Spelling(complex, repr, complex),
    "bytes": _Spelling(bytes, bytes, bytes),
    "range": _Spelling(range, lambda each: [each.start, each.stop, each.step], lambda saved: range(*saved)),
    "ellipsis": _Spelling(type(...), str, lambda _: ...),
}


def spelling_of(kind: type) -> str | None:
    return next((name for name, each in _SPELLINGS.items() if issubclass(kind, each.kind)), None)


def write_value(value: Any) -> Any:
    """As MessagePack can hold it: a scalar, or a spelling's name and its content."""
    if type(value) in SCALARS:
        return value
    name = spelling_of(type(value))
    assert name
    return [name, _SPELLINGS[name].write(value)]


def read_value(saved: Any) -> Any:
    return _SPELLINGS[saved[0]].read(saved[1]) if type(saved) is list else saved


def is_same(one: Any, other: Any) -> bool:
    """Of values, to the bit."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    return repr(one) == repr(other) if isinstance(one, float | complex | np.generic) else bool(one == other)


def clock_of(spot: str, value: object, timed: Container[tuple[str, str]]) -> str | None:
    """The clock that this is a reading of. Only the wall clock's can be told from other numbers by their size."""
    if type(value) is datetime.datetime:
        return "datetime" if abs(value.year - time.gmtime().tm_year) < 2 and value.timestamp() > _STARTED else None
    if type(value) is not float and type(value) is not int:
        return None
    if type(value) is int and "pid" in spot.lower() and value == os.getpid():
        return PROCESS_ID
    if type(value) is float and _STARTED < value < time.time() + _SLACK_SECONDS:
        return "time"
    for name, read in _CLOCKS.items():
        if (spot, "wall" if name.startswith("time") else "uptime") in timed:
            second = 1e9 if name.endswith("_ns") else 1
            began = read() / second - (time.time() - _STARTED)
            if max(began, 0) < value / second < read() / second + _FURTHEST_DEADLINE_SECONDS:
                return name
    return None


def reading_now(clock: str, earlier: Any) -> Any:
    if clock == PROCESS_ID:
        return os.getpid()
    return datetime.datetime.now(earlier.tzinfo) if clock == "datetime" else type(earlier)(_CLOCKS[clock]())
