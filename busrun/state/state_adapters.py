"""How each kind of thing in `state=` is saved, and restored in place."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from busrun.state import modules
from busrun.state.plain import TAG, freeze, thaw
from busrun.state.randomness import Kind
from busrun.state.staging import Staging
from busrun.state.wrapped import WRAPPED


class StateAdapter:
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


class ModuleAdapter(StateAdapter):
    kind = "module"
    pinned_modes: dict[str, bool] | None = None
    """Saved in place of the present ones."""

    def modes(self) -> dict[str, bool]:
        return {key: each.training for key, each in modules.submodules_of(self.value).items()}

    def read(self) -> Any:
        return modules.weights_of(self.value)

    def capture(self, staging: Staging) -> Any:
        parameters = modules.parameters_of(self.value)
        staging.note_parameters(parameters.values())
        # A loop that unfreezes a layer in one epoch does not do so again after a restart in a later one.
        return {
            "weights": staging.copy_weights(self.read(), self.path),
            "training": self.pinned_modes or self.modes(),
            "requires_grad": {key: each.requires_grad for key, each in parameters.items()},
            **({"peft": adapter.as_dict()} if (adapter := modules.peft_adapter_of(self.value)) else {}),
        }

    def misfit(self, saved: Any) -> str | None:
        if modules.has_flat_shards(self.value):
            # One rank may ask this alone. Loading, which all do, has the same check.
            return None
        weights = {key: _uncopied(each) if _is_wrapped(each) else each for key, each in saved["weights"].items()}
        return modules.misfit(self.value, weights)

    def restore(self, saved: Any) -> None:
        weights = {
            key: each if isinstance(each, torch.Tensor) else thaw(each) for key, each in saved["weights"].items()
        }
        modules.load_weights(self.value, weights)
        for key, submodule in modules.submodules_of(self.value).items():
            submodule.training = saved["training"].get(key, submodule.training)
        for key, parameter in modules.parameters_of(self.value).items():
            parameter.requires_grad_(saved["requires_grad"].get(key, parameter.requires_grad))


class GeneratorAdapter(StateAdapter):
    kind = "generator"

    def __init__(self, key: str, value: Any, access: Kind) -> None:
        super().__init__(key, value)
        self._access = access

    def read(self) -> Any:
        return self._access.get(self.value)

    def restore(self, saved: Any) -> None:
        self._access.set(self.value, thaw(saved))


class TensorAdapter(StateAdapter):
    kind = "tensor"

    def read(self) -> Any:
        return self.value

    def misfit(self, saved: Any) -> str | None:
        shape = saved["shape"] if isinstance(saved, dict) and saved[TAG] == "numpy" else _uncopied(saved).shape
        there, here = list(shape), list(self.value.shape)
        return None if there == here else f"its shape is {there} there and {here} here"

    def restore(self, saved: Any) -> None:
        _copy_into(self.value, _uncopied(saved))


class ContainerAdapter(StateAdapter):
    kind = "container"

    def __init__(self, key: str, value: Any) -> None:
        super().__init__(key, value)
        # Only these are overwritten in place. A tensor that was put in later may be a view of the data set.
        self._own_arrays = list(_arrays_in(value))

    def read(self) -> Any:
        return self.value

    def misfit(self, saved: Any) -> str | None:
        there, here = type(_uncopied(saved)).__name__, type(self.value).__name__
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


def _is_wrapped(saved: Any) -> bool:
    return isinstance(saved, dict) and saved.get(TAG) == WRAPPED


def _uncopied(saved: Any) -> Any:
    """Its tensors are the checkpoint's own, and only to be read."""
    return thaw(saved, lambda tensor: tensor)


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
