"""All that depends on CPython's insides: running frames, and the counters of iterators that are written in C.

Each layout is tried on known objects before it is used. Checked against CPython 3.11 to 3.14.
"""

import ctypes
import dis
import functools
import gc
import itertools
import sys
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from types import CellType, CodeType, FrameType
from typing import Any

import numpy as np

from busrun.found.bytecode import flow_of

_WORD, _HEAD = ctypes.sizeof(ctypes.c_ssize_t), object.__basicsize__
_HAS_LIVE_LOCALS = sys.version_info >= (3, 13)
_TAG_BITS = 3
_MOST_COUNT = 2**62
RangeIterator: type = type(iter(range(0)))

# The words after each object's head that are plain numbers.
_COUNTERS: dict[type, Sequence[int]] = {
    enumerate: (0,),
    itertools.count: (0,),
    itertools.repeat: (1,),
    itertools.islice: (1, 2, 3, 4),
    itertools.cycle: (2,),
    RangeIterator: range((RangeIterator.__basicsize__ - _HEAD) // _WORD),
}


@functools.cache
def is_supported() -> bool:
    is_known = sys.implementation.name == "cpython" and sys.version_info < (3, 15) and sys.platform != "win32"
    if not is_known or sysconfig.get_config_var("Py_GIL_DISABLED") or _locals_offset() is None:
        return False
    return counters_of(enumerate((), 41)) == counters_of(itertools.count(41)) == [41]


def read_variables(frame: FrameType, names: Iterable[str] | None = None) -> dict[str, Any]:
    """Those that have a value. By default all."""
    variables = frame.f_locals
    found = dict(variables) if names is None else {name: variables[name] for name in names if name in variables}
    # Before 3.13 this is a copy that the frame keeps, and with it each temporary. The script may hold it too.
    if not _HAS_LIVE_LOCALS and frame.f_code.co_name != "<module>" and sys.getrefcount(variables) <= 3:
        variables.clear()
    return found


def write_variables(frame: FrameType, values: Mapping[str, Any]) -> None:
    variables = frame.f_locals
    for name, value in values.items():
        variables[name] = value
    if not _HAS_LIVE_LOCALS:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        del variables
        read_variables(frame, ())


def asked_iterator(frame: FrameType) -> object:
    """For a frame on this thread's stack: the iterator of the `for` line at which it waits, or None."""
    slot = flow_of(frame.f_code).iterator_slot(frame.f_lasti)
    return None if slot is None else _object_in(frame, len(_slots_of(frame.f_code)) + slot)


def operands_of(frame: FrameType) -> dict[int, object]:
    """For a frame on this thread's stack that waits for a call or an item: what else it has, by its depth."""
    first, depths = len(_slots_of(frame.f_code)), range(flow_of(frame.f_code).waiting_depth(frame.f_lasti))
    return {depth: each for depth in depths if (each := _object_in(frame, first + depth)) is not None}


def set_operand(frame: FrameType, depth: int, value: object) -> None:
    """The old one is never freed: from 3.14 the stack may only have borrowed it. It borrows the new one."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    _slot(frame, len(_slots_of(frame.f_code)) + depth).value = id(value) | (sys.version_info >= (3, 14))


def cells_of(frame: FrameType) -> dict[str, CellType]:
    """For a frame on this thread's stack: the variables that it shares with other functions."""
    shared = {*frame.f_code.co_cellvars, *frame.f_code.co_freevars}
    found = {name: _object_in(frame, slot) for slot, name in enumerate(_slots_of(frame.f_code)) if name in shared}
    return {name: each for name, each in found.items() if type(each) is CellType}


def _slots_of(code: CodeType) -> list[str]:
    return [*dict.fromkeys((*code.co_varnames, *code.co_cellvars)), *code.co_freevars]


def _slot(frame: FrameType, slot: int) -> ctypes.c_ssize_t:
    offset = _locals_offset()
    assert offset
    return _word(_data_of(frame), offset + slot)


def _object_in(frame: FrameType, slot: int) -> object:
    address = _slot(frame, slot).value & ~_TAG_BITS
    return ctypes.cast(address, ctypes.py_object).value if address else None


@functools.lru_cache(1024)
def yields_in(code: CodeType) -> list[int]:
    return [each.offset for each in dis.get_instructions(code) if each.opname == "YIELD_VALUE"]


def counters_of(iterator: object) -> list[int]:
    return [_word(id(iterator) + _HEAD, place).value for place in _COUNTERS.get(type(iterator), ())]


def set_counters(iterator: object, counters: Sequence[int]) -> None:
    """They come from a file. None may make the iterator read outside what it holds."""
    kind = type(iterator)
    least, most = -_MOST_COUNT, _MOST_COUNT
    if kind is itertools.cycle:
        *source, saved = parts_in_c(iterator)
        # From 3.14, -1 stands for the first pass.
        least, most = -bool(source) if sys.version_info >= (3, 14) else 0, max(len(saved), 1)
    if not all(type(each) is int and least <= each < most for each in counters):
        raise ValueError(f"{counters} is no position of a {kind.__name__}")
    for place, value in zip(_COUNTERS.get(kind, ()), counters, strict=True):
        _word(id(iterator) + _HEAD, place).value = value


def parts_in_c(iterator: object) -> list[Any]:
    return [each for each in gc.get_referents(iterator) if each is not type(iterator)]


def items_in_flight(zipped: "zip[Any]", count: int) -> tuple[Any, ...]:
    """For a zip that waits for one of its iterators: the tuple with what the `count` before that have given."""
    sources, reused = [each for each in parts_in_c(zipped) if type(each) is tuple][:2]
    # It fills its own tuple, unless the last one is still in use. Then it makes another, which is the only one on the
    # heap with empty places.
    for generation in (0, 1, None):
        for each in gc.get_objects(generation):
            if type(each) is tuple and len(each) == len(sources) and len(gc.get_referents(each)) == count:
                return each
    return reused


def sources_of(zipped: "zip[Any]") -> tuple[Any, ...]:
    """Its own tuple of them."""
    return next(each for each in parts_in_c(zipped) if type(each) is tuple)


def set_sequence(iterator: Any, sequence: Any) -> bool:
    """Give an iterator another list, tuple, text or array to go through, from its start. False for any other kind."""
    is_plain = type(sequence) in (list, tuple, str) or (issubclass(type(sequence), np.ndarray) and sequence.ndim)
    if not is_plain or type(iterator) is not type(iter(sequence)):
        return False
    _word(id(iterator) + _HEAD, 0).value = 0
    _replace_reference(id(iterator) + _HEAD, 1, next(iter(parts_in_c(iterator)), None), sequence)
    return True


def replace_item(items: tuple[Any, ...], place: int, value: object) -> None:
    """In a tuple of a zip's own."""
    _replace_reference(id(items) + tuple.__basicsize__, place, items[place], value)


def _replace_reference(address: int, place: int, old: object, new: object) -> None:
    word = _word(address, place)
    if word.value not in (0, id(old)):
        raise RuntimeError("this Python lays out its objects in a way that busrun does not know")
    had_one = word.value != 0
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(new))
    word.value = id(new)
    if had_one:
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(old))


def _word(address: int, place: int) -> ctypes.c_ssize_t:
    return ctypes.c_ssize_t.from_address(address + place * _WORD)


def _data_of(frame: FrameType) -> int:
    return _word(id(frame) + _HEAD, 1).value


@functools.cache
def _locals_offset() -> int | None:
    """In words, from the start of a frame's data. Its stack follows its variables."""

    def probe(first: object, second: object) -> int | None:
        data, wanted = _data_of(sys._getframe()), [id(first), id(second)]
        words = [_word(data, place).value & ~_TAG_BITS for place in range(13)]
        return next((place for place in range(12) if words[place : place + 2] == wanted), None)

    return probe(object(), object())
