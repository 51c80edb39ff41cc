"""Copying tensors out of the training loop's way."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch

from busrun.state.plain import freeze, tagged, thaw
from busrun.state.shards import Shard, is_sharded
from busrun.state.wrapped import WRAPPED, is_wrapper, take_apart
from busrun.torch_compat.objects import has_own_dispatch


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tied weights, which a state dict holds as separate views of one memory."""
    if tensor.layout != torch.strided or tensor.numel() == 0 or has_own_dispatch(tensor):
        return id(tensor)
    flags = tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), flags


class Staging:
    """CPU buffers that serve one checkpoint after another. Touching fresh memory costs ten times the copy."""

    def __init__(self) -> None:
        self._spare: dict[str, torch.Tensor] = {}
        self._filled: dict[str, torch.Tensor] = {}
        self._copies: dict[Hashable, tuple[torch.Tensor, torch.Tensor]] = {}

    def copy(self, tensor: torch.Tensor, path: str) -> Any:
        if type(tensor) is not torch.Tensor and is_sharded(tensor):
            return Shard(tensor, lambda local: self.copy(local, path))
        if type(tensor) is not torch.Tensor and is_wrapper(tensor):
            return tagged(WRAPPED, **take_apart(tensor, lambda part: freeze(part, path, self.copy)))
        key = identity(tensor)
        if (taken := self._copies.get(key)) is None:
            # The source is kept until `finish`, so that no other tensor can take its address.
            taken = self._copies[key] = tensor, self._fill(tensor, path)
        return taken[1]

    def copy_weights(self, weights: Mapping[str, Any], path: str) -> Any:
        return freeze(weights, path, self.copy)

    def copy_with_device(self, tensor: torch.Tensor, path: str) -> Any:
        """For state whose owner does not put loaded tensors on the right device by itself."""
        if is_sharded(tensor):
            raise ValueError("a sharded tensor is saved only as part of a module or an optimizer")
        copy = self.copy(tensor, path)
        return copy if tensor.device.type == "cpu" else tagged("placed", device=str(tensor.device), tensor=copy)

    def has(self, tensor: torch.Tensor) -> bool:
        """Whether this checkpoint has taken it already, under any name."""
        return identity(tensor.to_local() if is_sharded(tensor) else tensor) in self._copies  # type: ignore[attr-defined]

    def note_parameters(self, parameters: Iterable[torch.Tensor]) -> None:
        """Those of a module whose state dict is copied, which no longer tells the frozen from the trained."""

    def note_optimized(self, parameters: Iterable[torch.Tensor]) -> None:
        """Those that an optimizer has."""

    def finish(self) -> None:
        """End one checkpoint. Its copies stay valid until the next one's first `copy`."""
        self._spare, self._filled, self._copies = self._filled, {}, {}

    def _fill(self, tensor: torch.Tensor, path: str) -> torch.Tensor:
        if tensor.layout != torch.strided or tensor.is_quantized:
            return tensor.detach().cpu().clone()
        buffer = self._spare.pop(path, None)
        if buffer is None or buffer.shape != tensor.shape or buffer.dtype != tensor.dtype:
            with torch.inference_mode(False):
                buffer = self._allocate(_bare(tensor))
        self._write(buffer, tensor, path)
        self._filled[path] = buffer
        return buffer

    def _allocate(self, like: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(like, device="cpu")

    def _write(self, buffer: torch.Tensor, source: torch.Tensor, path: str) -> None:
        buffer.copy_(_bare(source))


def _bare(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) is torch.Tensor and not tensor.requires_grad:
        return tensor
    return tensor.detach().as_subclass(torch.Tensor)


class Views(Staging):
    """Copies nothing, for a look at the state as it is."""

    def _fill(self, tensor: torch.Tensor, path: str) -> torch.Tensor:
        return tensor.detach()


def copy_to_cpu(value: Any, path: str) -> Any:
    """A copy that shares nothing with the loop. Tied weights stay tied."""
    return thaw(freeze(value, path, Staging().copy), lambda tensor: tensor)
