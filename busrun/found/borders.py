"""How far the search goes into a framework's own objects."""

import functools
import inspect
from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, field

_OF_ANY_PROCESS = frozenset({"_original_object_hash"})
"""Transformers' note on a generation config. It is a hash of strings, and so another in each process."""


@dataclass(frozen=True)
class Borders:
    """Classes go by their names, since a framework may come as two packages. Each rule holds for subclasses too."""

    packages: tuple[str, ...] = ()
    apart: Collection[str] = ()
    """Their objects belong to the process."""
    only: Mapping[str, Collection[str]] = field(default_factory=dict)
    """The attributes that are searched, besides those that a subclass adds."""
    without: Mapping[str, Collection[str]] = field(default_factory=dict)

    def is_apart(self, kind: type) -> bool:
        return any(base.__name__ in self.apart for base in self._bases(kind))

    def hidden_in(self, kind: type) -> Container[str] | None:
        bases = self._bases(kind)
        names = frozenset(name for base in bases for name in self.without.get(base.__name__, ()))
        names |= _OF_ANY_PROCESS if kind.__name__ == "GenerationConfig" else set()
        if not (limited := [base for base in bases if base.__name__ in self.only]):
            return names or None
        searched = frozenset(self.only[limited[0].__name__])
        is_stock = kind.__module__.partition(".")[0] == limited[0].__module__.partition(".")[0]
        return _AllBut(searched) if is_stock else names | (_names_used_by(limited[0]) - searched)

    def _bases(self, kind: type) -> list[type]:
        return [base for base in kind.__mro__ if str(base.__module__).partition(".")[0] in self.packages]


@dataclass(frozen=True)
class _AllBut:
    names: frozenset[str]

    def __contains__(self, name: object) -> bool:
        return name not in self.names


@functools.cache
def _names_used_by(kind: type) -> frozenset[str]:
    members = [getattr(each, "fget", each) for base in kind.__mro__ for each in vars(base).values()]
    functions = [inspect.unwrap(each) for each in members if inspect.isfunction(each)]
    return frozenset(name for each in functions for name in each.__code__.co_names)
