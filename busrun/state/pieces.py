"""How each kind of thing in `state=` is saved, and restored in place."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from busrun.protocol.errors import UsageError
from busrun.state import modules
from busrun.state.plain import TAG, freeze, thaw
from busrun.state.randomness import Kind, kind_of
from busrun.state.staging import Staging


class Piece:
    """Anything with `state_dict` and `load_state_dict`."""

    kind = "object"

    def __init__(self, key: str, value: Any) -> None:
        self.path = f"state[{key!r}]"
        self.value = value

    def read(self) -> Any:
        return self.value.state_dict()

    def capture(self, staging: Staging) -> Any:
        return freeze(self.read(), self.path, staging.copy_with_device)

    def misfit(self, saved: Any) -> str | None:
        return None

    def restore(self, saved: Any) -> None:
        self.value.load_state_dict(thaw(saved))


class ModulePiece(Piece):
    kind = "module"

    def read(self) -> Any:
        return modules.weights_of(self.value)

    def capture(self, staging: Staging) -> Any:
        # A loop that unfreezes a layer in one epoch does not do so again after a restart in a later one.
        return {
            "weights": freeze(self.read(), self.path, staging.copy),
            "training": {key: each.training for key, each in modules.submodules_of(self.value).items()},
            "requires_grad": {key: each.requires_grad for key, each in modules.parameters_of(self.value).items()},
        }

    def misfit(self, saved: Any) -> str | None:
        return modules.misfit(self.value, saved["weights"])

    def restore(self, saved: Any) -> None:
        weights = {
            key: each if isinstance(each, torch.Tensor) else thaw(each) for key, each in saved["weights"].items()
        }
        modules.load_weights(self.value, weights)
        for key, submodule in modules.submodules_of(self.value).items():
            submodule.training = saved["training"].get(key, submodule.training)
        for key, parameter in modules.parameters_of(self.value).items():
            parameter.requires_grad_(saved["requires_grad"].get(key, parameter.requires_grad))


class OptimizerPiece(Piece):
    kind = "optimizer"

    def __init__(self, key: str, value: Optimizer) -> None:
        # Accelerate's wrapper is an Optimizer by type only: hooks and state are those of the one inside.
        inner = getattr(value, "optimizer", None)
        super().__init__(key, inner if isinstance(inner, Optimizer) and "defaults" not in vars(value) else value)
        self.has_used_gradients = True
        """False while gradients wait for an update: a loop that accumulates by itself makes them state."""

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.value.param_groups for parameter in group["params"]]

    def capture(self, staging: Staging) -> Any:
        gradients = [
            each.grad if each.grad is None or not self.has_used_gradients else "used" for each in self.parameters()
        ]
        saved = {"state_dict": self.read(), "gradients": gradients, "type": type(self.value).__name__}
        return freeze(saved, self.path, staging.copy)

    def misfit(self, saved: Any) -> str | None:
        def describe(name: str, groups: Any) -> str:
            return f"{name} with groups of {[len(group['params']) for group in groups]} parameters"

        there = describe(saved["type"], thaw(saved["state_dict"]["param_groups"]))
        here = describe(type(self.value).__name__, self.value.param_groups)
        return None if there == here else f"{there} there, {here} here"

    def restore(self, saved: Any) -> None:
        optimizer, parameters, groups = self.value, self.parameters(), list(self.value.param_groups)
        state_dict = thaw(saved["state_dict"])
        optimizer.load_state_dict(state_dict)
        # The user's code may hold on to a group.
        for group, loaded in zip(groups, optimizer.param_groups, strict=True):
            group.update(loaded)
        optimizer.param_groups[:] = groups
        # Loading casts state to its parameter's dtype, which would round the fp32 moments of bf16 weights.
        for index, parameter in enumerate(parameters):
            for name, value in state_dict["state"].get(index, {}).items():
                cast = optimizer.state[parameter].get(name)
                if isinstance(value, torch.Tensor) and isinstance(cast, torch.Tensor) and cast.dtype != value.dtype:
                    optimizer.state[parameter][name] = value.to(cast.device)

        self.has_used_gradients = not any(isinstance(each, torch.Tensor) for each in saved["gradients"])
        for parameter, gradient in zip(parameters, saved["gradients"], strict=True):
            if isinstance(gradient, torch.Tensor):
                parameter.grad = gradient.to(parameter, copy=True)
            elif gradient is None or parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = None
            else:
                parameter.grad.zero_()


class GeneratorPiece(Piece):
    kind = "generator"

    def __init__(self, key: str, value: Any, access: Kind) -> None:
        super().__init__(key, value)
        self._access = access

    def read(self) -> Any:
        return self._access.get(self.value)

    def restore(self, saved: Any) -> None:
        self._access.set(self.value, thaw(saved))


class TensorPiece(Piece):
    kind = "tensor"

    def read(self) -> Any:
        return self.value

    def misfit(self, saved: Any) -> str | None:
        shape = saved["shape"] if isinstance(saved, dict) and saved[TAG] == "numpy" else thaw(saved).shape
        there, here = list(shape), list(self.value.shape)
        return None if there == here else f"its shape is {there} there and {here} here"

    def restore(self, saved: Any) -> None:
        _copy_into(self.value, thaw(saved))


class ContainerPiece(Piece):
    kind = "container"

    def __init__(self, key: str, value: Any) -> None:
        super().__init__(key, value)
        # Only these are overwritten in place. A tensor that was put in later may be a view of the data set.
        self._own_arrays = list(_arrays_in(value))

    def read(self) -> Any:
        return self.value

    def misfit(self, saved: Any) -> str | None:
        there, here = type(thaw(saved)).__name__, type(self.value).__name__
        return None if there == here else f"it is a {there} there and a {here} here"

    def restore(self, saved: Any) -> None:
        self._assign(self.value, thaw(saved))

    def _assign(self, present: Any, saved: Any) -> Any:
        """`present`, changed to equal `saved` where it can be, since the user's code may hold on to any part."""
        if any(present is each for each in self._own_arrays):
            fits = isinstance(saved, torch.Tensor | np.ndarray) and (saved.shape, saved.dtype) == (
                present.shape,
                present.dtype,
            )
            return _copy_into(present, saved) if fits else saved
        if type(present) is not type(saved):
            return saved
        if isinstance(present, dict):
            merged = {key: self._assign(present.get(key), item) for key, item in saved.items()}
            present.clear()
            for key, item in merged.items():
                present[key] = item
        elif isinstance(present, list | collections.deque):
            pairs = zip([*present, *[None] * len(saved)], saved, strict=False)
            # A list may hold one inner container twice, so only arrays are matched up by position.
            items = [
                self._assign(old, new) if isinstance(old, torch.Tensor | np.ndarray) else new for old, new in pairs
            ]
            present.clear()
            present.extend(items)
        elif isinstance(present, set):
            present.clear()
            present.update(saved)
        else:
            return saved
        return present


def piece_for(key: str, value: Any) -> Piece:
    if isinstance(value, nn.Module):
        return ModulePiece(key, value)
    if isinstance(value, Optimizer):
        return OptimizerPiece(key, value)
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return Piece(key, value)
    if access := kind_of(value):
        return GeneratorPiece(key, value, access)
    if isinstance(value, torch.Tensor | np.ndarray):
        return TensorPiece(key, value)
    if isinstance(value, dict | list | set | collections.deque):
        return ContainerPiece(key, value)
    raise UsageError(
        f"state[{key!r}] is a {type(value).__qualname__}, which cannot be restored in place. Give something with "
        "state_dict() and load_state_dict(), a tensor or a random generator. Numbers and strings go in a dict that "
        f"the loop reads and writes: state={{'stats': {{{key!r}: ...}}}}."
    )


def _copy_into(present: Any, saved: Any) -> Any:
    with torch.no_grad():
        present[...] = saved.to(present.device) if isinstance(saved, torch.Tensor) else saved
    return present


def _arrays_in(value: Any) -> Iterator[torch.Tensor | np.ndarray]:
    if isinstance(value, torch.Tensor | np.ndarray):
        yield value
    elif isinstance(value, dict | list | collections.deque):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _arrays_in(item)
