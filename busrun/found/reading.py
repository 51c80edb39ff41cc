"""Reading an object's parts with none of its own code run."""

import collections
import functools
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any


def isinstance_of(value: object, kinds: Any) -> bool:
    """`isinstance` would ask a proxy for its `__class__`."""
    return issubclass(type(value), kinds)


def namespace_of(value: Any) -> dict[str, Any]:
    """Its `__dict__`, which for a thread-local is this thread's."""
    base: Any = threading.local if isinstance_of(value, threading.local) else object
    return base.__getattribute__(value, "__dict__") if base is not object or type(value).__dictoffset__ else {}


def attributes_of(value: object) -> dict[str, Any]:
    """A copy. Not through getattr: a proxy's `__getattr__` may load something."""
    kind = type(value)
    attributes = dict(namespace_of(value))
    for name, member in members_of(kind).items():
        try:
            attributes[name] = member.__get__(value)
        except AttributeError:
            continue
    return attributes


@functools.lru_cache(4096)
def _members_of(kind: Any) -> dict[str, Any]:
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return {
        name: each for base in bases for name, each in vars(base).items() if type(each) is types.MemberDescriptorType
    }


members_of: Callable[[type], dict[str, Any]] = _members_of
"""A class's `__slots__`."""


def base_of(kind: type) -> Any:
    bases = (collections.OrderedDict, dict, list, collections.deque, set, frozenset, tuple)
    return next(base for base in bases if issubclass(kind, base))


def parts_of_tuple(value: Any) -> list[Any]:
    match value:
        case types.MethodType():
            return [value.__func__, value.__self__]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case weakref.ref():
            return [value()]
        case slice():
            return [value.start, value.stop, value.step]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget, value.fset, value.fdel]
    return list(base_of(type(value)).__iter__(value))
