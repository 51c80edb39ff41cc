"""The user's models: their names, their device, their modes, and their weights by name."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from busrun.protocol.errors import BusrunError, UsageError
from busrun.protocol.names import listing
from busrun.state.accelerators import best_device
from busrun.state.modules import load_weights, modes_kept, passes_filter, weights_of
from busrun.state.randomness import randomness_kept
from busrun.state.shards import is_sharded, made_whole
from busrun.state.staging import copy_to_cpu

NameFilter = str | Sequence[str] | Callable[[str], bool] | None


def by_key(what: str, given: Any, fits: Callable[[object], bool]) -> dict[str, Any]:
    """One, a list or a dict of them."""
    if isinstance(given, list | tuple):
        named = {f"{what}_{index}": each for index, each in enumerate(given)}
    else:
        named = dict(given) if isinstance(given, Mapping) else {} if given is None else {what: given}
    for key, each in named.items():
        if not (isinstance(key, str) and fits(each)):
            raise UsageError(f"{what}= takes a torch {what}, or a dict of several by name, not {each!r:.80}.")
    return named


def choose_device(models: Iterable[nn.Module], wanted: str | torch.device | None) -> torch.device:
    if wanted is None:
        placed = (each.device for model in models for each in model.parameters() if not each.is_cpu)
        return next(placed, None) or torch.empty(0, device=best_device()).device
    try:
        return torch.empty(0, device=wanted).device
    except (AssertionError, RuntimeError, TypeError, ImportError) as error:
        raise UsageError(f"cannot use device={wanted!r}: {error}. Leave it out to use a GPU if there is one.") from None


def is_spread(model: nn.Module) -> bool:
    """Whether the user has put it on several devices, where it is then to stay."""
    return len({each.device for each in model.parameters()}) > 1 or any(map(is_sharded, model.parameters()))


def place_state(optimizers: Iterable[Optimizer]) -> None:
    for optimizer in optimizers:
        values = (
            (parameter, each)
            for parameter, state in optimizer.state.items()
            for key, each in state.items()
            if key != "step"
        )
        if any(isinstance(each, torch.Tensor) and each.device != parameter.device for parameter, each in values):
            # Loading puts each part of the state where torch wants it.
            optimizer.load_state_dict(optimizer.state_dict())


def switch_to_training(models: Iterable[nn.Module]) -> None:
    for model in models:
        # Not one that is training already, whose layers in `eval` are so on purpose, and not a frozen one.
        if not model.training and any(each.requires_grad for each in model.parameters()):
            model.train()


@contextlib.contextmanager
def evaluating(models: Iterable[nn.Module]) -> Iterator[None]:
    """Leaves no trace that training could feel."""
    models = list(models)
    with modes_kept(models), torch.no_grad(), randomness_kept():
        for model in models:
            model.eval()
        yield


def copy_weights(model: nn.Module, only: NameFilter) -> dict[str, Any]:
    chosen = made_whole(_chosen(weights_of(model), only))
    copy: dict[str, Any] = copy_to_cpu(chosen, "weights")
    return copy


def merge_weights(model: nn.Module, weights: Mapping[str, Any], only: NameFilter, strict: bool) -> list[str]:
    if not isinstance(weights, Mapping):
        raise UsageError(f"weights are a state dict, such as model.state_dict(), not a {type(weights).__name__}.")
    own, passes = weights_of(model), _predicate(only)
    wanted, given = _chosen(own, only), {key: value for key, value in weights.items() if passes(key)}
    if strict and given.keys() != wanted.keys():
        kinds = {"missing": wanted.keys() - given.keys(), "unexpected": given.keys() - wanted.keys()}
        problems = "; ".join(f"{kind}: {listing(keys, most=8)}" for kind, keys in kinds.items() if keys)
        raise BusrunError(f"the weights do not fit the model ({problems}). strict=False takes those that do.")
    taken = {key: value for key, value in given.items() if key in wanted}
    # A weight that is tied to a given one must not be loaded over it again.
    by_memory = {own[key].data_ptr(): value for key, value in taken.items() if _has_memory(own[key])}
    kept = {key: by_memory[value.data_ptr()] if _is_tied(value, by_memory) else value for key, value in own.items()}
    load_weights(model, kept | taken)
    return list(taken)


def _has_memory(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (nn.parameter.is_lazy(value) or is_sharded(value))
        and value.numel() > 0
    )


def _is_tied(value: Any, by_memory: Mapping[int, Any]) -> bool:
    return _has_memory(value) and getattr(by_memory.get(value.data_ptr()), "shape", None) == value.shape


def _predicate(only: NameFilter) -> Callable[[str], bool]:
    if only is None or callable(only):
        return only or (lambda _: True)
    patterns = [only] if isinstance(only, str) else list(only)
    return lambda name: passes_filter(name, patterns)


def _chosen(weights: Mapping[str, Any], only: NameFilter) -> dict[str, Any]:
    passes = _predicate(only)
    chosen = {key: value for key, value in weights.items() if passes(key)}
    if weights and not chosen:
        raise UsageError(f"only={only!r} matches none of the model's weights: {listing(weights)}.")
    return chosen
