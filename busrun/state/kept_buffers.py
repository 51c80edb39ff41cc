"""The buffers of a worker's checkpoints, and what is known of the large ones from one checkpoint to the next."""

import contextlib
import ctypes
import mmap
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch
import xxhash
from msgspec import Struct
from torch import nn

from busrun.state.pinning import pinned
from busrun.state.shards import is_sharded
from busrun.state.staging import Staging, identity
from busrun.threads import map_on_threads

LARGE_BYTES = 16 * 1024
_LEAST_MAPPED_BYTES = 256 * 1024


class Large(Struct, eq=False):
    """A buffer that is worth knowing by its content."""

    tensor: torch.Tensor
    path: str
    source: Hashable
    """The `identity` of what it is a copy of."""
    is_frozen: bool = False
    """It is of a parameter that needs no gradient. That is a hint only: an EMA copy needs none either."""
    is_trained: bool = False
    is_watched: bool = False
    """It is expected to stay as it is, so its source is hashed, and copied only if that shows a change."""
    known_digest: str | None = None
    is_finite: bool | None = None

    def digest(self) -> str:
        self.known_digest = self.known_digest or _digest(self.tensor)
        return self.known_digest

    def can_equal(self, source: torch.Tensor) -> bool:
        """Whether their digests would tell. torch's count of changes misses those through `.data` and NumPy."""
        is_known = self.is_watched and self.known_digest is not None
        return is_known and _lies_in_memory(source) and source.stride() == self.tensor.stride()


class KeptBuffers(Staging):
    def __init__(self) -> None:
        super().__init__()
        self.large: dict[int, Large] = {}
        """Of the checkpoint that was finished last, by the `id` of the buffer."""
        self._next_large: dict[int, Large] = {}
        self._parameters: list[torch.Tensor] = []
        self._optimized: list[torch.Tensor] = []
        self._digests: dict[Hashable, str] = {}

    def copy_weights(self, weights: Mapping[str, Any], path: str) -> Any:
        """Hashes the watched ones on several threads first. None of the user's code runs between that and the copy."""
        watched = {each.source: each for each in self.large.values() if each.is_watched}
        tensors = {identity(each): each for each in weights.values() if watched and type(each) is torch.Tensor}
        sources = {key: each for key, each in tensors.items() if key in watched and watched[key].can_equal(each)}
        digests = map_on_threads(_digest, list(sources.values()), sum(each.nbytes for each in sources.values()))
        self._digests = dict(zip(sources, digests, strict=True))
        try:
            return super().copy_weights(weights, path)
        finally:
            self._digests = {}

    def note_parameters(self, parameters: Iterable[torch.Tensor]) -> None:
        self._parameters += parameters

    def note_optimized(self, parameters: Iterable[torch.Tensor]) -> None:
        self._optimized += parameters

    def finish(self) -> None:
        if self._next_large:
            self._note_roles()
        self.large, self._next_large, self._parameters, self._optimized = self._next_large, {}, [], []
        super().finish()

    def _note_roles(self) -> None:
        optimized = set(map(id, self._optimized))
        for parameter in (*self._parameters, *self._optimized):
            if nn.parameter.is_lazy(parameter) or parameter.numel() * parameter.element_size() < LARGE_BYTES:
                continue
            taken = None if is_sharded(parameter) else self._copies.get(identity(parameter))
            if taken and (large := self._next_large.get(id(taken[1]))):
                large.is_frozen = not parameter.requires_grad
                large.is_trained |= parameter.requires_grad and (id(parameter) in optimized or not optimized)

    def _allocate(self, like: torch.Tensor) -> torch.Tensor:
        if like.nbytes < _LEAST_MAPPED_BYTES:
            return super()._allocate(like)
        # Pages of their own go back to the system when they are let go. The allocator would keep them.
        try:
            pages = mmap.mmap(-1, like.nbytes, flags=mmap.MAP_PRIVATE)
        except OSError:
            return super()._allocate(like)
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        strides = torch.empty_like(like, device="meta").stride()
        room = pinned(pages, like.device) if like.is_cuda and hasattr(mmap, "MADV_DONTFORK") else pages
        return torch.frombuffer(room, dtype=like.dtype).as_strided(like.shape, strides)

    def _write(self, buffer: torch.Tensor, source: torch.Tensor, path: str) -> None:
        if buffer.nbytes < LARGE_BYTES or type(buffer) is not torch.Tensor:
            super()._write(buffer, source, path)
            return
        before, large = self.large.pop(id(buffer), None), Large(buffer, path, identity(source))
        digest = self._digests.get(large.source) or (_digest(source) if before and before.can_equal(source) else None)
        if before and digest and before.known_digest == digest:
            large.known_digest, large.is_finite, large.is_watched = before.known_digest, before.is_finite, True
        else:
            super()._write(buffer, source, path)
        self._next_large[id(buffer)] = large
        if isinstance(source, nn.Parameter):
            self._parameters.append(source)


def _lies_in_memory(tensor: torch.Tensor) -> bool:
    """Whether its values are the bytes at its address, given that it has the strides of a buffer."""
    if type(tensor) not in (torch.Tensor, nn.Parameter) or not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
        return False
    end = int(tensor.storage_offset()) * tensor.element_size() + tensor.nbytes
    return tensor.data_ptr() != 0 and tensor.untyped_storage().nbytes() >= end


def _digest(tensor: torch.Tensor) -> str:
    digest = xxhash.xxh3_128(repr((tensor.dtype, tuple(tensor.shape), tensor.stride())).encode())
    # Not through `numpy()`, after which the user's tensor could never be resized.
    digest.update(memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())))
    return digest.hexdigest()
