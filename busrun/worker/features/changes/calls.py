"""The functions that a worker has exposed to `busrun call`."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

import msgpack
import numpy as np
import torch

from busrun.notices import say
from busrun.protocol.errors import BusrunError
from busrun.protocol.model import JsonValue, plain_copy
from busrun.protocol.names import unknown
from busrun.state.randomness import randomness_kept

# A byte can be a whole container, and a message may have only so many of those.
MOST_RESULT_CONTAINERS = 20_000
MOST_RESULT_BYTES = 256 * 1024
_MOST_DEPTH = 32

Functions = Mapping[str, Callable[..., object]]


def call_exposed(functions: Functions, name: str, arguments: Mapping[str, Any]) -> JsonValue:
    """Raises a BusrunError if there is no result, which says whether the function ran."""
    if name not in functions:
        how = "" if functions else " Pass functions= to attach, or mark a method with @busrun.expose."
        raise BusrunError(unknown("function", name, functions) + how)
    function = functions[name]
    try:
        # Many functions that are written in C have no signature.
        with contextlib.suppress(ValueError):
            inspect.signature(function).bind(**arguments)
    except TypeError as error:
        raise BusrunError(f"{name}{inspect.signature(function)} cannot be called so: {error}") from None
    try:
        with randomness_kept():
            result = function(**arguments)
    except Exception as error:
        say(f"the call of {name} failed, and the worker goes on.\n{traceback.format_exc().rstrip()}")
        cause = "".join(traceback.format_exception_only(error)).strip()
        raise BusrunError(f"{name} raised {cause}") from None
    try:
        return _sendable(result)
    except (ValueError, OverflowError, RuntimeError) as error:
        raise BusrunError(f"{name} has run, but its result cannot cross the bus: {error}") from None


def _sendable(result: object) -> JsonValue:
    containers = 0

    def plain(value: Any, depth: int) -> Any:
        nonlocal containers
        if isinstance(value, torch.Tensor | np.ndarray | np.generic):
            if np.prod(value.shape) > MOST_RESULT_BYTES:
                raise ValueError(f"a tensor of shape {list(value.shape)} is too large")
            value = value.tolist()
        if isinstance(value, Mapping | list | tuple):
            containers += 1
            if containers > MOST_RESULT_CONTAINERS or depth > _MOST_DEPTH:
                raise ValueError("it has too many lists and dicts")
            if isinstance(value, Mapping):
                return {str(key): plain(item, depth + 1) for key, item in value.items()}
            return [plain(item, depth + 1) for item in value]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, PurePath):
            return str(value)
        raise ValueError(f"a {type(value).__name__} is not a number, text, a tensor, or a list or dict of those")

    converted = plain(result, 0)
    if len(msgpack.packb(converted)) > MOST_RESULT_BYTES:
        raise ValueError(f"it is over {MOST_RESULT_BYTES // 1024} KiB")
    checked: JsonValue = plain_copy(converted)
    return checked
