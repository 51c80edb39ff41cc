"""What a framework's checkpoint may have in it besides tensors: plain values, and what belongs to the running job."""

import argparse
import codecs
import collections
import configparser
import contextlib
import datetime
import decimal
import enum
import fractions
import functools
import inspect
import logging
import math
import operator
import pathlib
import random
import re
import site
import sys
import sysconfig
import types
import typing
import uuid
import zoneinfo
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.ma
import numpy.random
import torch
from torch import nn

from busrun.state.unpickling import AllowList, Refused, left_out, name_of
from busrun.torch_compat.pickles import FUNCTION_HOLDER, FUNCTION_MODULES, REBUILD_FROM_TYPE, WEIGHTS_ONLY


class _Set:
    """By identity, since a comparison would run code of what is compared."""

    def __init__(self, items: Iterable[object] = ()) -> None:
        self._items = {id(each): each for each in items}

    def add(self, item: object) -> None:
        self._items[id(item)] = item

    def __contains__(self, item: object) -> bool:
        return id(item) in self._items


def _makers_of(*samples: Any) -> list[object]:
    """They are private, and have other names from one release to the next."""
    return [each.__reduce_ex__(2)[0] for each in samples]


_PATHS = (pathlib.Path, pathlib.PosixPath, pathlib.PurePath, pathlib.PurePosixPath, pathlib.PureWindowsPath)
_GENERATOR = numpy.random.default_rng(0)
_ENCODERS = _Set([codecs.encode, bytes, bytearray])
_CLASSES = _Set(
    [
        *(bool, int, float, complex, list, tuple, dict, set, frozenset, range, slice, object, *_PATHS),
        *(collections.OrderedDict, collections.Counter, collections.deque, collections.defaultdict),
        *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
        *(argparse.Namespace, types.SimpleNamespace, decimal.Decimal, fractions.Fraction, uuid.UUID, random.Random),
        *(torch.Generator, nn.UninitializedParameter, nn.UninitializedBuffer, operator.itemgetter),
    ]
)
[_REBUILD_MASKED] = _makers_of(numpy.ma.MaskedArray([0]))
[_BITS_MAKER] = _makers_of(_GENERATOR.bit_generator)
_MAKERS = _Set(
    [
        *_makers_of(np.zeros(0), np.float32(0), numpy.random.RandomState(0), _GENERATOR),
        *_makers_of(_GENERATOR.bit_generator, _GENERATOR.bit_generator.seed_seq),
        *(np.dtype, vars(re)["_compile"], _REBUILD_MASKED),
    ]
)
_NUMPY_CLASSES = (np.ndarray, numpy.random.BitGenerator, numpy.random.SeedSequence)
_VALUES = _Set(
    [
        *(str, bytes, typing.Any, Ellipsis, abs, len, min, max, sum, round, any, all, sorted),
        *filter(inspect.isbuiltin, vars(math).values()),
        *(operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne),
        *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.neg),
        *(torch.relu, torch.tanh, torch.sigmoid, torch.lt, torch.gt, torch.mean, torch.sum),
        # torch's functions are pickled as its attributes, each of which is checked.
        FUNCTION_HOLDER,
    ]
)
_PARSERS = (configparser.ConfigParser, configparser.RawConfigParser)
_INTERPOLATIONS = (configparser.Interpolation, configparser.BasicInterpolation, configparser.ExtendedInterpolation)
_MAPS = (dict, collections.OrderedDict, collections.UserDict, collections.ChainMap)
# They call methods of their attributes as soon as they are read, so the file gives them their data and nothing else.
_FILLED = _Set(
    [
        *(collections.UserDict, collections.UserList, collections.ChainMap),
        *(*_PARSERS, *_INTERPOLATIONS, configparser.SectionProxy, configparser.ConverterMapping),
    ]
)
_GETTERS = _Set(
    [
        configparser.SectionProxy.get,
        *(vars(configparser.RawConfigParser)[name] for name in ("getboolean", "getfloat", "getint")),
    ]
)
_ZONE_MAKER = getattr(zoneinfo.ZoneInfo, "_unpickle", None)
# An attribute may lead to a whole data set, and unlike a hyperparameter need never have been pickled.
_MOST_ATTRIBUTES = 500_000
_TORCHS = _Set(WEIGHTS_ONLY)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType)
_LAYERS = ("torch.nn.modules.", "torch.optim.")
_NEVER_OWN = {"busrun", "torch", "lightning", "pytorch_lightning", *sys.stdlib_module_names}
_INSTALLED = [
    Path(each).resolve() for each in (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
]


class JobTypes(AllowList):
    """It is made before anything is restored, so that a save and a restart go by the same list."""

    def __init__(
        self,
        parts: Iterable[object],
        held: Iterable[object],
        attributes: Iterable[object] = (),
        is_apart: Callable[[object], bool] = lambda _: False,
    ) -> None:
        """The packages of the job's `parts` are its own even if installed. `held` is state as the job has it now.

        `attributes` are what its hooks may add to that. They are not followed into what `is_apart`.
        """
        self.modules = dict(sys.modules)
        self._packages = {_package_of(type(each)) for each in parts}
        self._own: dict[str, bool] = {}
        self._kinds, self._values, self._constructed, self._bound = _Set(), _Set(), _Set(), _Set()
        self._survey(held, lambda _: False, math.inf)
        self._survey(attributes, is_apart, _MOST_ATTRIBUTES)
        for module in [each for name, each in self.modules.items() if self._is_own_module(name)]:
            for each in list(vars(module).values()):
                if issubclass(type(each), type):
                    self._kinds.add(each)

    def may_call(self, function: object, arguments: Sequence[object] | None = None) -> bool:
        if function is type(numpy.ma.masked):
            return not arguments
        if function is _REBUILD_MASKED and arguments is not None:
            # It calls `__new__` of the one class with the other.
            return arguments[0] is numpy.ma.MaskedArray and arguments[1] is np.ndarray
        if function is logging.getLogger:
            return all(type(each) is str for each in arguments or ())
        if function is zoneinfo.ZoneInfo or (inspect.isbuiltin(function) and function == _ZONE_MAKER):
            # The key is the name of a file, or of a package to import.
            return arguments is None or (type(arguments[0]) is str and arguments[0] in _time_zones())
        if _is_numpys(function):
            # Only as an argument of NumPy's own makers. An array's constructor takes any bytes for pointers.
            return arguments is None
        if function in _ENCODERS:
            # Another encoding would be imported by its name.
            return arguments is None or tuple(arguments[1:]) in ((), ("latin1",), ("latin-1",))
        if function is REBUILD_FROM_TYPE:
            # It calls its first argument.
            return arguments is None or (arguments[0] in _TORCHS and inspect.isfunction(arguments[0]))
        if function is functools.partial:
            return arguments is None or (len(arguments) == 1 and self._may_bind(arguments[0]))
        if function is type:
            return arguments is None or (len(arguments) == 1 and arguments[0] is None)
        if isinstance(function, enum.EnumType):
            # With one argument it only looks up a member.
            return arguments is None or len(arguments) == 1
        if function in _TORCHS or _is_declared_safe(function):
            return True
        if function in _MAKERS:
            # NumPy 1 passes a generator's maker the one for its bits.
            return all(not callable(each) or _is_numpys(each) or each is _BITS_MAKER for each in arguments or ())
        return function in _CLASSES or function in self._constructed

    def takes_classes(self, function: object) -> bool:
        return function in _MAKERS

    def may_rebuild(self, kind: object) -> bool:
        if not isinstance(kind, type) or issubclass(kind, type):
            return False
        if kind in _CLASSES or kind in _FILLED or kind in _TORCHS or _is_declared_safe(kind):
            return True
        # A finalizer would act on attributes that the file has chosen, as Popen's and a temporary file's do.
        if hasattr(kind, "__del__") or _is_standard(kind) or _is_numpys(kind):
            return False
        return self._is_own(kind) or _is_torchs_layer(kind) or kind in self._kinds

    def may_hold(self, value: object) -> bool:
        if value in _CLASSES or value in _VALUES or _is_torchs_layer(value) or _is_declared_safe(value):
            return True
        if value in _TORCHS:
            return not (value in _ENCODERS or value is REBUILD_FROM_TYPE)
        if isinstance(value, torch.dtype | enum.EnumType):
            return True
        if isinstance(value, type) and issubclass(value, np.generic):
            return True
        if isinstance(value, (type, *_FUNCTIONS)) and self._is_own(value):
            return True
        return value in self._values and not _is_standard(value)

    def is_sound(self, built: object) -> bool:
        if isinstance(built, functools.partial):
            return self._may_bind(built.func)
        if isinstance(built, np.dtype) and (built.kind == "O" or built.names):
            # Forged flags would have NumPy take the file's bytes for pointers.
            return built.hasobject == np.dtype(built.descr if built.names else built.str).hasobject
        return True

    def is_shared(self, made: object) -> bool:
        return isinstance(made, logging.Logger | zoneinfo.ZoneInfo) or made is numpy.ma.masked

    def is_made_anew(self, method: object) -> bool:
        return method in _GETTERS

    def set_state(self, target: Any, state: Any) -> bool:
        kind = type(target)
        if kind not in _FILLED:
            return False
        try:
            _fill(target, _exactly(state, dict))
        except (KeyError, TypeError) as error:
            raise Refused(f"has a {name_of(kind)} whose state is not on the allow-list ({error!r:.200})") from None
        return True

    def _may_bind(self, function: object) -> bool:
        """A partial is a call with the file's arguments that waits to happen."""
        return (
            function is left_out
            or _is_torchs_layer(function)
            or _is_declared_safe(function)
            or (function in self._bound and self.may_hold(function))
        )

    def _is_own(self, value: object) -> bool:
        return self._is_own_module(getattr(value, "__module__", None) or "")

    def _is_own_module(self, name: str) -> bool:
        if name not in self._own:
            package, module = name.partition(".")[0], self.modules.get(name)
            file = inspect.getattr_static(module, "__file__", None)
            if package in _NEVER_OWN or module is None:
                self._own[name] = False
            elif name in ("__main__", "__mp_main__") or package in self._packages:
                self._own[name] = True
            else:
                self._own[name] = isinstance(file, str) and not _is_installed(Path(file).parent)
        return self._own[name]

    def _survey(self, held: Iterable[object], is_apart: Callable[[object], bool], most: float) -> None:
        """Goes through it as pickle would, but what is nearest first."""
        pending, seen = collections.deque(held), _Set()
        while pending and most > 0:
            value = pending.popleft()
            if value in seen or type(value) in (str, bytes, int, float, bool) or is_apart(value):
                continue
            seen.add(value)
            most -= 1
            if isinstance(value, (type, np.ufunc, *_FUNCTIONS)):
                self._values.add(value)
            elif isinstance(value, torch.Tensor):
                self._values.add(type(value))
            elif type(value) in (dict, list, tuple, set, frozenset):
                pending += _items_of(value)
            elif not _is_numpys(type(value)):
                self._kinds.add(type(value))
                # What cannot be pickled fails the framework's own save.
                with contextlib.suppress(Exception):
                    pending += self._parts_of(value)

    def _parts_of(self, value: Any) -> list[object]:
        if isinstance(value, functools.partial):
            self._bound.add(value.func)
        if isinstance(value, types.MethodType):
            return [value.__self__, value.__func__]
        reduced = value.__reduce_ex__(2)
        if isinstance(reduced, str):
            self._values.add(value)
            return []
        maker, arguments, state, items, pairs = [*reduced, (), (), ()][:5]
        if maker is type(value) and not (_is_standard(maker) or hasattr(maker, "__del__")):
            # Its author has chosen the constructor as the way to load it.
            self._constructed.add(maker)
        return [*(each for each in arguments if each is not type(value)), state, *(items or ()), *(pairs or ())]


def _exactly(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise TypeError(f"it has a {name_of(type(value))}")
    return value


def _fill(target: Any, state: dict[str, Any]) -> None:
    kind = type(target)
    if kind in (collections.UserDict, collections.UserList):
        target.data = _exactly(state["data"], dict if kind is collections.UserDict else list)
    elif kind is collections.ChainMap:
        # Not a defaultdict, whose factory would be called for another map's key.
        target.maps = [_exactly(each, *_MAPS) for each in _exactly(state["maps"], list)]
    elif kind is configparser.SectionProxy:
        parser = _exactly(state["_parser"], *_PARSERS)
        if not vars(parser):
            # Its own state comes after that of its sections.
            parser.__init__()
        target.__init__(parser, _exactly(state["_name"], str))
    elif kind in _PARSERS:
        _fill_parser(target, state)


def _fill_parser(parser: Any, state: dict[str, Any]) -> None:
    def texts(name: str) -> list[str]:
        return [_exactly(each, str) for each in _exactly(state[name], tuple)]

    def options(section: object) -> dict[str, Any]:
        return dict(_exactly(section, dict, collections.OrderedDict))

    prefixes = {
        name: texts(f"_{name}") for name in ("comment_prefixes", "inline_comment_prefixes") if f"_{name}" in state
    }
    parser.__init__(
        delimiters=texts("_delimiters"),
        default_section=_exactly(state["default_section"], str),
        interpolation=_exactly(state["_interpolation"], *_INTERPOLATIONS),
        **{name: _exactly(state[f"_{name}"], bool) for name in ("strict", "allow_no_value", "empty_lines_in_values")},
        **prefixes,
    )
    if "optionxform" in state:
        if state["optionxform"] is not str:
            raise TypeError("its optionxform is not str")
        parser.optionxform = str
    parser._defaults.update(options(state["_defaults"]))
    for name, section in options(state["_sections"]).items():
        parser.add_section(_exactly(name, str))
        parser._sections[name].update(options(section))


@functools.cache
def _time_zones() -> set[str]:
    return zoneinfo.available_timezones()


def _items_of(container: Any) -> list[object]:
    return [*container, *(container.values() if isinstance(container, dict) else ())]


@functools.cache
def _is_installed(folder: Path) -> bool:
    place = folder.resolve()
    return any(map(place.is_relative_to, _INSTALLED)) or bool({"site-packages", "dist-packages"} & set(place.parts))


def _package_of(value: object) -> str:
    return str(getattr(value, "__module__", None) or "builtins").partition(".")[0]


def _is_standard(value: object) -> bool:
    return _package_of(value) in sys.stdlib_module_names and not isinstance(value, np.ufunc)


def _is_numpys(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, _NUMPY_CLASSES) and _package_of(kind) == "numpy"


def _is_torchs_layer(value: object) -> bool:
    """Or one of its losses, optimizers, schedulers or activations. All they do is compute."""
    if isinstance(value, type):
        bases = nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler
        return issubclass(value, bases) and value.__module__.startswith(_LAYERS)
    if not isinstance(value, _FUNCTIONS) or value.__name__.startswith("_"):
        return False
    is_computing = value.__module__ in FUNCTION_MODULES
    return is_computing and vars(nn.functional).get(value.__name__) is value


def _is_declared_safe(value: object) -> bool:
    declared = torch.serialization.get_safe_globals()
    return any(value is (each[0] if isinstance(each, tuple) else each) for each in declared)
