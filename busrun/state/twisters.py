"""Python's and NumPy's Mersenne Twisters, read from memory. Their own methods take 12 and 43 µs, word by word."""

import ctypes
import functools
import random
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

# 624 words and the place among them, which Python has first and NumPy last.
_BYTES = 625 * 4
# Whether NumPy has a normal deviate left over, and that.
_SPARE = struct.Struct("id")
PYTHONS_GLOBAL: random.Random = vars(random)["_inst"]


def pythons_words(generator: random.Random) -> bytes:
    return ctypes.string_at(id(generator) + object.__basicsize__, _BYTES)


def numpys_words(bits: Any) -> bytes:
    return ctypes.string_at(bits.ctypes.state_address, _BYTES)


def note_state(generator: Any) -> Callable[[], Any] | None:
    """What later gives the state that it has now. None for any other kind of generator."""
    return _note(generator) if _is_laid_out_so() else None


def _note(generator: Any) -> Callable[[], Any] | None:
    own = PYTHONS_GLOBAL if generator is random else np.random.mtrand._rand if generator is np.random else generator
    if type(own) is random.Random:
        return functools.partial(_pythons_state, pythons_words(own), vars(own)["gauss_next"])
    if type(own) is np.random.RandomState and type(bits := own._bit_generator) is np.random.MT19937:
        return functools.partial(
            _numpys_state, numpys_words(bits), ctypes.string_at(id(own) + _spare_at(), _SPARE.size)
        )
    return None


def _pythons_state(words: bytes, spare: float | None) -> Any:
    place, *key = memoryview(words).cast("I")
    return random.Random.VERSION, (*key, place), spare


def _numpys_state(words: bytes, spare: bytes) -> dict[str, Any]:
    numbers, (has_gauss, gauss) = np.frombuffer(words, np.uint32), _SPARE.unpack(spare)
    state = {"key": numbers[:-1].copy(), "pos": int(numbers[-1])}
    return {"bit_generator": "MT19937", "state": state, "has_gauss": has_gauss, "gauss": gauss}


@functools.cache
def _is_laid_out_so() -> bool:
    """Neither promises that, and a wrong state would show only in the run's result."""
    pythons, numpys = random.Random(0), np.random.RandomState(0)
    pythons.gauss(), numpys.normal()
    try:
        noted = [read() for read in map(_note, (pythons, numpys)) if read]
    except ValueError:
        return False
    copy = np.random.RandomState()
    copy.set_state(noted[1])
    return noted[0] == pythons.getstate() and np.array_equal(copy.normal(size=3), numpys.normal(size=3))


@functools.cache
def _spare_at() -> int:
    """NumPy does not say where a RandomState keeps it, so one is given a value to look for."""
    probe, marker = np.random.RandomState(0), 0.1234567
    probe.set_state({**probe.get_state(legacy=False), "has_gauss": 1, "gauss": marker})
    return ctypes.string_at(id(probe), type(probe).__basicsize__).index(_SPARE.pack(1, marker))
