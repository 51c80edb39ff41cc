"""The script's variables by name, each with the reason if it is not saved."""

import argparse
import collections
import itertools
import re
import types
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from torch import nn

from busrun.found.bytecode import spot
from busrun.found.kinds import Kind
from busrun.found.node import ABSENT, Node
from busrun.found.reading import isinstance_of
from busrun.found.state import FoundState
from busrun.inspection.parts import Part, parts_of
from busrun.inspection.secrets import is_secret_name
from busrun.protocol.errors import BusrunError
from busrun.protocol.names import listing, nearest

_CODE = (Kind.FUNCTION, Kind.NAMED)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_NEXT_PART = re.compile(r"""\.(?P<name>\w+)|\[(?P<place>-?\d+)\]|\[(?P<quote>["'])(?P<key>.*?)(?P=quote)\]""")
_REGISTERED = re.compile(r"state\['(\w+)'\]")
_OF_A_NOTEBOOK = re.compile(r"_+\w*|In|Out|exit|quit|get_ipython")
_MOST_SEARCHED, _MOST_ITEMS_SEARCHED, _DEEPEST_SEARCH = 10_000, 200, 6
_UNREAD = "its value is not read again"
_OF_THE_PROCESS = "it belongs to the process"


class Variable(NamedTuple):
    path: str
    keys: tuple[tuple[Any, Any], ...]
    """Each name on the way to it, with its value. The last is its own."""
    why_unsaved: str | None

    @property
    def value(self) -> Any:
        return self.keys[-1][1]


class Variables:
    def __init__(self, found: FoundState, why_none_is_saved: str | None) -> None:
        self._found, self._snapshot = found, found.search.look()
        self._rules = self._snapshot.rules
        self.roots: dict[str, Variable] = {}
        for scope_name, scope, key, value in self._candidates():
            if self.kind_of(value) not in _CODE:
                is_carried = id(value) in self._snapshot.nodes or (scope is not None and key in scope.slots)
                path = _path_of(scope_name, key, self.roots)
                why = why_none_is_saved or self._why_unsaved(key, value, scope.spot_of(key) if scope else "")
                self.roots[path] = Variable(path, ((key, value),), why or (None if is_carried else _UNREAD))

    def kind_of(self, value: Any) -> Kind:
        return Kind.OBJECT if id(value) in self._rules.opened_up else self._rules.sorter.kind_of(value)

    def secret_texts(self) -> Iterator[str]:
        """Those under a secret's name, or beside one in a pair: of the nearest, and of all that the search has met."""
        nodes = (*self._snapshot.scopes.values(), *self._snapshot.nodes.values())
        met = (pair for node in nodes for pair in node.slots.items() if type(pair[1]) is str)
        yield from (text for key, text in met if is_secret_name(key))
        unread = collections.deque((each, False) for each in self.roots.values())
        for _ in range(_MOST_SEARCHED):
            if not unread:
                return
            variable, is_under_one = unread.popleft()
            key, value = variable.keys[-1]
            is_secret = (is_under_one or is_secret_name(key)) and not isinstance_of(value, nn.Module)
            if type(value) is str and is_secret:
                yield value
            elif len(variable.keys) < _DEEPEST_SEARCH:
                parts = list(itertools.islice(self._parts_of(variable), _MOST_ITEMS_SEARCHED))
                is_pair = len(parts) == 2 and not parts[0].is_attribute and is_secret_name(parts[0].value)
                for place, part in enumerate(parts):
                    inner = Variable("", (*variable.keys, (part.key, part.value)), None)
                    unread.append((inner, is_secret or (is_pair and place == 1)))

    def listed(self) -> Iterator[Variable]:
        """With the public attributes of the script's own objects, which are variables in all but name."""
        for root in self.roots.values():
            yield root
            kind, is_module = type(root.value), isinstance_of(root.value, nn.Module)
            is_own = self._rules.sorter.is_own(kind) or id(root.value) in self._rules.opened_up
            for each in self.parts_of(root) if is_own or kind in _NAMESPACES else ():
                key, value = each.keys[-1]
                is_layer = key == "training" or isinstance_of(value, nn.Module | nn.Parameter)
                if each.path.endswith(f".{key}") and key[0] != "_" and not (is_module and is_layer):
                    yield each

    def parts_of(self, variable: Variable) -> Iterator[Variable]:
        parts = (each for each in self._parts_of(variable) if self.kind_of(each.value) not in _CODE)
        return (self._inside(variable, each) for each in parts)

    def find(self, name: str) -> Variable:
        name = name.strip()
        known = [each for each in self.roots if name == each or name.startswith((f"{each}.", f"{each}["))]
        if not known:
            hint = f" Did you mean {guess!r}?" if (guess := nearest(name, self.roots)) else ""
            raise BusrunError(f"it has no variable {name!r}.{hint} Its variables are: {listing(self.roots)}")
        variable = self.roots[max(known, key=len)]
        rest = name.removeprefix(variable.path)
        while rest:
            if (spelled := _NEXT_PART.match(rest)) is None:
                raise BusrunError(f"{name!r} is an expression, and inspect takes a name, such as model.head.weight")
            variable, rest = self._part_named(variable, spelled), rest[spelled.end() :]
        return variable

    def _part_named(self, variable: Variable, spelled: re.Match[str]) -> Variable:
        # The layers of a Sequential are attributes with numbers for names.
        wanted, parts = spelled["name"] or spelled["place"] or spelled["key"], self._parts_of(variable)
        if spelled["place"] and wanted.startswith("-") and self.kind_of(variable.value) is not Kind.DICT:
            items = [each for each in parts if str(each.key).isdecimal()]
            parts, wanted = iter(items), str(len(items) + int(wanted))
        if part := next((each for each in parts if str(each.key) == wanted), None):
            return self._inside(variable, part)
        raise BusrunError(f"{variable.path} has no part {spelled[0]}. `busrun inspect` with that name lists its parts")

    def _parts_of(self, variable: Variable) -> Iterator[Part]:
        value = variable.value
        return parts_of(value, self.kind_of(value), self._rules.sorter.hidden.get(type(value)) or ())

    def _inside(self, variable: Variable, part: Part) -> Variable:
        path = f"{variable.path}.{part.key}" if part.is_attribute else f"{variable.path}[{part.key!r}]"
        why = variable.why_unsaved or self._why_unsaved(path, part.value, spot("part", part.key))
        if part.key in self._rules.opened_up.get(id(variable.value), ()) and id(part.value) not in self._snapshot.nodes:
            why = why or _UNREAD
        return Variable(path, (*variable.keys, (part.key, part.value)), why)

    def _why_unsaved(self, path: str, value: Any, place: str) -> str | None:
        kind = self.kind_of(value)
        if self._found.search.is_ignored(path):
            return "it is ignored"
        if kind is Kind.OPAQUE or path in self._found.unsaved:
            return "it cannot be saved"
        is_written = kind is Kind.FILE and getattr(self._snapshot.nodes.get(id(value)), "detail", None) is None
        return (
            _OF_THE_PROCESS if kind is Kind.PROCESS or is_written or self._found.search.is_clock(place, value) else None
        )

    def _candidates(self) -> Iterator[tuple[str, Node | None, str, Any]]:
        """Innermost first, each after the name of its scope and that scope, which may save it."""
        scopes, seen = dict(self._snapshot.scopes), set()
        for key, values in self._found.search.namespaces().items():
            scope = scopes.pop(key, None)
            for name, value in values.items():
                is_hidden = key.startswith("module ") and _OF_A_NOTEBOOK.fullmatch(name)
                if " " not in name and not (is_hidden and (scope is None or name not in scope.slots)):
                    seen.add(id(value))
                    yield key, scope, name, value
        for key, scope in scopes.items():
            for name, part in scope.slots.items():
                value = part.value if type(part) is Node else part
                is_repeated = type(part) is Node and (id(value) in seen or part.kind is Kind.PROCESS)
                if not (" " in name or value is ABSENT or is_repeated):
                    yield key, scope, name, value


def _path_of(scope: str, key: str, taken: Container[str]) -> str:
    """As the script would spell it. A function's variable may hide another of its name further out."""
    if (registered := _REGISTERED.fullmatch(key)) and registered[1] not in taken:
        return registered[1]
    prefix = re.split("[ :]", scope.rstrip("'"))[-1]
    return f"{prefix}.{key}" if key in taken or scope.startswith("class ") else key
