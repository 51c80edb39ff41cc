"""Lending a GPU to someone else for a while."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import UntypedStorage

from busrun.state.accelerators import free_cache
from busrun.state.registry import Registry
from busrun.torch_compat.objects import has_own_dispatch, swap_contents


class _Home(NamedTuple):
    tensor: torch.Tensor
    device: torch.device
    parked: torch.Tensor | None
    """A parameter's own content, emptied. If that changed its device, autograd would drop DDP's hooks."""


class Offload:
    """Moves weights, gradients and optimizer state to the CPU and back. Each tensor stays the object that it was.

    Whole storages move, so what shared memory before does so afterwards. One that something else keeps alive, such as
    a bucket of DDP's or a view in the script, stays on the GPU and is moved back into.
    """

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._homes: list[_Home] = []
        self._origins: dict[UntypedStorage, weakref.ref[UntypedStorage]] = {}

    @property
    def is_out(self) -> bool:
        return bool(self._homes)

    def move_out(self) -> None:
        self._move_out()
        free_cache()

    def move_back(self) -> None:
        """If the GPU has no room, this raises and leaves everything on the CPU."""
        alive = {copy: origin for copy, find in self._origins.items() if (origin := find()) is not None}
        try:
            moved, _ = _copied(((home.tensor, home.device) for home in self._homes), alive)
        except RuntimeError as error:
            # Its frames hold what did fit.
            error.__traceback__ = None
            free_cache()
            raise
        for (tensor, _device, parked), content in zip(self._homes, moved, strict=True):
            if parked is None:
                tensor.data = content
            else:
                parked.data = content
                _swap(tensor, parked)
        self._homes, self._origins = [], {}

    def _move_out(self) -> None:
        parameters = _movable(self._parameters())
        # A parameter takes only a gradient that is on its device, so the parameters go last.
        tensors = _movable(self._others(parameters.values())) | parameters
        moved, copies = _copied(((each, torch.device("cpu")) for each in tensors.values()), {})
        self._origins |= {copy: weakref.ref(origin) for origin, copy in copies.items()}
        for tensor, content in zip(tensors.values(), moved, strict=True):
            home = _Home(tensor, tensor.device, content if id(tensor) in parameters else None)
            if home.parked is None:
                tensor.data = content
            else:
                _swap(tensor, content)
                content.data = content.new_empty(0)
            self._homes.append(home)

    def _parameters(self) -> Iterator[torch.Tensor]:
        for module in self._registry.modules.values():
            yield from module.parameters()
        for piece in self._registry.optimizers.values():
            yield from piece.parameters()

    def _others(self, parameters: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
        for piece in self._registry.optimizers.values():
            for state in piece.value.state.values():
                yield from (value for value in state.values() if isinstance(value, torch.Tensor))
        yield from (parameter.grad for parameter in parameters if parameter.grad is not None)
        yield from (buffer for module in self._registry.modules.values() for buffer in module.buffers())


def _movable(tensors: Iterable[torch.Tensor]) -> dict[int, torch.Tensor]:
    return {
        id(each): each
        for each in tensors
        if not (each.is_cpu or each.is_meta or has_own_dispatch(each) or torch.nn.parameter.is_lazy(each))
    }


def _swap(parameter: torch.Tensor, other: torch.Tensor) -> None:
    """The parameter keeps its gradient, and whether it needs one."""
    swap_contents(parameter, other)
    parameter.requires_grad_(other.requires_grad)
    if hasattr(other, "grad_dtype"):
        parameter.grad_dtype = other.grad_dtype
    parameter.grad, other.grad = other.grad, None


def _copied(
    moves: Iterable[tuple[torch.Tensor, torch.device]], places: Mapping[UntypedStorage, UntypedStorage]
) -> tuple[list[torch.Tensor], dict[UntypedStorage, UntypedStorage]]:
    """Each tensor on its new device, and the copy of each storage. `places` has those that exist already."""
    moved, copies = [], {}
    for tensor, device in moves:
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
            moved.append(tensor.data.to(device))
            continue
        if (source := tensor.untyped_storage()) not in copies:
            room = _as_bytes(places[source]) if source in places else torch.empty_like(_as_bytes(source), device=device)
            copies[source] = room.copy_(_as_bytes(source)).untyped_storage()
        view = torch.empty(0, dtype=tensor.dtype, device=device)
        moved.append(view.set_(copies[source], tensor.storage_offset(), tensor.shape, tensor.stride()))
    return moved, copies


def _as_bytes(storage: UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
