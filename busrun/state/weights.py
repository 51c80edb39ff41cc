"""A state dict as bytes for the bus. docs/protocol.md gives the layout; nothing in it is ever unpickled."""

import itertools
import math
import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import msgpack
import numpy as np
import torch
from msgspec import Struct

from busrun.memory import reserve
from busrun.protocol.errors import BusrunError, Malformed, UsageError
from busrun.state.plain import TAG, dtype_named, freeze, tagged, thaw
from busrun.state.staging import identity
from busrun.state.wrapped import WRAPPED

FORMAT = 1
_PREFIX = struct.Struct("<4sIQ")
_MAGIC = b"BUSW"
_MOST_CONTAINERS = 1_000_000
_ALIGNMENT = 64


class Place(Struct, frozen=True, eq=False):
    """Where a tensor lies in a blob."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    layout: str | None

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def pack_weights(weights: Mapping[str, Any], copy: bool = False) -> list[memoryview]:
    """The pieces of the blob, in order. Without `copy` they may share memory with the tensors."""
    if not isinstance(weights, Mapping) or not all(isinstance(key, str) for key in weights):
        raise UsageError(f"weights are a state dict, such as model.state_dict(), not a {type(weights).__name__}.")
    table: list[dict[str, Any]] = []
    references: dict[Hashable, tuple[torch.Tensor, dict[str, Any]]] = {}

    def add(tensor: torch.Tensor, path: str) -> dict[str, Any]:
        key = identity(tensor)
        if key not in references:
            entry: dict[str, Any] = {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}
            if tensor.layout != torch.strided:
                entry["layout"] = str(tensor.layout).removeprefix("torch.")
            references[key] = tensor, tagged("reference", index=len(table))
            table.append(entry)
        return references[key][1]

    tree = freeze(dict(weights), "weights", add)
    header = msgpack.packb({"tensors": table, "tree": tree}, strict_types=True, default=_spell_tuple)
    head = _PREFIX.pack(_MAGIC, FORMAT, len(header)) + header
    tensors = [tensor for tensor, _ in references.values()]
    contents = [_copied_together(tensors)] if copy else map(bytes_of, tensors)
    return [each for piece in (memoryview(head), *contents) for each in (piece, _padding(len(piece)))]


def _padding(size: int) -> memoryview:
    return memoryview(bytes(-size % _ALIGNMENT))


def _copied_together(tensors: Sequence[torch.Tensor]) -> memoryview:
    sizes = [each.numel() * each.element_size() for each in tensors]
    *offsets, total = itertools.accumulate((size + len(_padding(size)) for size in sizes), initial=0)
    content = reserve(total)
    for tensor, offset, size in zip(tensors, offsets, sizes, strict=True):
        dense, padding = _dense(tensor), _padding(size)
        _tensor_in(content, Place(offset, dense.dtype, tuple(dense.shape), None)).copy_(dense)
        content[offset + size : offset + size + len(padding)] = padding
    return content


def _tensor_in(content: memoryview, place: Place) -> torch.Tensor:
    if place.size == 0:
        return torch.empty(place.shape, dtype=place.dtype, device="cpu")
    flat = torch.frombuffer(content, dtype=torch.uint8, count=place.size, offset=place.offset)
    tensor = flat.view(place.dtype).view(place.shape)
    return tensor if place.layout is None else tensor.to_sparse(layout=vars(torch)[place.layout])


def unpack_weights(content: memoryview) -> dict[str, Any]:
    """The tensors use the memory of `content`. Tied weights come back as one tensor."""
    return read_tree(lambda start, stop: content[start:stop], len(content), lambda place: _tensor_in(content, place))


def read_tree(
    read: Callable[[int, int], bytes | memoryview], size: int, take: Callable[[Place], Any]
) -> dict[str, Any]:
    """The state dict in a blob of this size, with what `take` makes of each tensor's place."""
    guard = _HeaderGuard()
    try:
        magic, version, header_size = _PREFIX.unpack(read(0, _PREFIX.size))
        if (magic, version) != (_MAGIC, FORMAT):
            raise ValueError(f"they are not in busrun's weights format, version {FORMAT}")
        offset = _PREFIX.size + header_size
        header = msgpack.unpackb(
            read(_PREFIX.size, min(offset, size)), strict_map_key=False, object_hook=guard, list_hook=guard
        )
        tensors = []
        for entry in header["tensors"]:
            place = _place_of(entry, offset + -offset % _ALIGNMENT)
            offset = place.offset + place.size
            if place.size and offset > size:
                raise ValueError("they are cut short")
            tensors.append(take(place))
        weights = thaw(header["tree"], lambda reference: tensors[reference["index"]])
        if not isinstance(weights, dict):
            raise ValueError("they are not a state dict")
        return weights
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError, struct.error) as error:
        raise Malformed(f"the weights cannot be read: {error}") from None


class _HeaderGuard:
    """Sees each map and array of a header, so that a small one cannot unfold into more than memory holds."""

    def __init__(self) -> None:
        self._count = 0
        self._copied: set[object] = set()

    def __call__(self, container: Any) -> Any:
        self._count += 1
        if self._count > _MOST_CONTAINERS:
            raise ValueError(f"their header has more than {_MOST_CONTAINERS:,} maps and arrays")
        if type(container) is dict and container.get(TAG) == WRAPPED:
            raise ValueError("they name a type of tensor")
        if type(container) is dict and container.get(TAG) in ("bytes", "numpy", "placed"):
            index = container["tensor" if container[TAG] == "placed" else "content"]["index"]
            if type(index) is not int or index < 0 or index in self._copied:
                raise ValueError("two of their values are made of the same bytes")
            self._copied.add(index)
        return container


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_quantized:
        raise BusrunError("a quantized tensor cannot cross the bus. Register the model from before quantization.")
    return tensor.detach().to_dense().as_subclass(torch.Tensor)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    dense = _dense(tensor)
    if dense.numel() == 0:
        return memoryview(b"")
    if not (dense.is_cpu and dense.is_contiguous()) or dense.is_conj() or dense.is_neg():
        dense = torch.empty(dense.shape, dtype=dense.dtype, device="cpu").copy_(dense)
    # Not through `numpy()`, after which the user's tensor could never be resized.
    return np.from_dlpack(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)).data


def _place_of(entry: Mapping[str, Any], offset: int) -> Place:
    dtype, shape = dtype_named(entry["dtype"]), entry["shape"]
    if not all(type(length) is int and length >= 0 for length in shape):
        raise ValueError("a shape is not a list of sizes")
    if str(dtype).startswith("torch.q"):
        raise ValueError("a tensor is quantized")
    return Place(offset, dtype, tuple(shape), entry.get("layout"))


def _spell_tuple(value: object) -> dict[str, Any]:
    if not isinstance(value, tuple):
        raise BusrunError(f"{value!r} in the weights is too large a number to cross the bus.")
    return tagged("tuple", items=list(value))
