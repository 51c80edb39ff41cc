"""How an optimizer is saved and restored in place."""

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from busrun.state.plain import TAG, freeze, thaw
from busrun.state.shards import laid_out
from busrun.state.staging import Staging
from busrun.state.state_adapters import StateAdapter
from busrun.torch_compat.objects import HAS_STEPPED

NamedParameters = Callable[[], Mapping[str, torch.Tensor]]


def state_of_removed(optimizer: Optimizer) -> list[torch.Tensor]:
    """The parameters that it has state for, though their group was taken out."""
    grouped = {id(each) for group in optimizer.param_groups for each in group["params"]}
    return [each for each in optimizer.state if isinstance(each, torch.Tensor) and id(each) not in grouped]


class OptimizerAdapter(StateAdapter):
    kind = "optimizer"

    def __init__(self, key: str, value: Optimizer, named_parameters: NamedParameters) -> None:
        # Accelerate's wrapper is an Optimizer by type only: hooks and state are those of the one inside.
        inner = getattr(value, "optimizer", None)
        super().__init__(key, inner if isinstance(inner, Optimizer) and "defaults" not in vars(value) else value)
        self.wrapper = value
        self._named_parameters = named_parameters
        self._first_groups = len(self.value.param_groups)
        self._first_tensors = dict(self._tensor_settings())
        self.has_used_gradients = True
        """False while gradients wait for an update: a loop that accumulates by itself makes them state."""

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.value.param_groups for parameter in group["params"]]

    def _tensor_settings(self) -> Iterator[tuple[tuple[int, str], torch.Tensor]]:
        """Such as a rate that a captured CUDA graph reads by its address."""
        for index, group in enumerate(self.value.param_groups):
            yield from (((index, name), each) for name, each in group.items() if isinstance(each, torch.Tensor))

    def read(self) -> Any:
        # torch fails on state whose parameters are in no group.
        removed = {each: self.value.state.pop(each) for each in state_of_removed(self.value)}
        try:
            return self.value.state_dict()
        finally:
            self.value.state.update(removed)

    def capture(self, staging: Staging) -> Any:
        staging.note_optimized(self.parameters())
        gradients = [
            each.grad if each.grad is None or not self.has_used_gradients else "used" for each in self.parameters()
        ]
        # A script that unfreezes layers adds groups on its way, and would not do so again after a restart.
        added = self.value.param_groups[self._first_groups :]
        names = {id(each): name for name, each in self._named_parameters().items()} if added else {}
        saved = {
            "state_dict": self.read(),
            "gradients": gradients,
            "type": type(self.value).__name__,
            "has_stepped": HAS_STEPPED in vars(self.value),
            # A tensor that the script has put in the place of the first may be anyone's, and is not written over.
            "kept_tensors": [key for key, each in self._tensor_settings() if each is self._first_tensors.get(key)],
            "added_groups": [[names.get(id(each)) for each in group["params"]] for group in added],
        }
        return freeze(saved, self.path, staging.copy)

    def misfit(self, saved: Any) -> str | None:
        def describe(name: str, groups: Any) -> str:
            return f"{name} with groups of {[len(group['params']) for group in groups]} parameters"

        there = describe(saved["type"], thaw(saved["state_dict"]["param_groups"]))
        here = describe(type(self.value).__name__, self._groups_for(saved))
        return None if there == here else f"{there} there, {here} here"

    def keep_groups(self, count: int) -> None:
        """Drop the later groups, so that code which adds them can run again."""
        for group in self.value.param_groups[count:]:
            for parameter in group["params"]:
                self.value.state.pop(parameter, None)
                parameter.grad = None
        del self.value.param_groups[count:]

    def _groups_for(self, saved: Any) -> list[dict[str, Any]]:
        present, named = self.value.param_groups, self._named_parameters()
        count = len(saved["state_dict"]["param_groups"])
        if count <= len(present):
            return list(present[: max(count, self._first_groups)])
        missing = saved["added_groups"][len(present) - count :]
        return [*present, *({"params": [named[name] for name in names if name in named]} for names in missing)]

    def _thaw_in_place(self, frozen: Any) -> Any:
        """With the present tensors filled where they fit, so that the state is not there twice."""
        states = frozen.get("state") if type(frozen) is dict else None
        if type(states) is not dict or TAG in states or not _has_plain_loading(self.value):
            return thaw(frozen)
        parameters = self.parameters()
        present = [self.value.state.get(each, {}) for each in parameters]
        held = [*parameters, *(each.grad for each in parameters), *(item for own in present for item in own.values())]
        users = collections.Counter(map(_storage_of, held))
        homes: dict[int, list[torch.Tensor]] = {}
        for index, (parameter, own) in enumerate(zip(parameters, present, strict=True)):
            for name, value in states.get(index, {}).items():
                home = own.get(name)
                if _fits(value, home, parameter) and users[_storage_of(home)] == 1:
                    homes.setdefault(id(value), []).append(home)

        def take(tensor: torch.Tensor) -> torch.Tensor:
            return homes[id(tensor)].pop(0).copy_(tensor) if homes.get(id(tensor)) else tensor.clone()

        return {key: thaw(item, take) if key == "state" else thaw(item) for key, item in frozen.items()}

    def restore(self, saved: Any) -> None:
        wanted = self._groups_for(saved)
        self.keep_groups(len(wanted))
        self.value.param_groups[:] = wanted
        optimizer, parameters, groups = self.value, self.parameters(), list(self.value.param_groups)
        state_dict = self._thaw_in_place(saved["state_dict"])
        states = state_dict["state"]
        flat = {
            (index, name): value for index in range(len(parameters)) for name, value in states.get(index, {}).items()
        }
        for (index, name), value in laid_out(flat, {key: parameters[key[0]] for key in flat}).items():
            states[index][name] = value
        optimizer.load_state_dict(state_dict)
        if saved.get("has_stepped"):
            setattr(optimizer, HAS_STEPPED, True)
        # The user's code may hold on to a group.
        for group, loaded in zip(groups, optimizer.param_groups, strict=True):
            group.update(loaded)
        optimizer.param_groups[:] = groups
        for index, name in saved.get("kept_tensors", ()):
            home = self._first_tensors.get((index, name))
            if home is not None and _is_alike(groups[index].get(name), home):
                groups[index][name] = home.copy_(groups[index][name])
        # Loading casts state to its parameter's dtype, which would round the fp32 moments of bf16 weights.
        for index, parameter in enumerate(parameters):
            for name, value in state_dict["state"].get(index, {}).items():
                cast = optimizer.state[parameter].get(name)
                if isinstance(value, torch.Tensor) and isinstance(cast, torch.Tensor) and cast.dtype != value.dtype:
                    optimizer.state[parameter][name] = value.to(cast.device)

        gradients = laid_out(dict(enumerate(saved["gradients"])), dict(enumerate(parameters))).values()
        self.has_used_gradients = not any(isinstance(each, torch.Tensor) for each in gradients)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if parameter.grad is not None and _fits(gradient, parameter.grad, parameter):
                parameter.grad.copy_(gradient)
            elif isinstance(gradient, torch.Tensor):
                parameter.grad = gradient.to(parameter, copy=True)
            elif gradient is None or parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = None
            else:
                parameter.grad.zero_()


def _has_plain_loading(optimizer: Optimizer) -> bool:
    """Another may number its state in its own way, or read the old one as it loads."""
    kind = type(optimizer)
    return kind.state_dict is Optimizer.state_dict and kind.load_state_dict is Optimizer.load_state_dict


def _storage_of(value: Any) -> int | None:
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        return None
    return int(value.untyped_storage().data_ptr())


def _fits(saved: Any, home: Any, parameter: torch.Tensor) -> bool:
    return _is_alike(saved, home) and home.device == parameter.device


def _is_alike(saved: Any, home: Any) -> bool:
    return (
        all(type(each) is torch.Tensor and each.layout == torch.strided for each in (saved, home))
        and (saved.shape, saved.dtype, saved.stride()) == (home.shape, home.dtype, home.stride())
        and not (home.requires_grad or home.is_inference() or home.is_quantized)
    )
