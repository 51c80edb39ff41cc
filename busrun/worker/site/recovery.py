"""Keeping one round's NaN or infinity out of the next. The global model replaces only the weights that are shared."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Adagrad, Optimizer

from busrun.state.exchange import Exchange
from busrun.state.modules import canonical, unwrap
from busrun.state.pieces import TensorPiece
from busrun.state.registry import Registry
from busrun.state.shards import is_sharded, laid_out
from busrun.worker.site.sharing import shared_names

_WEIGHTS = "weights"


class Recovery:
    """It acts between rounds, and only on what a checkpoint holds, so a restart changes nothing about it."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._tensors: dict[str, torch.Tensor] = {}
        self._scalers: dict[str, Any] = {}

    def remember(self, private: Sequence[str]) -> None:
        """At a round's start: copy the weights that stay on this site, which nobody else could give back."""
        self._tensors = {
            name: each.detach().clone() if is_sharded(each) else each.detach().to("cpu", copy=True)
            for name, each in self._weights(private)[1].items()
        }
        self._scalers = {key: each.state_dict() for key, each in self._active_scalers().items()}

    def state_dict(self) -> dict[str, Any]:
        return {"tensors": self._tensors, "scalers": self._scalers}

    def load_state_dict(self, state: Mapping[str, Any] | None, private: Sequence[str]) -> None:
        self._tensors = laid_out(state["tensors"], self._weights(private)[1]) if state and state["tensors"] else {}
        self._scalers = state["scalers"] if state else {}

    @torch.no_grad()
    def recover(self, ranks: Exchange, private: Sequence[str]) -> list[str]:
        """All ranks call it. Returns what it has done, in words, which for a sound site is nothing."""
        shared, local = self._weights(private)
        copies = {
            name: copy for name, copy in self._tensors.items() if name in local and copy.shape == local[name].shape
        }
        optimizers = {key: piece.value for key, piece in self._registry.optimizers.items()}
        gradients = self._gradients([*shared.values(), *local.values()])
        spoilt = [f"tensor {name}" for name, copy in copies.items() if has_gone_bad(copy, local[name])]
        if any(local[name].requires_grad for name in copies if f"tensor {name}" in spoilt) or any(
            is_spoilt(each) for each in shared.values() if each.requires_grad
        ):
            spoilt.append(_WEIGHTS)
        spoilt += [f"state {key}" for key, each in optimizers.items() if is_spoilt(each.state)]
        # To a scaler, such gradients are the sign to skip a step and lower its scale.
        if not self._active_scalers():
            spoilt += [f"gradients {key}" for key, each in gradients.items() if is_spoilt(each)]
        # A rank may see it in its own shard alone, and replicas must stay alike.
        found = {each for own in ranks.gather("NaN and infinities", spoilt) for each in own}

        def is_due(label: str) -> bool:
            # What diverged weights have led to is of no use, even where it is still finite.
            return _WEIGHTS in found or label in found

        done = []
        if names := [name for name in copies if is_due(f"tensor {name}")]:
            for name in names:
                local[name].copy_(copies[name])
            done.append("the weights that stay on it are as at the round's start")
        for key, optimizer in optimizers.items():
            if is_due(f"state {key}") and optimizer.state:
                clear_state(optimizer)
                done.append(f"the state of {key} is cleared")
        for key, tensors in gradients.items():
            for each in tensors if is_due(f"gradients {key}") or is_due(f"state {key}") else ():
                # In place, since DDP's buckets may be the same memory.
                each.zero_()
        for key, scaler in self._active_scalers().items():
            # It has halved its scale at each step since.
            if found and key in self._scalers:
                scaler.load_state_dict(self._scalers[key])
        self._tensors, self._scalers = {}, {}
        return done

    def _weights(self, private: Sequence[str]) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        """The shared ones and the others, each tensor once."""
        registry = self._registry
        model = registry.model()
        names = shared_names(model, private)
        shared: dict[str, torch.Tensor] = {}
        local: dict[str, torch.Tensor] = {}
        for key, module in registry.modules.items():
            inner = unwrap(module)
            own = dict((*inner.named_parameters(), *inner.named_buffers()))
            for name in own.keys() & inner.state_dict(keep_vars=True).keys():
                is_shared = module is model and canonical(name) in names
                (shared if is_shared else local)[f"{key}.{canonical(name)}"] = own[name]
        local |= {
            key: piece.value
            for key, piece in registry.pieces.items()
            if isinstance(piece, TensorPiece) and isinstance(piece.value, torch.Tensor)
        }
        seen, distinct = set(map(id, shared.values())), {}
        for name, each in sorted(local.items()):
            if id(each) not in seen and not torch.nn.parameter.is_lazy(each):
                seen.add(id(each))
                distinct[name] = each
        return shared, distinct

    def _gradients(self, weights: Iterable[torch.Tensor]) -> dict[str, list[torch.Tensor]]:
        """By optimizer, since those of one may wait for a step while another's have been used."""
        groups = {key: piece.parameters() for key, piece in self._registry.optimizers.items()}
        taken = {id(each) for group in groups.values() for each in group}
        groups[""] = [each for each in weights if each.is_leaf and id(each) not in taken]
        return {key: [each.grad for each in group if each.grad is not None] for key, group in groups.items()}

    def _active_scalers(self) -> dict[str, torch.amp.GradScaler]:
        values = {key: piece.value for key, piece in self._registry.pieces.items()}
        return {
            key: each for key, each in values.items() if isinstance(each, torch.amp.GradScaler) and each.is_enabled()
        }


def clear_state(optimizer: Optimizer) -> None:
    if not isinstance(optimizer, Adagrad):
        optimizer.state.clear()
        return
    # In older releases of torch, only its constructor makes that state.
    start = optimizer.defaults["initial_accumulator_value"]
    for state in filter(None, optimizer.state.values()):
        state["step"].zero_()
        state["sum"].fill_(complex(start, start) if state["sum"].is_complex() else start)


def is_spoilt(value: object) -> bool:
    """Whether there is NaN or an infinity in it. A plain number may be infinite on purpose, as a best loss so far."""
    if isinstance(value, torch.Tensor):
        numbers = _numbers_in(value)
        # A sum needs no temporary of the tensor's size, but can overflow by itself.
        return not (numbers.sum().isfinite() or numbers.isfinite().all())
    if isinstance(value, Mapping | list | tuple):
        return any(map(is_spoilt, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, float) and math.isnan(value)


def has_gone_bad(before: torch.Tensor, now: torch.Tensor) -> bool:
    """A mask holds infinities on purpose, and an observer's bounds begin as such."""
    if not is_spoilt(now):
        return False
    return not is_spoilt(before) or bool(_numbers_in(now).isnan().any() and not _numbers_in(before).isnan().any())


def _numbers_in(tensor: Any) -> torch.Tensor:
    own: torch.Tensor = (tensor.to_local() if is_sharded(tensor) else tensor).detach()
    if not (own.is_floating_point() or own.is_complex()):
        return torch.zeros(0)
    if own.layout != torch.strided:
        own = own._values() if own.is_sparse else own.values()
    return own.float() if own.element_size() == 1 else own
