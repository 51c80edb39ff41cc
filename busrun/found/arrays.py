"""Tensors, NumPy arrays and byte buffers: their fingerprints, their copies, and filling them in place."""

import array
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from busrun.found.values import numpy_dtype
from busrun.state.accelerators import present_device
from busrun.state.plain import dtype_named
from busrun.state.weights import bytes_of
from busrun.torch_compat.objects import has_own_dispatch, version_of

_CHUNK_BYTES, _MOST_HASHED_BYTES = 64 * 2**20, 256 * 2**20
_SAMPLED_ROWS = 1024


def is_readable(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return True
    if nn.parameter.is_lazy(value) or has_own_dispatch(value) or value.is_meta or value.is_nested or value.is_mkldnn:
        return False
    # Libraries that shard a model free the memory under its tensors.
    return value.layout != torch.strided or not value.numel() or value.untyped_storage().nbytes() > 0


def size_of(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    return int(value.nbytes if isinstance(value, np.ndarray) else memoryview(value).nbytes)


def writes_to(value: Any) -> int:
    """Those that torch counts."""
    return version_of(value) if isinstance(value, torch.Tensor) and not value.is_inference() else 0


def is_sampled(value: Any) -> bool:
    return size_of(value) > _MOST_HASHED_BYTES


def owns_memory(value: Any) -> bool:
    """Not if it is a mapped file, for example."""
    if isinstance(value, torch.Tensor):
        return (
            value.layout == torch.strided
            and value.untyped_storage().resizable()
            and not (value.is_cpu and value.is_shared())
        )
    while isinstance(value, np.ndarray) and value.base is not None:
        value = value.base
    return (
        owns_memory(value)
        if isinstance(value, torch.Tensor)
        else isinstance(value, np.ndarray | bytearray | array.array)
    )


def holds_indices(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dim() == 1 and value.dtype in (torch.int32, torch.int64)
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu"


def copy_of(value: Any) -> Any:
    """On its own device, so that nothing waits for a GPU."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return value.copy("K") if isinstance(value, np.ndarray) else value[:]


def describe(value: Any) -> list[Any]:
    """All that it takes to make an empty one: its family, shape and type, and a tensor's device."""
    if isinstance(value, torch.Tensor):
        return ["tensor", list(value.shape), str(value.dtype), "cpu" if value.is_cpu else str(value.device)]
    if isinstance(value, np.ndarray):
        order = "F" if value.flags.f_contiguous and not value.flags.c_contiguous else "C"
        return ["numpy", list(value.shape), np.lib.format.dtype_to_descr(value.dtype), order]
    return ["buffer", [len(value)], getattr(value, "typecode", None), None]


def fits(value: Any, description: list[Any]) -> bool:
    return repr(describe(value)[:3]).replace("(", "[").replace(")", "]") == repr(description[:3])


def digest_of(value: Any, may_sample: bool = False) -> int:
    """If it `may_sample`, a large one is known by some of its rows."""
    shape, dtype = describe(value)[1:3]
    digest = xxhash.xxh3_64(f"{shape}{dtype}".encode())
    for part in _in_chunks(value, may_sample):
        digest.update(bytes_of(as_tensor(part)))
    return digest.intdigest()


def _in_chunks(value: Any, may_sample: bool) -> Iterator[Any]:
    """What is on a GPU or not contiguous is copied to be read, and there may be no room for all of it."""
    size = size_of(value)
    if getattr(value, "layout", torch.strided) != torch.strided:
        sparse = value.detach().to_sparse_coo().coalesce()
        yield from (sparse.indices(), sparse.values())
    elif size <= _CHUNK_BYTES:
        yield value
    elif may_sample and is_sampled(value):
        yield value[:: max(size // _CHUNK_BYTES * 16, len(value) // _SAMPLED_ROWS, 1)]
    else:
        rows = max(len(value) * _CHUNK_BYTES // size, 1)
        yield from (value[start : start + rows] for start in range(0, len(value), rows))


def as_tensor(value: Any) -> torch.Tensor:
    """A tensor itself, and the bytes of anything else."""
    if isinstance(value, torch.Tensor):
        return value.detach().dequantize() if value.is_quantized else value.detach()
    flat = np.ascontiguousarray(value).reshape(-1) if isinstance(value, np.ndarray) else np.frombuffer(value, np.uint8)
    flat = flat if flat.flags.writeable else flat.copy()
    return torch.from_numpy(flat.view(np.uint8)) if flat.nbytes else torch.empty(0, dtype=torch.uint8)


def is_plain(value: Any) -> bool:
    """Whether its bytes in order are all there is to it."""
    if not isinstance(value, torch.Tensor):
        return True
    return value.layout == torch.strided and not value.is_quantized and value.is_contiguous()


def constant_in(value: Any) -> bytes | None:
    """The bytes of the element that fills it, as `zeros` leaves a buffer that is yet to be used."""
    if not is_plain(value) or not isinstance(value, torch.Tensor | np.ndarray):
        return None
    flat = value.reshape(-1)
    first = _bits_of(flat[:1])
    parts: tuple[Any, ...] = (flat[:: max(len(flat) // _SAMPLED_ROWS, 1)], *_in_chunks(flat, may_sample=False))
    is_constant = all(bool((_bits_of(each) == first).all()) for each in parts)
    return bytes(bytes_of(as_tensor(flat[:1]))) if is_constant else None


def _bits_of(flat: Any) -> torch.Tensor:
    """A row of integers for each element, on its own device. As numbers, -0.0 would pass for 0.0."""
    size = size_of(flat[:1])
    dense = as_tensor(flat).resolve_conj().resolve_neg().reshape(-1).contiguous()
    words = next(each for each in (torch.int32, torch.int16, torch.uint8) if size % each.itemsize == 0)
    return dense.view(words).view(len(flat), -1)


def from_stored(description: list[Any], stored: bytes | torch.Tensor, is_constant: bool = False) -> Any:
    """It may share memory with what is stored, so it is only to be copied from."""
    family, shape, dtype, _ = description
    if isinstance(stored, bytes):
        stored = torch.frombuffer(bytearray(stored), dtype=torch.uint8) if stored else torch.empty(0, dtype=torch.uint8)
        if family == "tensor":
            stored = stored.view(dtype_named(dtype)) if len(stored) else torch.empty(0, dtype=dtype_named(dtype))
            return stored.view(()).expand(shape) if is_constant else stored.view(shape)
    if family == "tensor":
        return stored
    if family == "buffer":
        return array.array(dtype, stored.numpy().tobytes()) if dtype else bytearray(stored.numpy())
    made = np.ndarray(() if is_constant else shape, numpy_dtype(dtype), stored.numpy())
    return np.broadcast_to(made, shape)


def make(description: list[Any], source: Any | None) -> Any:
    """With no `source`, of zeros."""
    family, shape, dtype, place = description
    if family == "numpy":
        return np.array(source, order=place)
    if family == "buffer":
        return copy_of(source)
    device = present_device(place)
    with torch.inference_mode(False):
        if source is None:
            return torch.zeros(shape, dtype=dtype_named(dtype), device=device)
        return source.to(device, copy=True)


def fill(value: Any, description: list[Any], source: Any | None) -> bool:
    """In place, also with another shape if it is a tensor. False if that cannot be done."""
    if isinstance(value, torch.Tensor):
        if nn.parameter.is_lazy(value):
            value.materialize(description[1])
        with torch.inference_mode(value.is_inference()):
            if not fits(value, description) or (
                source is not None and not value.layout == source.layout == torch.strided
            ):
                value.data, value.grad = make([*description[:3], str(value.device)], source), None
            # One that is expanded has its memory from another, and is filled with that.
            elif source is not None and all(
                n == 1 or step for n, step in zip(value.shape, value.stride(), strict=True)
            ):
                value.data.copy_(source)
    elif not isinstance(value, np.ndarray):
        value[:] = source
    elif not fits(value, description):
        return False
    elif value.flags.writeable:
        value[...] = source
    return True


class Owners:
    """Which of some arrays another one is a view of."""

    def __init__(self, candidates: Iterable[Any]) -> None:
        """The earlier ones are preferred."""
        self._by_memory: dict[object, list[Any]] = {}
        for each in candidates:
            if (memory := _memory_of(each)) and (each.is_contiguous() if memory[0] else each.flags.c_contiguous):
                self._by_memory.setdefault(memory, []).append(each)

    def find(self, view: Any) -> tuple[Any, list[Any]] | None:
        """The owner, and the view's offset and strides in it."""
        for owner in self._by_memory.get(_memory_of(view), ()):
            if owner is view:
                return None
            if isinstance(view, torch.Tensor):
                offset, strides, size = view.storage_offset() - owner.storage_offset(), view.stride(), owner.numel()
            else:
                offset, strides, size = view.ctypes.data - owner.ctypes.data, view.strides, owner.nbytes
            spans = [(length - 1) * step for length, step in zip(view.shape, strides, strict=True)]
            if view.dtype == owner.dtype and offset >= 0 <= min(spans, default=0) and offset + sum(spans) < size:
                return owner, [offset, list(strides), list(owner.shape)]
        return None


def fits_in(owner: Any, place: list[Any]) -> bool:
    return list(owner.shape) == list(place[2])


def view_of(owner: Any, description: list[Any], place: list[Any]) -> Any:
    (offset, strides, _), shape = place, description[1]
    if isinstance(owner, np.ndarray):
        return np.ndarray(shape, owner.dtype, owner, offset, strides)
    return owner.detach().as_strided(shape, strides, owner.storage_offset() + offset)


def _memory_of(value: Any) -> tuple[object, int] | None:
    if isinstance(value, np.ndarray):
        while isinstance(value.base, np.ndarray):
            value = value.base
        return None, id(value)
    with contextlib.suppress(RuntimeError, NotImplementedError):
        if isinstance(value, torch.Tensor) and is_readable(value) and value.layout == torch.strided and value.numel():
            return value.device, value.untyped_storage().data_ptr()
    return None
