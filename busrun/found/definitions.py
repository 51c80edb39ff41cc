"""The classes and functions that a checkpoint may name. It gets no others, and nothing is imported for it."""

import argparse
import collections
import enum
import functools
import inspect
import logging
import sys
import types
from typing import Any

import torch
from torch import nn

from busrun.found.bytecode import codes_in
from busrun.found.kinds import COMPOSED, Kind, Sorter, is_python_class, name_of
from busrun.found.snapshot import Snapshot
from busrun.torch_compat.loaders import COLLATING
from busrun.torch_compat.pickles import NATIVE_FUNCTIONS

_PLAIN = (
    *(int, float, str, bool, list, dict, set, frozenset, tuple, collections.deque, collections.OrderedDict),
    *(
        collections.defaultdict,
        collections.Counter,
        collections.ChainMap,
        types.SimpleNamespace,
        argparse.Namespace,
        logging.LogRecord,
        *COMPOSED,
    ),
    *(torch.Tensor, nn.Parameter, torch.relu, torch.tanh, torch.sigmoid),
)
# All that these do is compute, or deal out indices.
_TORCHS = tuple(
    f"torch.{each}."
    for each in (
        *("nn.modules", "nn.utils", "optim", "amp.grad_scaler", "distributions", "ao", "return_types"),
        *("utils.hooks", "utils.data.dataloader", "utils.data.dataset", "utils.data.sampler", "utils.data.distributed"),
    )
)
_COMPUTING = ("torch.nn.functional.", f"{NATIVE_FUNCTIONS}.", f"{COLLATING}.", "torch.optim.swa_utils.")
_PARTS_OF_TRAINING = (nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)

Code = tuple[types.CodeType, dict[str, Any]]


class Definitions:
    def __init__(self, sorter: Sorter) -> None:
        self._sorter = sorter
        self._met: dict[str, Any] = {name_of(each): each for each in _PLAIN}
        self._codes: dict[str, Code] = {}
        self._names: dict[types.CodeType, str] = {}
        self._packages: set[str] = set()

    def meet(self, snapshot: Snapshot, is_start: bool) -> None:
        """What the script has at its start, a restarted one has too. Its own code is there at any time."""
        for code, namespace in snapshot.codes.items():
            if code not in self._names:
                self._note(code, namespace)
        if not is_start:
            return
        found = {
            type(node.value) for node in snapshot.nodes.values() if node.kind in (Kind.OBJECT, Kind.DICT, Kind.TUPLE)
        }
        named = [node.value for node in snapshot.nodes.values() if node.kind is Kind.NAMED]
        # Of two with one name, that in use wins. A dataclass with slots still refers to its first form.
        for each in (*reversed(named), *found):
            if isinstance(each, types.ModuleType):
                self._packages.add(_package(vars(each).get("__name__")))
            elif (
                isinstance(each, type | types.FunctionType) and _package(each.__module__) not in sys.stdlib_module_names
            ):
                self._met[name_of(each)] = each
                self._packages.add(_package(each.__module__))

    def find(self, name: str) -> Any:
        """None if it is not there, or not allowed."""
        if name in self._met:
            return self._met[name]
        module, _, path = name.partition(":")
        found = functools.reduce(
            lambda at, part: inspect.getattr_static(at, part, None), path.split("."), sys.modules.get(module)
        )
        if isinstance(found, staticmethod) and isinstance(function := found.__func__, types.FunctionType):
            owner = self.find(name.rpartition(".")[0]) if name_of(function) == name else None
            is_allowed = owner and (
                self._sorter.is_own(owner) or issubclass(owner, torch.optim.lr_scheduler.LRScheduler)
            )
            return function if is_allowed else None
        if not isinstance(found, type | types.FunctionType | types.BuiltinFunctionType) or name_of(found) != name:
            return None
        if self._sorter.is_own_module(module) or f"{module}.".startswith(
            _TORCHS if isinstance(found, type) else _COMPUTING
        ):
            return found
        is_of_training = isinstance(found, type) and issubclass(found, (*_PARTS_OF_TRAINING, enum.Enum))
        return found if is_of_training and _package(module) in self._packages - {"torch"} else None

    def can_make(self, kind: Any) -> bool:
        """A finalizer would act on attributes that a file has chosen."""
        if not isinstance(kind, type) or hasattr(kind, "__del__") or self.find(name_of(kind)) is not kind:
            return False
        if self._sorter.logger_under(kind):
            return False
        return (
            all(is_python_class(base) or base in _PLAIN for base in kind.__mro__)
            or kind.__module__ == "torch.return_types"
        )

    def own_names(self) -> frozenset[str]:
        """Of the script's functions and methods."""
        return frozenset(code.co_name for code in self._names)

    def name_of_code(self, code: types.CodeType, module: object) -> str:
        return self._names.get(code) or f"{module}:{code.co_qualname}"

    def find_code(self, name: str) -> Code | None:
        if name in self._codes:
            return self._codes[name]
        # A sampler's or a data set's generator, of a library's.
        owner, _, method = name.rpartition(".")
        function = (
            inspect.getattr_static(self.find(owner), method, None) if method.lstrip("_").startswith("iter") else None
        )
        return (function.__code__, function.__globals__) if isinstance(function, types.FunctionType) else None

    def _note(self, outer: types.CodeType, namespace: dict[str, Any]) -> None:
        for code in codes_in(outer):
            # Lambdas and generator expressions have no names of their own.
            name = f"{namespace.get('__name__')}:{code.co_qualname}"
            name += f"@{code.co_firstlineno}:{_column_of(code)}" if code.co_name.startswith("<") else ""
            self._codes[name], self._names[code] = (code, namespace), name


def _column_of(code: types.CodeType) -> int:
    return max((column or 0 for _, _, column, _ in code.co_positions()), default=0)


def _package(module: object) -> str:
    return str(module).partition(".")[0]
