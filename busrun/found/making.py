"""Making an object from what is stored of it, and writing into one. No constructor and no `__setattr__` runs."""

import collections
import contextlib
import enum
import functools
import types
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Final

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from busrun.found.definitions import Definitions
from busrun.found.graph import Saved
from busrun.found.interpreter import write_variables
from busrun.found.kinds import Kind, name_of
from busrun.found.node import ABSENT, FACTORY, VARS, Node
from busrun.found.reading import base_of, members_of, namespace_of
from busrun.found.values import is_same
from busrun.torch_compat.objects import HOOK_TABLES, prepare_empty
from busrun.torch_compat.parametrizations import is_name_of_parametrized

MISSING: Final[Any] = object()
"""Stands for what is not there and cannot be made. Its place is left as it is."""


def becomes(value: object, saved: Saved, definitions: Definitions) -> bool:
    """Whether it is of the saved type, or is now. A lazy layer takes another class when it is first used."""
    if name_of(type(value)) == saved.type or (saved.kind == Kind.ARRAY and issubclass(type(value), torch.Tensor)):
        return True
    if issubclass(type(value), nn.Module):
        if is_name_of_parametrized(saved.type, type(value)):
            return True
        kind = definitions.find(saved.type)
        is_related = isinstance(kind, type) and (issubclass(type(value), kind) or issubclass(kind, type(value)))
        # Sharding gives a module a subclass of its own, which it keeps.
        if is_related:
            if issubclass(kind, LazyModuleMixin) or issubclass(type(value), LazyModuleMixin):
                value.__class__ = kind
            return True
    return False


def empty(saved: Saved, definitions: Definitions) -> Any:
    if saved.kind == Kind.CELL:
        return types.CellType()
    if not definitions.can_make(kind := definitions.find(saved.type)):
        return MISSING
    if saved.kind == Kind.OBJECT:
        prepare_empty(value := types.SimpleNamespace() if kind is types.SimpleNamespace else object.__new__(kind))
        return value
    value = (base := base_of(kind)).__new__(kind)
    if base is collections.deque:
        base.__init__(value, (), saved.detail["most"])
    return value


def composed(saved: Saved, items: list[Any], definitions: Definitions) -> Any:
    kind = definitions.find(saved.type)
    if not definitions.can_make(kind) or any(each is MISSING for each in items):
        return MISSING
    if kind is functools.partial:
        return kind(items[0], *items[1], **items[2])
    if kind is weakref.ref:
        return kind(set() if items[0] is None else items[0])
    if not issubclass(kind, tuple | frozenset):
        return kind(*items)
    return kind(items) if kind.__module__ == "torch.return_types" else base_of(kind).__new__(kind, items)


def has_items(node: Node, items: list[Any]) -> bool:
    present = node.items[0] if node.is_bulk and node.items else node.items or []
    return len(present) == len(items) and all(
        one.value is other if type(one) is Node else one is other or (not node.is_bulk and is_same(one, other))
        for one, other in zip(present, items, strict=True)
    )


def named(saved: Saved, parts: Sequence[Any], present: Any, definitions: Definitions) -> Any:
    if parts and isinstance(parts[0], enum.EnumType):
        return parts[0].__members__.get(saved.detail, MISSING)
    # A library's closure has the name of what it wraps, or one that cannot be looked up.
    found = None if parts or saved.detail is None else definitions.find(saved.detail)
    return present if found is None or ("<locals>" in saved.detail and present is not MISSING) else found


def function(present: Any, saved: Saved, parts: dict[Any, Any], definitions: Definitions) -> Any:
    if present is None:
        found = definitions.find_code(saved.detail)
        if found is None or not all(type(parts.get(name)) is types.CellType for name in found[0].co_freevars):
            return MISSING
        present = types.FunctionType(*found, closure=tuple(parts[name] for name in found[0].co_freevars))
    for key, attribute in ((b"defaults", "__defaults__"), (b"keywords", "__kwdefaults__"), (VARS, "__dict__")):
        if key in parts:
            setattr(present, attribute, parts[key])
    return present


def write_scope(holder: Any, values: Mapping[str, Any]) -> None:
    """A frame's variable that has a value keeps one: the compiler may count on that."""
    if isinstance(holder, types.FrameType):
        if bound := {name: each for name, each in values.items() if each is not ABSENT}:
            write_variables(holder, bound)
        return
    for name, value in values.items():
        if type(holder) is dict:
            holder.pop(name, None) if value is ABSENT else holder.__setitem__(name, value)
        elif isinstance(holder, type) and not isinstance(holder, enum.EnumType):
            type.__setattr__(holder, name, value)


def write_attributes(value: Any, slots: Mapping[str, Any], gone: Sequence[str]) -> None:
    members, is_module = members_of(type(value)), issubclass(type(value), nn.Module)
    attributes = namespace_of(value)
    for name, each in slots.items():
        members[name].__set__(value, each) if name in members else attributes.__setitem__(name, each)
    for name in gone:
        if is_module and name in HOOK_TABLES:
            attributes[name].clear()
        elif name in members:
            members[name].__delete__(value)
        else:
            attributes.pop(name, None)


def write_cell(cell: types.CellType, slots: Mapping[str, Any]) -> None:
    if slots.get("", ABSENT) is not ABSENT:
        cell.cell_contents = slots[""]


def write_dict(
    value: Any, slots: dict[Any, Any], gone: Sequence[Any], items: list[Any] | None, order: list[Any]
) -> None:
    """Entry by entry, since another thread may be reading an optimizer's group."""
    base = base_of(type(value))
    if FACTORY in slots:
        value.default_factory = slots.pop(FACTORY)
    if items is not None:
        base.clear(value)
        half = len(items) // 2
        pairs = zip(items[:half], items[half:], strict=True)
        for key, each in pairs:
            # A key of the script's may have no hash until it is filled. The second round has it.
            with contextlib.suppress(AttributeError):
                if key is not MISSING and each is not MISSING:
                    base.__setitem__(value, key, each)
    for key in gone:
        if base.__contains__(value, key):
            base.__delitem__(value, key)
    for key, each in slots.items():
        base.__setitem__(value, key, each)
    order = [key for key in order if base.__contains__(value, key)]
    if order != list(base.keys(value))[: len(order)]:
        for key in order:
            each = base.__getitem__(value, key)
            base.__delitem__(value, key)
            base.__setitem__(value, key, each)


def write_list(value: Any, items: list[Any]) -> None:
    base = base_of(type(value))
    if id(MISSING) in map(id, items):
        items = [each for each in items if each is not MISSING]
    base.clear(value)
    with contextlib.suppress(AttributeError):
        (base.update if base is set else base.extend)(value, items)
