"""The global model: tensors by name, with no code behind them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from busrun.federation.averaging import Update, average_into
from busrun.federation.stored import StoredWeights, slice_of, slices
from busrun.federation.strategies import Strategy
from busrun.protocol.errors import BusrunError
from busrun.protocol.names import listing
from busrun.state.staging import identity


class GlobalModel(nn.Module):
    """A module only so that checkpoints, evaluators and `export` can take it as any trainer's model."""

    def __init__(self) -> None:
        super().__init__()
        self.forget()

    def forget(self) -> None:
        self.weights: dict[str, torch.Tensor] = {}
        """Tied weights are one tensor."""
        self.parameter_names: set[str] = set()
        # Nothing is saved or offered of a module that has a lazy tensor.
        self.register_buffer("unbuilt", nn.UninitializedBuffer())

    def state_dict(self, *_arguments: Any, **_keywords: Any) -> Any:
        return dict(self.weights)

    def adopt(self, weights: Mapping[str, torch.Tensor], parameter_names: Collection[str]) -> None:
        """Copies them."""
        places = weights.places if isinstance(weights, StoredWeights) else None
        self.weights, copies = {}, dict[object, torch.Tensor]()
        for name in weights:
            key = places[name] if places else identity(weights[name])
            if key not in copies:
                copies[key] = weights[name] if places else weights[name].clone()
            self.weights[name] = copies[key]
        self.parameter_names = self.weights.keys() & set(parameter_names)
        self.register_buffer("unbuilt", None)

    def distinct(self) -> dict[str, torch.Tensor]:
        """A tied weight only under its first name."""
        firsts = {id(tensor): name for name, tensor in reversed(self.weights.items())}
        return {name: tensor for name, tensor in self.weights.items() if firsts[id(tensor)] == name}

    def misfit(self, update: StoredWeights) -> str | None:
        """Why these weights cannot be averaged in."""
        own = self.weights
        kinds = {"lacks": own.keys() - update.keys(), "has the unknown": update.keys() - own.keys()}
        if problems := " and ".join(f"{kind} {listing(keys, most=5)}" for kind, keys in kinds.items() if keys):
            return f"it {problems}"
        for name, tensor in self.distinct().items():
            place = update.places[name]
            if place.shape != tuple(tensor.shape):
                return f"its {name} has the shape {list(place.shape)}, not {list(tensor.shape)}"
            if place.dtype != tensor.dtype and not (place.dtype.is_floating_point and tensor.is_floating_point()):
                return f"its {name} is of {place.dtype}, not {tensor.dtype}"
            if not _is_finite(update, name, tensor, like_it=name not in self.parameter_names):
                return f"its {name} has NaN or an infinity"
        return None

    def non_finite_parameter(self) -> str | None:
        names = (name for name in self.weights if name in self.parameter_names)
        return next((name for name in names if not _is_finite(self.weights, name, self.weights[name], False)), None)

    @torch.no_grad()
    def aggregate(self, strategy: Strategy, updates: Sequence[Update]) -> None:
        """In place, so that there is never a second copy of the model."""
        distinct, label = self.distinct(), type(strategy).__name__
        parameters = {name: tensor for name, tensor in distinct.items() if name in self.parameter_names}
        chosen = strategy.aggregate(parameters, sorted(updates, key=lambda update: update.site))
        if not isinstance(chosen, Mapping):
            raise BusrunError(f"{label}.aggregate must return a dict of tensors by name, not {chosen!r:.80}.")
        for name, value in chosen.items():
            if name not in self.weights:
                raise BusrunError(f"{label} returned {name!r}, which is not among {listing(self.weights)}.")
            if not isinstance(value, torch.Tensor) or value.shape != self.weights[name].shape:
                raise BusrunError(f"{label} must return a tensor of shape {list(self.weights[name].shape)} for {name}.")
            self.weights[name].copy_(value)
        settled = {id(self.weights[name]) for name in chosen}
        for name, tensor in distinct.items():
            if id(tensor) not in settled:
                average_into(tensor, updates, name)
        if chosen and (spoilt := self.non_finite_parameter()):
            raise BusrunError(f"{label} has made NaN or an infinity of {spoilt}, so this round is not kept.")


def _is_finite(weights: Mapping[str, torch.Tensor], name: str, present: torch.Tensor, like_it: bool) -> bool:
    """With `like_it`, but for the values that `present` has too: an attention mask holds infinities on purpose."""
    if not (present.is_floating_point() or present.is_complex()):
        return True
    # NumPy lacks most of the narrow types.
    single = torch.complex64 if present.is_complex() else torch.float32
    wide = present.dtype if present.dtype.itemsize > single.itemsize else single
    for start, stop in slices(present.numel()):
        # In the global model's type, which may be too narrow for them.
        part = slice_of(weights, name, start, stop).to(present.dtype).to(wide)
        # Not torch, whose idle threads would spin on the cores that the other sites' uploads need.
        if np.isfinite(part.numpy(force=True)).all():
            continue
        is_fine = part.isfinite()
        if like_it:
            is_fine |= torch.isclose(part, present.view(-1)[start:stop].to(part.dtype), 0, 0, equal_nan=True)
        if not is_fine.all():
            return False
    return True
