"""Lending a GPU to someone else for a while."""

from collections.abc import Iterator

import torch

from busrun.state.registry import Registry


class Offload:
    """Moves weights, gradients and optimizer state to the CPU and back. Each tensor stays the object that it was."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._homes: list[tuple[torch.Tensor, torch.device]] = []

    @property
    def is_out(self) -> bool:
        return bool(self._homes)

    def move_out(self) -> None:
        for tensor in list(self._tensors()):
            if not tensor.is_cpu:
                self._homes.append((tensor, tensor.device))
                tensor.data = tensor.data.cpu()
        free_cache()

    def move_back(self) -> None:
        """If the GPU has no room, this raises and leaves everything on the CPU."""
        try:
            for tensor, device in self._homes:
                tensor.data = tensor.data.to(device)
        except RuntimeError:
            for tensor, _ in self._homes:
                tensor.data = tensor.data.cpu()
            free_cache()
            raise
        for module in self._registry.modules.values() if self._homes else ():
            for each in module.modules():
                if isinstance(each, torch.nn.RNNBase):
                    # cuDNN wants their weights in one block, and they have come back one by one.
                    each.flatten_parameters()
        self._homes = []

    def _tensors(self) -> Iterator[torch.Tensor]:
        parameters: list[torch.Tensor] = [
            each for module in self._registry.modules.values() for each in module.parameters()
        ]
        for piece in self._registry.optimizers.values():
            parameters += piece.parameters()
            for state in piece.value.state.values():
                yield from (value for value in state.values() if isinstance(value, torch.Tensor))
        yield from parameters
        yield from (parameter.grad for parameter in parameters if parameter.grad is not None)
        yield from (buffer for module in self._registry.modules.values() for buffer in module.buffers())


def gpu_memory() -> int | None:
    if not torch.cuda.is_initialized():
        return None
    return sum(torch.cuda.memory_reserved(index) for index in range(torch.cuda.device_count()))


def free_cache() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
