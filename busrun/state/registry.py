"""Everything that the user registered with `state=`."""

import collections
import functools
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from busrun.protocol.errors import UsageError
from busrun.protocol.names import model_key
from busrun.state.modules import canonical, has_flat_shards, has_shards, parameters_of, unwrap
from busrun.state.optimizers import NamedParameters, OptimizerAdapter
from busrun.state.randomness import Generators, kind_of
from busrun.state.staging import Staging
from busrun.state.state_adapters import ContainerAdapter, GeneratorAdapter, ModuleAdapter, StateAdapter, TensorAdapter

NATIVE = "native"
"""The kind of a piece that a checkpoint leaves to found state or, in the first release, to its framework's files."""


class Registry:
    def __init__(self, state: Mapping[str, Any], is_found: bool = False) -> None:
        """It `is_found` if the script has named nothing, and busrun has chosen its modules and optimizers."""
        if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
            raise UsageError(
                f"state= takes a dict with string keys, such as {{'model': model, 'optimizer': optimizer}}, "
                f"not a {type(state).__name__}."
            )
        self.modules: dict[str, nn.Module] = {key: each for key, each in state.items() if isinstance(each, nn.Module)}
        self.is_found = is_found
        self._named_parameters = named_parameters = functools.partial(_named_parameters, self.modules)
        self.pieces = {
            key: _piece_for(key, value, named_parameters) for key, value in state.items() if value is not None
        }
        pieces = self.pieces.items()
        self.optimizers = {key: each for key, each in pieces if isinstance(each, OptimizerAdapter)}
        self.generators = Generators({key: each.value for key, each in pieces if isinstance(each, GeneratorAdapter)})
        # Accelerate's wrapper keeps the real one in `scheduler`.
        self.schedulers = {
            key: each.value
            for key, each in pieces
            if isinstance(getattr(each.value, "scheduler", each.value), LRScheduler)
        }

        self.first_layouts: dict[str, str] = {}
        """Of modules and optimizers, as the script made them. The loop may give them other layers and groups."""

    def note_layouts(self) -> None:
        self.first_layouts = {key: _layout_of(self.pieces[key].value) for key in (*self.modules, *self.optimizers)}

    def replace(self, key: str, value: object) -> None:
        """With another of its kind, which the script has put in its place."""
        if any(value is each.value or value is getattr(each, "wrapper", None) for each in self.pieces.values()):
            return
        if key in self.modules and isinstance(value, nn.Module):
            self.modules[key], self.pieces[key] = value, ModuleAdapter(key, value)
        elif key in self.optimizers and isinstance(value, Optimizer):
            self.pieces[key] = self.optimizers[key] = OptimizerAdapter(key, value, self._named_parameters)

    def model(self) -> nn.Module:
        return self.modules[model_key(list(self.modules))]

    def is_sharded(self) -> bool:
        return any(map(has_shards, self.modules.values()))

    def has_flat_shards(self) -> bool:
        return any(map(has_flat_shards, self.modules.values()))

    def devices(self) -> list[str]:
        """The GPUs that its modules are on, in the order of their parameters."""
        parameters = (each for module in self.modules.values() for each in module.parameters())
        return list(dict.fromkeys(str(each.device) for each in parameters if not (each.is_cpu or each.is_meta)))

    def holds(self, value: object) -> bool:
        return any(piece.value is value for piece in self.pieces.values())

    def capture(self, staging: Staging, leaving_out: Container[str] = ()) -> dict[str, Any]:
        return {
            key: {"kind": NATIVE} if key in leaving_out else {"kind": piece.kind, "saved": piece.capture(staging)}
            for key, piece in self.pieces.items()
        }

    def misfits(self, saved: Mapping[str, Any], first_layouts: Mapping[str, str] | None = None) -> list[str]:
        """Why pieces that are both saved and registered cannot be restored.

        Not those that began with the same layout in that run as in this one: found state gives them their later one.
        """
        alike = {key for key, layout in (first_layouts or {}).items() if self.first_layouts.get(key) == layout}
        return [f"{self.pieces[key].path}: {why}" for key, why in self._misfits(saved).items() if key not in alike]

    def restore(self, saved: Mapping[str, Any], only_what_fits: bool = False) -> None:
        misfits = self._misfits(saved) if only_what_fits else ()
        # Modules first: an optimizer's state takes its shape and device from their parameters.
        for key in sorted(self.pieces, key=lambda key: key not in self.modules):
            # An optimizer's parameters may have the old shapes of a module that does not fit.
            is_left = key in misfits or (misfits and key in self.optimizers)
            if key in saved and saved[key]["kind"] != NATIVE and not is_left:
                self.pieces[key].restore(saved[key]["saved"])

    def _misfits(self, saved: Mapping[str, Any]) -> dict[str, str]:
        problems = {}
        for key, piece in self.pieces.items():
            if key in saved and saved[key]["kind"] != NATIVE:
                kind = saved[key]["kind"]
                problems[key] = (
                    piece.misfit(saved[key]["saved"]) if kind == piece.kind else f"{kind} there, {piece.kind} here"
                )
        return {key: problem for key, problem in problems.items() if problem}


def _layout_of(value: nn.Module | Optimizer) -> str:
    if isinstance(value, Optimizer):
        return f"{type(value).__name__} {[len(group['params']) for group in value.param_groups]}"
    tensors = (*parameters_of(value).items(), *((canonical(key), each) for key, each in unwrap(value).named_buffers()))
    shapes = [(key, None if nn.parameter.is_lazy(each) else tuple(each.shape)) for key, each in tensors]
    return xxhash.xxh3_64_hexdigest(repr(shapes).encode())


def _named_parameters(modules: Mapping[str, nn.Module]) -> dict[str, torch.Tensor]:
    return {f"{key}.{name}": each for key, module in modules.items() for name, each in parameters_of(module).items()}


def _piece_for(key: str, value: Any, named_parameters: NamedParameters) -> StateAdapter:
    if isinstance(value, nn.Module):
        return ModuleAdapter(key, value)
    if hasattr(value, "consolidate_state_dict"):
        raise UsageError(
            f"state[{key!r}] is a {type(value).__name__}, whose state busrun cannot save. "
            "Use a plain optimizer, with fully_shard if its state has to be sharded."
        )
    if isinstance(value, Optimizer):
        return OptimizerAdapter(key, value, named_parameters)
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return StateAdapter(key, value)
    if access := kind_of(value):
        return GeneratorAdapter(key, value, access)
    if isinstance(value, torch.Tensor | np.ndarray):
        return TensorAdapter(key, value)
    if isinstance(value, dict | list | set | collections.deque):
        return ContainerAdapter(key, value)
    raise UsageError(
        f"state[{key!r}] is a {type(value).__qualname__}, which cannot be restored in place. Give something with "
        "state_dict() and load_state_dict(), a tensor or a random generator. Or leave it out: busrun finds the "
        "loop's variables by itself."
    )
