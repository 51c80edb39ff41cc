"""Everything that the user registered with `state=`."""

import collections
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from busrun.protocol.errors import UsageError
from busrun.protocol.names import model_key
from busrun.state.modules import parameters_of
from busrun.state.optimizers import NamedParameters, OptimizerAdapter
from busrun.state.randomness import Generators, kind_of
from busrun.state.shards import is_sharded
from busrun.state.staging import Staging
from busrun.state.state_adapters import ContainerAdapter, GeneratorAdapter, ModuleAdapter, StateAdapter, TensorAdapter

NATIVE = "native"


class Registry:
    def __init__(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
            raise UsageError(
                f"state= takes a dict with string keys, such as {{'model': model, 'optimizer': optimizer}}, "
                f"not a {type(state).__name__}."
            )
        self.modules: dict[str, nn.Module] = {key: each for key, each in state.items() if isinstance(each, nn.Module)}
        named_parameters = functools.partial(_named_parameters, self.modules)
        self.pieces = {
            key: _piece_for(key, value, named_parameters) for key, value in state.items() if value is not None
        }
        self.saved_natively: set[str] = set()
        """The keys that a framework's own checkpoint holds, and busrun's leaves out."""
        pieces = self.pieces.items()
        self.optimizers = {key: each for key, each in pieces if isinstance(each, OptimizerAdapter)}
        self.generators = Generators({key: each.value for key, each in pieces if isinstance(each, GeneratorAdapter)})
        # Accelerate's wrapper keeps the real one in `scheduler`.
        self.schedulers = {
            key: each.value
            for key, each in pieces
            if isinstance(getattr(each.value, "scheduler", each.value), LRScheduler)
        }

    def model(self) -> nn.Module:
        return self.modules[model_key(list(self.modules))]

    def is_sharded(self) -> bool:
        return any(is_sharded(each) for module in self.modules.values() for each in module.parameters())

    def holds(self, value: object) -> bool:
        return any(piece.value is value for piece in self.pieces.values())

    def capture(self, staging: Staging) -> dict[str, Any]:
        return {
            key: {"kind": NATIVE}
            if key in self.saved_natively
            else {"kind": piece.kind, "saved": piece.capture(staging)}
            for key, piece in self.pieces.items()
        }

    def misfits(self, saved: Mapping[str, Any]) -> list[str]:
        """Why pieces that are both saved and registered cannot be restored."""
        problems = []
        for key, piece in self.pieces.items():
            if key in saved and saved[key]["kind"] != NATIVE:
                kind = saved[key]["kind"]
                problem = (
                    piece.misfit(saved[key]["saved"]) if kind == piece.kind else f"{kind} there, {piece.kind} here"
                )
                problems += [f"{piece.path}: {problem}"] if problem else []
        return problems

    def restore(self, saved: Mapping[str, Any]) -> None:
        # Modules first: an optimizer's state takes its shape and device from their parameters.
        for key in sorted(self.pieces, key=lambda key: key not in self.modules):
            if key in saved and saved[key]["kind"] != NATIVE:
                self.pieces[key].restore(saved[key]["saved"])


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
        "state_dict() and load_state_dict(), a tensor or a random generator. Numbers and strings go in a dict that "
        f"the loop reads and writes: state={{'stats': {{{key!r}: ...}}}}."
    )
