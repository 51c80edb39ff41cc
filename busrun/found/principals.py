"""Which module is "the weights", and which optimizer `lr` means, for a script that does not say."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from busrun.found.kinds import Kind
from busrun.found.node import Node
from busrun.found.snapshot import Snapshot
from busrun.state.modules import unwrap
from busrun.state.registry import Registry
from busrun.state.shards import is_sharded
from busrun.torch_compat.objects import inner_schedulers

Route = tuple[Any, ...]
"""A scope's name, and the keys from there."""


class Followed:
    """A registered module or optimizer is whichever its variable holds."""

    def __init__(self, registry: Registry, snapshot: Snapshot) -> None:
        values = {key: registry.pieces[key].value for key in (*registry.modules, *registry.optimizers)}
        self.routes = {key: route for key, each in values.items() if (route := _route_to(each, key, snapshot))}

    def follow(self, registry: Registry, snapshot: Snapshot) -> bool:
        """Whether any has been replaced."""
        before = [id(piece.value) for piece in registry.pieces.values()]
        for key, route in self.routes.items():
            registry.replace(key, _follow(route, snapshot))
        return before != [id(piece.value) for piece in registry.pieces.values()]

    def find_again(self, registry: Registry, snapshot: Snapshot) -> None:
        """A later loop may be in another function, with a model of its own."""
        lost = [key for key, route in self.routes.items() if _follow(route, snapshot) is None]
        principals = find_principals(snapshot)[0] if lost and registry.is_found else {}
        for key in principals.keys() & lost:
            self.routes[key] = _route_to(principals[key], key, snapshot) or self.routes[key]


def find_principals(snapshot: Snapshot) -> tuple[dict[str, Any], dict[str, Any]]:
    """What `state=` would have named, and the schedulers."""
    names = _names(snapshot)

    def of_kind(kind: type) -> list[Any]:
        return [
            node.value
            for node in snapshot.nodes.values()
            if issubclass(type(node.value), kind) and node.kind is Kind.OBJECT
        ]

    optimizers = _outermost(of_kind(Optimizer), lambda each: vars(each).values())
    # Their state is spread over the ranks, each of which saves its own as found state.
    optimizers = [each for each in optimizers if not hasattr(each, "consolidate_state_dict")]
    optimized = {id(each) for one in of_kind(Optimizer) for group in one.param_groups for each in group["params"]}
    modules = [each for each in of_kind(nn.Module) if any(True for _ in (*each.parameters(), *each.buffers()))]
    named = next((each for each in modules if "model" in names[id(each)]), None)
    modules = _outermost(modules, lambda each: each.modules())
    if named is not None:
        others = [each for each in modules if unwrap(named) not in set(each.modules())]
        modules = [named, *(each for each in others if each not in set(named.modules()))]
    chosen = [
        each
        for each in modules
        if each is named or any(id(one) in optimized or is_sharded(one) for one in each.parameters())
    ]
    chosen = chosen or [each for each in modules if any(one.requires_grad for one in each.parameters())] or modules
    schedulers = _outermost(of_kind(LRScheduler), inner_schedulers)
    state = _by_key(chosen, "model", names) | _by_key(optimizers, "optimizer", names)
    return state, _by_key(schedulers, "scheduler", names)


def _names(snapshot: Snapshot) -> dict[int, list[str]]:
    """Of each object: the variables and attributes outside any module that hold it, and then its path."""
    names: dict[int, list[str]] = {id(node.value): [] for node in snapshot.nodes.values()}
    for holder in (*snapshot.scopes.values(), *snapshot.nodes.values()):
        for key, part in holder.slots.items() if not holder.context else ():
            if type(part) is Node:
                names[id(part.value)].append(holder.key if holder.kind is Kind.CELL else key)
    return {key: [*filter(str.isidentifier, map(str, each)), snapshot.nodes[key].path] for key, each in names.items()}


def _outermost(values: list[Any], parts_of: Any) -> list[Any]:
    inner = {id(part) for each in values for part in parts_of(each) if part is not each}
    return [each for each in values if id(each) not in inner]


def _by_key(values: list[Any], usual: str, names: Mapping[int, list[str]]) -> dict[str, Any]:
    keyed: dict[str, Any] = {}
    for each in values:
        own = [usual] if len(values) == 1 or usual in names[id(each)] else []
        keys = [re.sub(r"\W+", "_", name).strip("_") for name in (*own, *names[id(each)])]
        keyed[next((key for key in keys if key not in keyed), f"{usual}_{len(keyed)}")] = each
    return keyed


def _route_to(value: object, key: str, snapshot: Snapshot) -> Route | None:
    """By a variable of that name if there is one."""
    routes = [
        (name, slot, *[""] * (part.kind is Kind.CELL))
        for name, scope in snapshot.scopes.items()
        for slot, part in scope.slots.items()
        if type(part) is Node and (inner := part.slots.get("") if part.kind is Kind.CELL else part)
        if type(inner) is Node and inner.value is value
    ]
    if routes:
        return next((each for each in routes if each[1] == key), routes[0])
    node, keys = snapshot.nodes.get(id(value)), []
    while node:
        keys.append(node.key)
        node = node.parent
    return tuple(reversed(keys)) or None


def _follow(route: Iterable[Any], snapshot: Snapshot) -> Any:
    name, *keys = route
    node = snapshot.scopes.get(name)
    for key in keys:
        if type(node) is not Node:
            return None
        is_item = type(key) is int and not node.is_bulk and key < len(node.items or ())
        node = node.items[key] if is_item and node.items else node.slots.get(key)
    return node.value if type(node) is Node else None
