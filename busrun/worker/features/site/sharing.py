"""Which of a model's weights a site shares, and how the global ones get into it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from busrun.protocol.errors import BusrunError
from busrun.protocol.names import listing
from busrun.state.modules import (
    canonical,
    is_unbuilt,
    load_weights,
    names_kept_back,
    passes_filter,
    unwrap,
    weights_of,
)
from busrun.torch_compat.objects import EXTRA_STATE


def averageable(weights: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """A module's extra state means something to that module alone."""
    return {
        key: value
        for key, value in weights.items()
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not key.endswith(EXTRA_STATE)
    }


def shared_names(model: nn.Module, private: Sequence[str]) -> set[str]:
    return averageable(weights_of(model)).keys() - names_kept_back(model, private)


def parameter_names(model: nn.Module) -> list[str]:
    return [canonical(key) for key, _ in unwrap(model).named_parameters(remove_duplicate=False)]


def check_can_share(model: nn.Module, private: Sequence[str]) -> None:
    if is_unbuilt(model):
        raise BusrunError("its lazy layers have no shapes yet. Pass a batch through the model before attach")
    names = list(weights_of(model))
    for pattern in private:
        # A misspelling would send what was to stay.
        if not any(passes_filter(name, [pattern]) for name in names):
            raise BusrunError(f"the private filter {pattern!r} matches none of its weights: {listing(names)}")
    if not shared_names(model, private):
        raise BusrunError("its model has no weights to share")


def load_shared(model: nn.Module, weights: Mapping[str, Any], private: Sequence[str]) -> None:
    shared = shared_names(model, private)
    kinds = {"it lacks": weights.keys() - shared, "only it has": shared - weights.keys()}
    if problems := "; ".join(f"{kind} {listing(keys, most=8)}" for kind, keys in kinds.items() if keys):
        raise BusrunError(f"its model has other keys than the global one ({problems})")
    load_weights(model, weights_of(model) | dict(weights))
