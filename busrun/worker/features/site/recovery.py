"""Keeping one round's NaN or infinity out of the next. The global model replaces only the weights that are shared."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim import Adagrad, Optimizer

from busrun.state.exchange import Exchange
from busrun.state.modules import canonical, unwrap, without_frozen_base
from busrun.state.plain import thaw
from busrun.state.randomness import randomness_kept
from busrun.state.registry import Registry
from busrun.state.shards import is_sharded, laid_out
from busrun.state.staging import Staging
from busrun.state.state_adapters import ContainerAdapter, StateAdapter, TensorAdapter
from busrun.worker.features.site.sharing import shared_names
from busrun.worker.features.spoilt import ARRAY, NAN, has_gone_bad, is_spoilt, marks_in

_WEIGHTS = "weights"


class SiteRecovery:
    """It acts between rounds, and only on what a checkpoint holds, so a restart changes nothing about it."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._tensors: dict[str, torch.Tensor] = {}
        self._scalers: dict[str, Any] = {}
        self._pieces: dict[str, Any] = {}

    def remember(self, private: Sequence[str]) -> None:
        """At a round's start: copy the state that stays on this site, which nobody else could give back."""
        self._tensors = _copies_of(self._weights(private)[1])
        self._pieces, staging = {}, Staging()
        for key, piece in self._other_pieces().items():
            # What cannot be saved is for a checkpoint to report, and must not cost the site its round.
            with contextlib.suppress(Exception), randomness_kept():
                self._pieces[key] = piece.capture(staging)
        self._scalers = {key: each.state_dict() for key, each in self._active_scalers().items()}

    def state_dict(self) -> dict[str, Any]:
        return {"tensors": self._tensors, "scalers": self._scalers, "pieces": self._pieces}

    def load_state_dict(self, state: Mapping[str, Any] | None, private: Sequence[str]) -> None:
        self._tensors = laid_out(state["tensors"], self._weights(private)[1]) if state and state["tensors"] else {}
        self._scalers = state["scalers"] if state else {}
        self._pieces = state.get("pieces", {}) if state else {}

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
        gathered = ranks.gather("NaN and infinities", [spoilt, *self._suspects()])
        found, bad, doubtful = ({each for own in gathered for each in own[index]} for index in range(3))

        def is_due(label: str) -> bool:
            # What diverged weights have led to is of no use, even where it is still finite.
            return _WEIGHTS in found or label in found

        done = self._put_back(bad | doubtful if _WEIGHTS in found else bad, shared)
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
        self._tensors, self._scalers, self._pieces = {}, {}, {}
        return done

    def _other_pieces(self) -> dict[str, StateAdapter]:
        """All that is no weight, optimizer, scaler or random generator."""
        pieces = {
            key: piece
            for key, piece in self._registry.pieces.items()
            if type(piece) in (StateAdapter, ContainerAdapter, TensorAdapter)
            and not isinstance(piece.value, torch.Tensor | torch.amp.GradScaler)
            # These hold the loop's position beside its metrics, and nothing learns from them.
            and not type(piece.value).__module__.startswith("busrun.")
        }
        for key, module in self._registry.modules.items():
            for name, each in unwrap(module).named_modules(prefix=key):
                if type(each).get_extra_state is not torch.nn.Module.get_extra_state:
                    extra = SimpleNamespace(state_dict=each.get_extra_state, load_state_dict=each.set_extra_state)
                    label = f"the extra state of {canonical(name)}"
                    pieces[label] = StateAdapter(label, extra)
        return pieces

    def _suspects(self) -> tuple[list[str], list[str]]:
        """The pieces that have gone bad, and those with a new infinity that may be meant, as in `best = inf`."""
        bad, doubtful = [], []
        for key, piece in self._other_pieces().items():
            with contextlib.suppress(Exception), randomness_kept():
                now = {each for each in marks_in(piece.read()) if each[1] != ARRAY}
                if now and key in self._pieces:
                    before = set(marks_in(thaw(self._pieces[key], lambda tensor: tensor)))
                    if any(mark == NAN or (place, ARRAY) in before for place, mark in now - before):
                        bad.append(key)
                    elif now - before:
                        doubtful.append(key)
        return bad, doubtful

    def _put_back(self, keys: set[str], shared: Mapping[str, torch.Tensor]) -> list[str]:
        """Each as a whole, since a sum is of no use with another round's count."""
        pieces = {key: each for key, each in self._other_pieces().items() if key in keys and key in self._pieces}
        # A piece may have the model in it, whose update must not pass for a sound one.
        update = _copies_of(shared) if pieces else {}
        for key, piece in pieces.items():
            piece.restore(self._pieces[key])
        for name, copy in update.items():
            shared[name].copy_(copy)
        return [f"{key} is as at the round's start" for key in pieces]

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
            for name in own.keys() & without_frozen_base(inner, inner.state_dict(keep_vars=True)).keys():
                is_shared = module is model and canonical(name) in names
                (shared if is_shared else local)[f"{key}.{canonical(name)}"] = own[name]
        local |= {
            key: piece.value
            for key, piece in registry.pieces.items()
            if isinstance(piece, TensorAdapter) and isinstance(piece.value, torch.Tensor)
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


def _copies_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {
        name: each.detach().clone() if is_sharded(each) else each.detach().to("cpu", copy=True)
        for name, each in tensors.items()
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
