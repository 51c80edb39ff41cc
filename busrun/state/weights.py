"""A state dict as bytes for the bus. docs/protocol.md gives the layout; nothing in it is ever unpickled."""

import math
import struct
from collections.abc import Hashable, Mapping
from typing import Any

import msgpack
import torch

from busrun.protocol.errors import BusrunError, Malformed, UsageError
from busrun.state.plain import dtype_named, freeze, tagged, thaw
from busrun.state.staging import identity

FORMAT = 1
_PREFIX = struct.Struct("<4sIQ")
_MAGIC = b"BUSW"
_ALIGNMENT = 64


def pack_weights(weights: Mapping[str, Any], copy: bool = False) -> list[memoryview]:
    """The pieces of the blob, in order. Without `copy` they may share memory with the tensors."""
    if not isinstance(weights, Mapping) or not all(isinstance(key, str) for key in weights):
        raise UsageError(f"weights are a state dict, such as model.state_dict(), not a {type(weights).__name__}.")
    table: list[dict[str, Any]] = []
    pieces: list[memoryview] = []
    references: dict[Hashable, tuple[torch.Tensor, dict[str, Any]]] = {}

    def add(tensor: torch.Tensor, path: str) -> dict[str, Any]:
        key = identity(tensor)
        if key not in references:
            entry: dict[str, Any] = {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}
            content = bytes_of(tensor, copy)
            if tensor.layout != torch.strided:
                entry["layout"] = str(tensor.layout).removeprefix("torch.")
            references[key] = tensor, tagged("reference", index=len(table))
            table.append(entry)
            pieces.extend([content, memoryview(bytes(-len(content) % _ALIGNMENT))])
        return references[key][1]

    tree = freeze(dict(weights), "weights", add)
    header = msgpack.packb({"tensors": table, "tree": tree}, strict_types=True, default=_spell_tuple)
    head = _PREFIX.pack(_MAGIC, FORMAT, len(header)) + header
    return [memoryview(head + bytes(-len(head) % _ALIGNMENT)), *pieces]


def unpack_weights(content: bytearray) -> dict[str, Any]:
    """The tensors use the memory of `content`. Tied weights come back as one tensor."""
    try:
        magic, version, header_size = _PREFIX.unpack_from(content)
        if (magic, version) != (_MAGIC, FORMAT):
            raise ValueError(f"they are not in busrun's weights format, version {FORMAT}")
        offset = _PREFIX.size + header_size
        header = msgpack.unpackb(content[_PREFIX.size : offset], strict_map_key=False)
        tensors = []
        for entry in header["tensors"]:
            offset += -offset % _ALIGNMENT
            tensor = _tensor_at(content, offset, dtype_named(entry["dtype"]), entry["shape"])
            offset += tensor.nbytes
            tensors.append(tensor.to_sparse(layout=vars(torch)[entry["layout"]]) if "layout" in entry else tensor)
        weights = thaw(header["tree"], lambda reference: tensors[reference["index"]])
        if not isinstance(weights, dict):
            raise ValueError("they are not a state dict")
        return weights
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError, struct.error) as error:
        raise Malformed(f"the weights cannot be read: {error}") from None


def bytes_of(tensor: torch.Tensor, copy: bool = False) -> memoryview:
    if tensor.is_quantized:
        raise BusrunError("a quantized tensor cannot cross the bus. Register the model from before quantization.")
    dense = tensor.detach().to_dense().as_subclass(torch.Tensor)
    if dense.numel() == 0:
        return memoryview(b"")
    if copy or not (dense.is_cpu and dense.is_contiguous()) or dense.is_conj() or dense.is_neg():
        dense = torch.empty(dense.shape, dtype=dense.dtype, device="cpu").copy_(dense)
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data


def _tensor_at(content: bytearray, offset: int, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
    if not all(type(length) is int and length >= 0 for length in shape):
        raise ValueError("a shape is not a list of sizes")
    if str(dtype).startswith("torch.q"):
        raise ValueError("a tensor is quantized")
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(content, dtype=torch.uint8, count=size, offset=offset).view(dtype).view(shape)


def _spell_tuple(value: object) -> dict[str, Any]:
    if not isinstance(value, tuple):
        raise BusrunError(f"{value!r} in the weights is too large a number to cross the bus.")
    return tagged("tuple", items=list(value))
