"""The walk: from the script's variables through all that they lead to. It copies references, and changes nothing."""

import collections
import enum
import fnmatch
import functools
import gc
import re
import types
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, Final

import numpy as np
import torch
from msgspec import Struct, field
from torch import nn
from torch.utils.data import DataLoader, Dataset

from busrun.found import iterators, mapped
from busrun.found.addresses import Addresses
from busrun.found.bulk import Columns, is_bulk
from busrun.found.bytecode import live_names, mentions
from busrun.found.interpreter import read_variables
from busrun.found.kinds import ITERATORS, Kind, Sorter, is_busruns, name_of
from busrun.found.node import ABSENT, FACTORY, VARS, Context, Node
from busrun.found.reading import attributes_of, base_of, isinstance_of, parts_of_tuple
from busrun.state.optimizers import state_of_removed
from busrun.state.randomness import SEEDS, kind_of, seed_sequence_of
from busrun.torch_compat import loader_iterators
from busrun.torch_compat.objects import (
    HOOK_TABLES,
    MODULE_TABLES,
    PARAMETER_TABLE,
    hook_tables,
    is_flattened,
    manages_parameters,
    own_attributes,
)

BAR_COUNT = "n"
_MOST_NODES = 500_000
_WRAPPER = "Batches"
"""busrun's own, around a script's iterable, for which it stands in the script's variables."""
_SLOT_KEYS: Final = frozenset({str, int})


class Rules(Struct):
    """What stays the same from one walk to the next."""

    sorter: Sorter = field(default_factory=Sorter)
    ignored: Callable[[str], object] | None = None
    apart: Container[int] = ()
    """Objects that something else looks after."""
    opened_up: Mapping[int, Container[str]] = field(default_factory=dict)
    """Objects of busrun's that a script extends, each with the attributes that are not the script's."""
    counting_bars: Mapping[int, object] = field(default_factory=dict)
    """Progress bars whose count the script reads, by their ids."""
    saved_elsewhere: Container[int] = ()
    """Optimizers whose `state` is."""
    frozen_base: Container[int] = ()
    columns: Columns = field(default_factory=Columns)
    addresses: Addresses = field(default_factory=Addresses)


def _has_plain_keys(value: dict[Any, Any]) -> bool:
    return _SLOT_KEYS.issuperset(map(type, dict.keys(value)))


def matcher(patterns: Sequence[str]) -> Callable[[str], object] | None:
    """Brackets are how a script spells an entry, so they stand for themselves."""
    globs = [fnmatch.translate(each.replace('"', "'").replace("[", "[[]")) for each in patterns]
    return re.compile("|".join(globs)).match if globs else None


class Snapshot:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.nodes: dict[int, Node] = {}
        self.scopes: dict[str, Node] = {}
        self.codes: dict[types.CodeType, dict[str, Any]] = {}
        """The script's own that it has met, each with its globals."""
        self._forgotten: list[Node] = []
        self._kinds = rules.sorter.kinds
        self._unread: collections.deque[Node] = collections.deque()
        self._modules: list[types.ModuleType] = []
        self._scope_names: dict[int, str] = {}

    def __del__(self) -> None:
        # Nodes refer to each other, and would keep the script's tensors until the garbage collector next comes by.
        for node in (*self.nodes.values(), *self.scopes.values(), *self._forgotten):
            node.value = node.detail = node.items = None
            node.slots = {}

    def add_scope(self, name: str, values: Mapping[str, Any], holder: object = None, prefix: str = "") -> Node:
        if (scope := self.scopes.get(name)) is None:
            scope = self.scopes[name] = Node(holder, Kind.SCOPE, name, None, name, 0)
            scope.slots, scope.prefix = {}, prefix
        scope.slots.update(self._slots(scope, {key: each for key, each in values.items() if key not in scope.slots}))
        return scope

    def add_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> Node:
        if id(namespace) not in self._scope_names:
            name = f"module {namespace.get('__name__')}"
            self._scope_names[id(namespace)] = name + "'" * sum(each.rstrip("'") == name for each in self.scopes)
        builtins = vars(__import__("builtins"))
        values = {name: namespace.get(name, ABSENT) for name in names if name in namespace or name not in builtins}
        return self.add_scope(self._scope_names[id(namespace)], values, namespace)

    def see(self, value: Any, parent: Node, key: Any) -> Any:
        """Its node, which is read later, or the value itself if that cannot change."""
        kind = self._kinds.get(type(value)) or self.rules.sorter.sort(type(value))
        if kind is Kind.VALUE or value is ABSENT:
            return value
        if kind is Kind.PROCESS and type(value).__name__ == _WRAPPER and "_wrapped" in vars(value):
            return self.see(vars(value)["_wrapped"], parent, key)
        if (node := self.nodes.get(id(value))) is None:
            if id(value) in self.rules.opened_up or id(value) in self.rules.counting_bars:
                kind = Kind.OBJECT
            # A library's loader keeps its last iterator, which the next pass replaces.
            elif (
                id(value) in self.rules.apart
                or (kind is Kind.OPAQUE and isinstance_of(parent.value, DataLoader))
                or (kind is Kind.ARRAY and is_flattened(value))
            ):
                kind = Kind.PROCESS
            elif len(self.nodes) > _MOST_NODES and not parent.is_bulk:
                kind = Kind.OPAQUE
            node = self.nodes[id(value)] = Node(value, kind, None, parent, key, parent.context)
            if kind is Kind.ARRAY and isinstance_of(value, np.memmap):
                mapped.sort(node, {code.co_filename for code in self.codes})
                kind = node.kind
            if kind is Kind.ARRAY and id(value) in self.rules.frozen_base:
                node.context |= Context.BASE | Context.DATA
            if kind in _READERS and (kind is not Kind.ARRAY or _has_parts(value)):
                self._unread.append(node)
        return node

    def walk(self) -> None:
        unread = self._unread
        while unread:
            while unread:
                node = unread.popleft()
                try:
                    _READERS[node.kind](self, node)
                except Exception:
                    # No object of the script's may keep it from training. This one is named as unsaved.
                    node.kind, node.slots, node.items, node.is_bulk = Kind.OPAQUE, {}, None, False
            if self._modules:
                # Of a module of the script's, only what some code spells as an attribute.
                used = frozenset().union(*(mentions(code).attributes for code in self.codes))
                for module in self._modules:
                    self.add_globals(vars(module), sorted(used.intersection(vars(module))))

    def walk_from(self, value: Any, parent: Node, key: Any) -> Any:
        seen = self.see(value, parent, key)
        self.walk()
        return seen

    def forget_iterators(self) -> None:
        """They are read anew when they are next seen."""
        self._forgotten += [node for node in self.nodes.values() if node.kind in ITERATORS]
        self.nodes = {key: node for key, node in self.nodes.items() if node.kind not in ITERATORS}

    def note_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        if code not in self.codes:
            self.codes[code] = namespace
            self.add_globals(namespace, mentions(code).globals)

    def _slots(self, node: Node, values: dict[Any, Any]) -> dict[Any, Any]:
        if ignored := self.rules.ignored:
            for key in [key for key in values if any(map(ignored, node.spellings_of(key)))]:
                node.hidden |= {key}
                # Under any other name too.
                if type(hidden := self.see(values.pop(key), node, key)) is Node and hidden.kind in _IGNORED_WHOLE:
                    hidden.kind, hidden.slots, hidden.items, hidden.is_bulk = Kind.PROCESS, {}, None, False
        kinds, see = self._kinds, self.see
        for key, value in values.items():
            if kinds.get(type(value)) is not Kind.VALUE:
                values[key] = see(value, node, key)
        return values

    def _items(self, node: Node, values: Iterable[Any]) -> list[Any]:
        return [self.see(value, node, place) for place, value in enumerate(values)]

    def _see_class(self, kind: type) -> None:
        sorter = self.rules.sorter
        for base in sorter.own_bases(kind):
            if (name := f"class {name_of(base)}") not in self.scopes:
                values = {key: each for key, each in vars(base).items() if _is_written_in_class(key, each)}
                self.add_scope(name, values, base, f"{base.__name__}.")

    def _read_object(self, node: Node) -> None:
        value, rules = node.value, self.rules
        attributes = attributes_of(value)
        node.prefix = f"{node.path}."
        if id(value) in rules.counting_bars:
            node.hidden = frozenset(attributes.keys() - {BAR_COUNT})
        if isinstance_of(value, nn.Module | torch.optim.Optimizer):
            node.context |= Context.WEIGHTS | (Context.SHARDED if manages_parameters(value) else 0)
            attributes = own_attributes(value, attributes)
            node.hidden = _own_state(node, rules)
        elif isinstance_of(value, Dataset):
            node.context |= Context.DATA
        if hidden := rules.opened_up.get(id(value)) or rules.sorter.hidden.get(type(value)):
            node.hidden |= {key for key in attributes if key in hidden}
        for key in node.hidden:
            attributes.pop(key, None)
        node.slots = self._slots(node, attributes)
        if isinstance_of(value, nn.Module):
            for table in filter(None, map(node.slots.get, MODULE_TABLES)):
                table.prefix = node.prefix
        self._see_class(type(value))

    def _read_dict(self, node: Node) -> None:
        value = node.value
        base: Any = collections.OrderedDict if isinstance_of(value, collections.OrderedDict) else dict
        entries, extras = {}, self._extras(node)
        if node.key in HOOK_TABLES and (hidden := self.rules.sorter.borders.hooks_apart(value)):
            node.hidden = hidden
            entries = {key: each for key, each in base.items(value) if key not in hidden}
        elif self.rules.addresses.is_one(next(iter(base.keys(value)), None)) and _has_plain_keys(value):
            entries = self.rules.addresses.named(base.items(value))
        elif len(value) > 8 and node.prefix is None and is_bulk(dict.values(value), node, self.rules.sorter):
            self._take_whole(node, [list(base.keys(value)), list(base.values(value))])
        elif _has_plain_keys(value):
            entries = dict(base.items(value))
        else:
            node.items = self._items(node, [*base.keys(value), *base.values(value)])
        node.slots = self._slots(node, entries | extras if extras else entries)

    def _read_list(self, node: Node) -> None:
        value = node.value
        items = value if type(value) is list else list(base_of(type(value)).__iter__(value))
        if len(items) > 8 and is_bulk(items, node, self.rules.sorter):
            self._take_whole(node, [self.rules.columns.copy(value, items)])
        else:
            node.items = self._items(node, list(items))
        node.slots = self._slots(node, self._extras(node))

    def _take_whole(self, node: Node, columns: list[list[Any]]) -> None:
        # A data set's cache holds its samples once more.
        if node.context & Context.DATA and "cache" in str(node.key).lower():
            node.kind = Kind.PROCESS
        else:
            node.is_bulk, node.items = True, columns

    def _extras(self, node: Node) -> dict[Any, Any]:
        value, extras = node.value, {}
        if type(value) not in (dict, list):
            if isinstance_of(value, collections.defaultdict):
                extras[FACTORY] = value.default_factory
            if attributes_of(value):
                extras[VARS] = vars(value)
            self._see_class(type(value))
        return extras

    def _read_tuple(self, node: Node) -> None:
        items = parts_of_tuple(node.value)
        if len(items) > 8 and is_bulk(items, node, self.rules.sorter):
            node.is_bulk, node.items = True, [items]
        else:
            node.items = self._items(node, items)

    def _read_array(self, node: Node) -> None:
        if type(node.value) is np.ndarray:
            node.kind = Kind.SEALED if node.value.dtype.hasobject else Kind.ARRAY
        elif type(node.value) in (torch.Tensor, nn.Parameter):
            # Libraries put their private notes there too.
            node.prefix = f"{node.path}."
            attributes = {key: each for key, each in vars(node.value).items() if key[:1] != "_"}
            tables = hook_tables(node.value).items()
            node.slots = self._slots(node, attributes | {key: each for key, each in tables if self._are_own(each)})

    def _are_own(self, hooks: Mapping[int, Any]) -> bool:
        """A library puts its hooks back by itself."""
        functions = (each.func if type(each) is functools.partial else each for each in hooks.values())
        codes = [getattr(each, "__code__", None) for each in functions]
        return all(each and self.rules.sorter.is_own_file(each.co_filename) for each in codes)

    def _read_random(self, node: Node) -> None:
        access = kind_of(node.value)
        assert access
        node.detail = access.get(node.value)
        if seeds := seed_sequence_of(node.value):
            node.detail[SEEDS] = seeds

    def _read_function(self, node: Node) -> None:
        function = node.value
        if not self.rules.sorter.is_own_file(function.__code__.co_filename):
            node.kind = Kind.NAMED
            return self._read_named(node)
        self.note_code(function.__code__, function.__globals__)
        parts = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        extras = {b"defaults": function.__defaults__, b"keywords": function.__kwdefaults__, VARS: vars(function)}
        node.prefix = ""
        node.slots = self._slots(node, parts | {key: each for key, each in extras.items() if each})
        return None

    def _read_cell(self, node: Node) -> None:
        node.prefix, node.context = node.path, 0
        node.slots = self._slots(node, {"": next(iter(gc.get_referents(node.value)), ABSENT)})

    def _read_named(self, node: Node) -> None:
        value, inner = node.value, None
        if isinstance_of(value, type):
            self._see_class(value)
        elif isinstance_of(value, types.ModuleType):
            if self.rules.sorter.is_own_module(vars(value).get("__name__")):
                self._modules.append(value)
        elif isinstance_of(value, enum.Enum):
            inner = type(value)
        elif isinstance_of(value, types.BuiltinFunctionType):
            inner = None if isinstance_of(value.__self__, types.ModuleType) else value.__self__
        else:
            # A function of the script's under a library's decorator.
            inner = attributes_of(value).get("__wrapped__")
        node.items = [] if inner is None else self._items(node, [inner])

    def _read_generator(self, node: Node) -> None:
        generator = node.value
        code, frame = generator.gi_code, generator.gi_frame
        if generator.gi_running or is_busruns(code.co_filename):
            node.kind = Kind.PROCESS
        elif frame:
            variables = read_variables(frame)
            wanted = {*live_names(code, frame.f_lasti)[0], *iterators.parameters_of(code)}
            node.items = self._items(node, iterators.on_stack_of(generator, variables))
            kept = {key: each for key, each in variables.items() if key in wanted or iterators.is_iterator(each)}
            node.prefix, node.detail = f"{node.path}.", (frame.f_lasti, frame.f_globals.get("__name__"))
            node.slots = self._slots(node, kept)
            if self.rules.sorter.is_own_file(code.co_filename):
                self.note_code(code, frame.f_globals)

    def _read_iterator(self, node: Node) -> None:
        parts, node.detail = iterators.read(node.value)
        node.items = self._items(node, parts)

    def _read_loader(self, node: Node) -> None:
        parts = loader_iterators.parts_of(node.value)
        if not iterators.is_plain_python(loader_iterators.stream_of(parts), self.rules.sorter):
            parts = loader_iterators.without_stream(parts)
        node.prefix, node.detail = f"{node.path}.", loader_iterators.place_of(node.value)
        node.slots = self._slots(node, parts)

    def _read_file(self, node: Node) -> None:
        node.kind, node.detail = iterators.place_in_file(node.value)

    def _read_mapped(self, node: Node) -> None:
        node.detail = mapped.place_of(node.value)


_READERS: dict[Kind, Callable[[Snapshot, Node], None]] = {
    Kind.OBJECT: Snapshot._read_object,
    Kind.DICT: Snapshot._read_dict,
    Kind.LIST: Snapshot._read_list,
    Kind.TUPLE: Snapshot._read_tuple,
    Kind.ARRAY: Snapshot._read_array,
    Kind.RANDOM: Snapshot._read_random,
    Kind.FUNCTION: Snapshot._read_function,
    Kind.CELL: Snapshot._read_cell,
    Kind.NAMED: Snapshot._read_named,
    Kind.GENERATOR: Snapshot._read_generator,
    Kind.ITERATOR: Snapshot._read_iterator,
    Kind.LOADER: Snapshot._read_loader,
    Kind.FILE: Snapshot._read_file,
    Kind.MAPPED: Snapshot._read_mapped,
    # For one that was ignored after it had been seen.
    Kind.PROCESS: lambda _, __: None,
}
_IGNORED_WHOLE = frozenset(Kind) - {Kind.NAMED, Kind.FUNCTION, Kind.TUPLE}


def _has_parts(array: Any) -> bool:
    is_plain_tensor = type(array) is nn.Parameter or type(array) is torch.Tensor
    return bool(vars(array) or hook_tables(array)) if is_plain_tensor else type(array) is np.ndarray


def _own_state(node: Node, rules: Rules) -> frozenset[Any]:
    if id(node.value) in rules.saved_elsewhere and not state_of_removed(node.value):
        return frozenset({"state"})
    return frozenset({PARAMETER_TABLE, *HOOK_TABLES} if node.context & Context.SHARDED else ())


def _is_written_in_class(name: str, value: object) -> bool:
    is_pythons = name.startswith("__") and name.endswith("__") and not isinstance(value, types.FunctionType)
    return not (is_pythons or name == "_abc_impl" or type(value) is types.MemberDescriptorType)


def reachable_from(start: Any, is_entered: Callable[[Node], bool]) -> Iterator[Node]:
    pending, seen = [start], set()
    while pending:
        if type(node := pending.pop()) is Node and id(node) not in seen:
            seen.add(id(node))
            yield node
            if is_entered(node):
                pending += node.parts()
