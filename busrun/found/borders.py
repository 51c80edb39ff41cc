"""How far the search goes into a framework's own objects."""

import dis
import functools
import inspect
import itertools
from collections.abc import Collection, Container, Iterable, Mapping
from types import CodeType, FunctionType

from msgspec import Struct, field

_OF_ANY_PROCESS = frozenset({"_original_object_hash"})
"""Transformers' note on a generation config. It is a hash of strings, and so another in each process."""


class Borders(Struct, frozen=True):
    """Classes go by their names, since a framework may come as two packages. Each rule holds for subclasses too."""

    packages: tuple[str, ...] = ()
    apart: Collection[str] = ()
    """Their objects belong to the process. So do a module's hooks of these names."""
    only: Mapping[str, Collection[str]] = field(default_factory=dict)
    """The attributes that are searched, besides those that a subclass adds."""
    without: Mapping[str, Collection[str]] = field(default_factory=dict)

    def is_apart(self, kind: type) -> bool:
        return any(base.__name__ in self.apart for base in self._bases(kind))

    def hooks_apart(self, table: Mapping[int, object]) -> frozenset[int]:
        functions = ((key, each) for key, each in table.items() if type(each) is FunctionType)
        return frozenset(key for key, each in functions if each.__name__ in self.apart)

    def hidden_in(self, kind: type) -> Container[str] | None:
        bases = self._bases(kind)
        names = frozenset(name for base in bases for name in self.without.get(base.__name__, ()))
        names |= _OF_ANY_PROCESS if kind.__name__ == "GenerationConfig" else set()
        if not (limited := [base for base in bases if base.__name__ in self.only]):
            return names or None
        searched = frozenset(self.only[limited[0].__name__])
        is_stock = kind.__module__.partition(".")[0] == limited[0].__module__.partition(".")[0]
        return _AllBut(searched) if is_stock else names | (names_of_base(limited[0], kind) - searched)

    def _bases(self, kind: type) -> list[type]:
        return [base for base in kind.__mro__ if str(base.__module__).partition(".")[0] in self.packages]


class _AllBut(Struct, frozen=True):
    names: frozenset[str]

    def __contains__(self, name: object) -> bool:
        return name not in self.names


@functools.cache
def names_of_base(base: type, subclass: type) -> frozenset[str]:
    """All that its code mentions, since others may set them. But a subclass's `self.step` is not its `x.step()`."""
    inherited, added = _codes_of(base.__mro__), _codes_of(each for each in subclass.__mro__ if each not in base.__mro__)
    stored = {each.argval for code in added for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"}
    return frozenset(name for each in inherited for name in each.co_names) - (stored - _stored_on_self(inherited))


def _codes_of(classes: Iterable[type]) -> list[CodeType]:
    members = [getattr(each, "fget", each) for kind in classes for each in vars(kind).values()]
    functions = [inspect.unwrap(each) for each in members if inspect.isfunction(each)]
    return [each.__code__ for each in functions if inspect.isfunction(each)]


def _stored_on_self(codes: Iterable[CodeType]) -> set[str]:
    pairs = (pair for code in codes for pair in itertools.pairwise(dis.get_instructions(code)))
    return {
        store.argval
        for load, store in pairs
        if store.opname == "STORE_ATTR" and "self" in (load.argval if type(load.argval) is tuple else [load.argval])
    }
