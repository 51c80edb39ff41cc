"""A number for each thing in a snapshot, which is the same in another process if the thing is."""

import contextlib
import re
from collections.abc import Container, Iterator
from typing import Any

import numpy as np
import xxhash

from busrun.data.fingerprint import fingerprint
from busrun.found import arrays, bulk
from busrun.found.kinds import Kind
from busrun.found.node import ABSENT, Node
from busrun.found.snapshot import Rules, Snapshot
from busrun.found.values import clock_of

_MOST_CELLS = 10_000


def digest(value: object) -> int:
    return xxhash.xxh3_64_intdigest(ascii(value).encode())


def fingerprints_in(snapshot: Snapshot, timed: Container[tuple[str, str]]) -> Iterator[tuple[str, int]]:
    """By path, nearest first. Clocks are left out."""
    pending = list(snapshot.scopes.values())
    seen = set(map(id, pending))
    for node in pending:
        if node.is_bulk:
            assert node.items
            yield node.path, digest([of_items(each, snapshot.rules, snapshot.nodes) for each in node.items])
        elif (own := _own(node)) is not None:
            yield node.path, own
        is_set = node.items and issubclass(type(node.value), set | frozenset)
        items = () if node.is_bulk or is_set else enumerate(node.items or ())
        for key, part in (*node.slots.items(), *items):
            if type(part) is not Node:
                if part is not ABSENT and not clock_of(node.spot_of(key), part, timed):
                    yield node.path_of(key), digest(part)
            elif id(part) not in seen:
                seen.add(id(part))
                pending.append(part)


def of_items(items: list[Any], rules: Rules, apart: Container[int]) -> int:
    """Of all that is in them, short of the objects that are `apart`."""
    if (numbers := bulk.packed(items)) is not None:
        return xxhash.xxh3_64_intdigest(numbers.data)
    if (content := bulk.plain_bytes(items)) is not None:
        return xxhash.xxh3_64_intdigest(content)
    inner, total = Snapshot(Rules(rules.sorter, apart=apart)), xxhash.xxh3_64()
    holder = Node(items, Kind.LIST, "", None, None, 0)
    holder.is_bulk = True
    values = [each for place, item in enumerate(items) if type(each := inner.see(item, holder, place)) is not Node]
    inner.walk()
    for node in inner.nodes.values():
        if node.kind in (Kind.FUNCTION, Kind.NAMED) or _is_in_code(node):
            continue
        own = [of_items(each, rules, apart) for each in node.items or ()] if node.is_bulk else _own(node)
        scalars = [each for each in node.parts() if type(each) is not Node and each is not ABSENT]
        total.update(ascii((own, scalars)).encode())
    total.update(ascii(values).encode())
    return total.intdigest()


def of_sealed(value: Any) -> int | None:
    """Enough to notice that a table or an array of objects has changed, or that anything else has another length."""
    with contextlib.suppress(Exception):
        if isinstance(value, np.random.SeedSequence):
            return int(value.n_children_spawned)
        is_array = isinstance(value, np.ndarray)
        if (is_array or hasattr(type(value), "to_numpy")) and np.prod(value.shape) <= _MOST_CELLS:
            rows = value if is_array else value.to_numpy()
            return digest(re.sub(r" at 0x\w+", "", ascii(rows.tolist())))
        return len(value)
    return None


def _is_in_code(node: Node) -> bool:
    """Whether it was reached through the class of an item, and so is no part of that."""
    while node.parent:
        node = node.parent
    return node.kind is Kind.SCOPE


def _own(node: Node) -> int | None:
    """Of what is not in its parts."""
    value = node.value
    match node.kind:
        case Kind.ARRAY:
            return arrays.digest_of(value) if arrays.is_readable(value) else None
        case Kind.RANDOM:
            return fingerprint(node.detail)
        case Kind.ITERATOR | Kind.FILE:
            return digest(node.detail)
        case Kind.MAPPED:
            # A folder may be another in each process.
            return digest([str(node.detail[0]).rpartition("/")[2], *node.detail[1:]])
        case Kind.LOADER:
            return int(node.detail["given"])
        case Kind.NAMED if isinstance(name := vars(value).get("_name_") if hasattr(value, "_name_") else None, str):
            return digest(name)
        case Kind.LIST | Kind.TUPLE if issubclass(type(value), set | frozenset):
            return digest(sorted(ascii(each) for each in node.items or () if type(each) is not Node))
        case Kind.LIST | Kind.DICT:
            return len(node.items or ()) + len(node.slots)
        case Kind.SEALED:
            return of_sealed(value)
    return None
