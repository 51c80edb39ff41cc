"""What to do with an object, by its type alone: no code of the object's runs for this."""

import argparse
import array
import collections
import enum
import functools
import io
import itertools
import logging
import queue
import random
import site
import socket
import sys
import sysconfig
import threading
import types
import typing
import weakref
from collections.abc import Container, Iterator
from concurrent.futures import Future
from multiprocessing.sharedctypes import SynchronizedBase
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from busrun.found.borders import Borders, names_of_base
from busrun.found.interpreter import RangeIterator
from busrun.found.values import spelling_of
from busrun.protocol.model import SCALARS
from busrun.torch_compat.loader_iterators import ANY_LOADER_ITERATOR, LOADER_ITERATORS
from busrun.torch_compat.objects import COMPILER


class Kind(enum.StrEnum):
    """These are stored."""

    VALUE = enum.auto()
    SCOPE = enum.auto()
    """A frame's variables, a module's globals, or a class's attributes."""
    OBJECT = enum.auto()
    DICT = enum.auto()
    LIST = enum.auto()
    """Or a deque or a set."""
    TUPLE = enum.auto()
    """Or anything else that is made from its parts once and for all."""
    ARRAY = enum.auto()
    RANDOM = enum.auto()
    FUNCTION = enum.auto()
    CELL = enum.auto()
    NAMED = enum.auto()
    """A class, a library's function, a Python module, or a member of an enum."""
    GENERATOR = enum.auto()
    ITERATOR = enum.auto()
    """One of Python's own."""
    LOADER = enum.auto()
    """A DataLoader's iterator."""
    FILE = enum.auto()
    MAPPED = enum.auto()
    """An array that stays in its file."""
    PROCESS = enum.auto()
    """It belongs to the process, as a logger does, and is neither saved nor missed."""
    SEALED = enum.auto()
    """It is not entered, since it is taken not to change. A new one is missed."""
    OPAQUE = enum.auto()
    """It may well change, and busrun cannot see how."""


ITERATORS = (Kind.GENERATOR, Kind.ITERATOR, Kind.LOADER, Kind.FILE)
SEQUENCE_ITERATORS = frozenset(map(type, (iter([]), iter(()), iter(""), iter("é"), iter(np.zeros(0)), reversed([]))))
TABLE_ITERATORS = frozenset(map(type, (iter({}), iter({}.values()), iter({}.items()), iter(set()))))
WRAPPERS: dict[str, type] = {
    each.__name__: each
    for each in (
        *(enumerate, zip, map, filter, RangeIterator),
        *(itertools.count, itertools.repeat, itertools.islice, itertools.cycle, itertools.chain),
    )
}
COMPOSED = (types.MethodType, functools.partial, weakref.ref, slice, staticmethod, classmethod, property)

_OF_THE_PROCESS = (
    *("logging", "threading", "_thread", "multiprocessing", "concurrent", "asyncio", "subprocess"),
    *("contextlib", "tempfile", "os", "signal", "warnings", "csv", "_csv", "cProfile", "_lsprof", "typing", "weakref"),
    *("tqdm", "rich", "loguru", "matplotlib", "IPython", "_pytest", "psutil", "zmq", "busrun", "pygame", "filelock"),
    *("wandb", "mlflow", "tensorboard", "tensorboardX", "comet_ml", "neptune", "clearml", "aim", "optuna", "visdom"),
    *("torch.utils.tensorboard", "torch.profiler", "torch.autograd", "torch.distributed", "torch.cuda.streams"),
    *("torch.cuda.graphs", "torch.cpu", COMPILER, "torch.amp.autocast_mode"),
    *("accelerate.state", "accelerate.tracking"),
)
_LOGGERS = ("logging.", "torch.utils.tensorboard.", "tensorboardX.", "accelerate.tracking.")
"""What a class of the script's adds to one of these is the script's."""
_SEALED = (
    *("pandas", "pyarrow", "polars", "datasets.arrow_dataset.Dataset"),
    *("PIL", "h5py", "lmdb", "cv2", "pycocotools"),
    *("tokenizers", "tiktoken", "sentencepiece", "transformers.tokenization_utils_base", "spacy", "regex"),
)
_PLAIN_STANDARD = (
    *(types.SimpleNamespace, argparse.Namespace),
    *(collections.UserDict, collections.UserList, collections.ChainMap),
)
_STANDARD_WITH_STATE = (
    *("sqlite3", "shelve", "dbm", "gdbm", "mmap", "ctypes", "http", "ssl", "pickle", "zlib", "bz2", "lzma"),
    *("hashlib", "hmac", "md5", "sha1", "sha2", "sha256", "sha512", "sha3", "blake2"),
)
_HEAP_TYPE = 1 << 9
_FRAMEWORKS = ("torch", "transformers", "accelerate", "lightning", "pytorch_lightning", "ignite", "monai")
_LIBRARY_FOLDERS = tuple(
    f"{each}/" for each in (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
)
_OWN_FOLDER = f"{Path(__file__).parents[1]}/"
_BY_BASE: tuple[tuple[typing.Any, Kind], ...] = (
    ((torch.Tensor, np.memmap, bytearray, array.array), Kind.ARRAY),
    ((torch.device, random.SystemRandom, argparse.ArgumentParser), Kind.PROCESS),
    ((torch.Generator, random.Random, np.random.RandomState, np.random.Generator), Kind.RANDOM),
    ((type, enum.Enum, types.ModuleType, types.BuiltinFunctionType, np.ufunc), Kind.NAMED),
    (type(functools.cache(len)), Kind.NAMED),
    (types.FunctionType, Kind.FUNCTION),
    (types.CellType, Kind.CELL),
    (types.GeneratorType, Kind.GENERATOR),
    (io.IOBase, Kind.FILE),
    ((socket.socket, queue.Queue, queue.SimpleQueue, Future, SynchronizedBase), Kind.OPAQUE),
    ((nn.Module, torch.optim.Optimizer, threading.local, logging.LogRecord), Kind.OBJECT),
)
_CONTAINERS = ((dict, Kind.DICT), ((list, collections.deque, set), Kind.LIST), ((tuple, frozenset), Kind.TUPLE))


class Sorter:
    """Tells the script's own code from its libraries', and remembers each type's kind."""

    def __init__(self, borders: Borders | None = None) -> None:
        self.kinds: dict[type, Kind] = dict.fromkeys(SCALARS, Kind.VALUE)
        self.hidden: dict[type, Container[str] | None] = {}
        """For each type that has been sorted, the attributes that are its framework's."""
        self.borders = borders or Borders()
        self._own_folders: tuple[str, ...] = ()
        self._own_bases: dict[type, list[type]] = {}

    def adopt(self, module_name: str) -> None:
        """The package that trains is the user's, also if it is installed."""
        package = sys.modules.get(module_name.partition(".")[0])
        file = vars(package).get("__file__") if package else None
        if isinstance(file, str) and not is_busruns(file):
            self._own_folders += (f"{Path(file).parent}/" if file.endswith("__init__.py") else file,)

    def is_own_file(self, file: str) -> bool:
        return file.startswith(self._own_folders) or not _is_librarys(file)

    def is_own_module(self, name: object) -> bool:
        module = sys.modules.get(name) if isinstance(name, str) else None
        if module is None or name == "__main__":
            # A notebook, or code that was run with `exec` or `runpy`.
            return name not in sys.stdlib_module_names and not str(name).startswith(("torch.", "pybind11"))
        file = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
        return isinstance(file, str) and self.is_own_file(file)

    def is_own(self, kind: type) -> bool:
        return is_python_class(kind) and self.is_own_module(kind.__module__)

    def own_bases(self, kind: type) -> list[type]:
        if kind not in self._own_bases:
            self._own_bases[kind] = [base for base in kind.__mro__ if self.is_own(base)]
        return self._own_bases[kind]

    def kind_of(self, value: object) -> Kind:
        return self.kinds.get(type(value)) or self.sort(type(value))

    def sort(self, kind: type) -> Kind:
        self.kinds[kind] = found = Kind.PROCESS if self.borders.is_apart(kind) else self._classify(kind)
        self.hidden[kind] = self.borders.hidden_in(kind)
        if found is Kind.PROCESS and (base := self.logger_under(kind)):
            self.kinds[kind], self.hidden[kind] = Kind.OBJECT, names_of_base(base, kind)
        return self.kinds[kind]

    def logger_under(self, kind: type) -> type | None:
        """The library's logger or writer that a class of the script's extends."""
        bases = (base for base in kind.__mro__ if f"{base.__module__}.".startswith(_LOGGERS))
        return next(bases, None) if self.is_own(kind) else None

    def _classify(self, kind: type) -> Kind:
        if spelling_of(kind):
            return Kind.VALUE
        if kind is np.ndarray:
            return Kind.ARRAY
        if kind in COMPOSED:
            return Kind.TUPLE
        if issubclass(kind, ANY_LOADER_ITERATOR):
            return Kind.LOADER if kind in LOADER_ITERATORS else Kind.OPAQUE
        if kind in SEQUENCE_ITERATORS or kind in TABLE_ITERATORS or kind in WRAPPERS.values():
            return Kind.ITERATOR
        if found := next((found for bases, found in _BY_BASE if issubclass(kind, bases)), None):
            return found
        homes = [
            f"{base.__module__}.{base.__name__}."
            for base in kind.__mro__
            if base not in (typing.Generic, typing.Protocol)
        ]
        # A class of the script's may well be a context manager besides.
        homes = [
            each for each in homes if not (self.is_own(kind) and each.startswith(("busrun.examples.", "contextlib.")))
        ]
        # A tokenizer's output is a batch like any other.
        is_data = issubclass(kind, collections.UserDict) or (issubclass(kind, Dataset) and self.is_own(kind))
        for packages, found in ((_OF_THE_PROCESS, Kind.PROCESS), (_SEALED, Kind.SEALED)):
            is_listed = any(home.startswith(f"{package}.") for home in homes for package in packages)
            if is_listed and not is_data:
                return found
        if found := next((found for bases, found in _CONTAINERS if issubclass(kind, bases)), None):
            return found
        package = kind.__module__.partition(".")[0]
        if issubclass(kind, _PLAIN_STANDARD):
            return Kind.OBJECT
        if package in sys.stdlib_module_names:
            # Most are compiled patterns, descriptors and the like.
            has_state = issubclass(kind, Iterator) or package.lstrip("_") in _STANDARD_WITH_STATE
            return Kind.OPAQUE if has_state else Kind.SEALED
        if all(map(is_python_class, kind.__mro__)):
            return Kind.OBJECT
        return Kind.SEALED if package in ("torch", "numpy", "scipy") else Kind.OPAQUE


def is_python_class(kind: type) -> bool:
    """Whether it adds nothing to its instances but attributes."""
    if kind in (object, typing.Generic):
        return True
    return bool(kind.__flags__ & _HEAP_TYPE) and not isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)


def is_busruns(file: str) -> bool:
    return file.startswith(_OWN_FOLDER) and not file.startswith((f"{_OWN_FOLDER}examples/", f"{_OWN_FOLDER}starter/"))


@functools.cache
def _is_librarys(file: str) -> bool:
    if file.startswith(_OWN_FOLDER):
        return is_busruns(file)
    if file.startswith((*_LIBRARY_FOLDERS, "<frozen ")) or "/site-packages/" in file or "/dist-packages/" in file:
        return True
    # These are often installed from a checkout, and all that their code leads to would take minutes to go through.
    homes = (getattr(sys.modules.get(name), "__path__", ()) for name in _FRAMEWORKS if f"/{name}/" in file)
    return any(file.startswith(f"{folder}/") for each in homes for folder in each)


def name_of(definition: typing.Any) -> str:
    return f"{definition.__module__}:{definition.__qualname__}"
