"""Turning state into a private copy that loads without running code, and back.

The frozen form holds only tensors, None, booleans, numbers, strings, lists, tuples and dicts, which is what
`torch.load(weights_only=True)` accepts. Any other type that is supported becomes a dict with the key TAG.
"""

import collections
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from busrun.protocol.errors import BusrunError
from busrun.protocol.model import SCALARS
from busrun.state.accelerators import present_device
from busrun.state.wrapped import put_together

TAG = "__busrun__"

CopyTensor = Callable[[torch.Tensor, str], Any]

_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set, str)}
_COLLECTIONS: dict[str, Callable[[Any], Any]] = {
    kind.__name__: kind for kind in (set, frozenset, torch.Size, dict, collections.OrderedDict, collections.Counter)
}


def tagged(kind: str, **fields: Any) -> dict[str, Any]:
    return {TAG: kind, **fields}


def freeze(value: Any, path: str, copy_tensor: CopyTensor) -> Any:
    """Raises, naming the path, for a value that could not be loaded again."""
    kind = type(value)
    if kind in SCALARS:
        return value

    if isinstance(value, torch.Tensor):
        try:
            return copy_tensor(value, path)
        except (RuntimeError, TypeError, ValueError) as error:
            raise BusrunError(f"cannot save the tensor {path}: {error}") from error

    def each(items: Any) -> list[Any]:
        return [
            item if type(item) in SCALARS else freeze(item, f"{path}[{index}]", copy_tensor)
            for index, item in enumerate(items)
        ]

    def pairs() -> list[Any]:
        return [
            [freeze(key, path, copy_tensor), freeze(item, f"{path}[{key!r}]", copy_tensor)]
            for key, item in value.items()
        ]

    if kind in (list, tuple):
        return kind(each(value))
    if kind is dict and all(type(key) in (str, int) and key != TAG for key in value):
        return {key: freeze(item, f"{path}[{key!r}]", copy_tensor) for key, item in value.items()}
    if kind in (dict, collections.OrderedDict, collections.Counter):
        return tagged(kind.__name__, pairs=pairs())
    if kind is collections.defaultdict:
        factory = next((name for name, known in _FACTORIES.items() if known is value.default_factory), None)
        return tagged("defaultdict", factory=factory, pairs=pairs())
    if kind in (set, frozenset, torch.Size):
        return tagged(kind.__name__, items=each(value))
    if kind is collections.deque:
        return tagged("deque", items=each(value), maxlen=value.maxlen)
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OV":
        content = _freeze_bytes(value.tobytes(), path, copy_tensor)
        return tagged(
            "numpy", dtype=value.dtype.str, shape=list(value.shape), scalar=kind is not np.ndarray, content=content
        )
    if kind is bytes:
        return tagged("bytes", content=_freeze_bytes(value, path, copy_tensor))
    if kind is complex:
        return tagged("complex", real=value.real, imag=value.imag)
    if kind in (torch.dtype, torch.device) or isinstance(value, pathlib.Path):
        return tagged("path" if isinstance(value, pathlib.Path) else kind.__name__, text=str(value))
    advice = (
        "Register it under a key of its own."
        if hasattr(value, "state_dict")
        else "Keep to numbers, strings, tensors, NumPy values, and lists, tuples, sets and dicts of them."
    )
    raise BusrunError(f"cannot save {path}: a {kind.__qualname__} could not be loaded again safely. {advice}")


def thaw(frozen: Any, take_tensor: Callable[[Any], torch.Tensor] = torch.clone) -> Any:
    """The value again. By default it shares nothing with `frozen`, so the same checkpoint can be restored twice."""
    if isinstance(frozen, torch.Tensor):
        return take_tensor(frozen)
    if type(frozen) in (list, tuple):
        return type(frozen)(item if type(item) in SCALARS else thaw(item, take_tensor) for item in frozen)
    if not isinstance(frozen, dict):
        return frozen
    if frozen.get(TAG) == "reference":
        return take_tensor(frozen)
    fields = {key: thaw(item, take_tensor) for key, item in frozen.items()}
    return _untag(fields) if TAG in fields else fields


def _untag(fields: Mapping[str, Any]) -> Any:
    match fields[TAG]:
        case "tuple":
            return tuple(fields["items"])
        case "defaultdict":
            return collections.defaultdict(_FACTORIES.get(fields["factory"]), fields["pairs"])
        case "deque":
            return collections.deque(fields["items"], fields["maxlen"])
        case "numpy":
            dtype = np.dtype(fields["dtype"])
            if dtype.hasobject:
                raise ValueError("an array of objects")
            array = np.ndarray(fields["shape"], dtype, bytearray(fields["content"].numpy()))
            return array[()] if fields["scalar"] else array
        case "bytes":
            return fields["content"].numpy().tobytes()
        case "complex":
            return complex(fields["real"], fields["imag"])
        case "path":
            return pathlib.Path(fields["text"])
        case "dtype":
            return dtype_named(fields["text"])
        case "device":
            return torch.device(fields["text"])
        case "wrapped":
            return put_together(fields)
        case "placed":
            return fields["tensor"].to(present_device(fields["device"]))
        case kind:
            return _COLLECTIONS[kind](dict(fields["pairs"]) if "pairs" in fields else fields["items"])


def dtype_named(text: str) -> torch.dtype:
    dtype = vars(torch).get(text.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this torch has no dtype {text!r}")
    return dtype


def _freeze_bytes(content: bytes, path: str, copy_tensor: CopyTensor) -> Any:
    return copy_tensor(torch.from_numpy(np.frombuffer(bytearray(content), np.uint8)), path)
