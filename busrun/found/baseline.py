"""What the script had made before its loop began, and which of that has changed since.

A restarted script makes those things again. Each has an origin, the way to it at that time, by which a checkpoint
names it wherever it has moved. Whatever has no origin was made by the loop, and is saved whole.
"""

import sys
import weakref
from collections.abc import Collection, Container, Iterable, Mapping
from typing import Any, Final

import torch

from busrun.data.fingerprint import fingerprint
from busrun.found import arrays, bulk, mapped
from busrun.found.fingerprints import of_items, of_sealed
from busrun.found.kinds import ITERATORS, Kind
from busrun.found.node import ABSENT, Context, Node
from busrun.found.snapshot import Snapshot
from busrun.found.values import TEXTS, is_same
from busrun.torch_compat.objects import MODULE_TABLES, wraps

WHOLE: Final = b"whole"
INSIDE: Final = b"inside"
"""Marks besides those of slots: for items, an order or an array's values; and for the insides of many items."""
SMALL_BYTES: Final = 2**20
_SPARE_BYTES = 256 * 2**20
_SAMPLE = 16
_NO_MARKS: frozenset[Any] = frozenset()


class Known:
    """Its slots and items are as in a node, with a `Known` for each object."""

    __slots__ = ("digest", "inside", "is_bulk", "items", "origin", "slots", "spare", "strong", "weak")

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.strong: Any = None
        self.weak: weakref.ref[Any] | None = None
        self.slots: dict[Any, Any] = {}
        self.items: list[Any] | None = None
        self.is_bulk = False
        self.digest: int | None = None
        self.inside: int | None = None
        self.spare: Any = None
        """A copy of a large array, which no checkpoint has for as long as it stays the same."""

    def get(self) -> Any:
        return self.weak() if self.weak else self.strong


class Baseline:
    def __init__(self) -> None:
        self.by_origin: dict[str, Known] = {}
        self.marks: dict[str, set[Any]] = {}
        """By origin, what has changed at some time, in this process or an earlier one."""
        self.derived: set[tuple[str, Any]] = set()
        """What was set in the block before a loop. It may stem from what was restored by then."""
        self.digests: dict[int, int] = {}
        """Of the arrays that the last look has read, by their ids."""
        self._by_id: dict[int, Known] = {}
        self._held: list[Known] = []
        self._spare_bytes = 0

    def of(self, node: Node) -> Known | None:
        if node.kind is Kind.SCOPE:
            return self.by_origin.get(node.key)
        known = self._by_id.get(id(node.value))
        return known if known and known.get() is node.value else None

    def marks_of(self, origin: str | None) -> Container[Any]:
        return self.marks.get(origin, _NO_MARKS) if origin else _NO_MARKS

    def adopt(
        self, snapshot: Snapshot, stage: str, weights: Container[int], is_first_loop: bool, skip: Container[int]
    ) -> list[tuple[str, Node, Collection[Any]]]:
        """Take in what is new, but for the objects to `skip`. `weights` are always saved, and need no fingerprint.

        Returns each object and scope that is new or has new variables: its origin, its node, and those slots.
        """
        new: list[tuple[Node, Known]] = []
        for node in (*snapshot.scopes.values(), *snapshot.nodes.values()):
            if self.of(node) is None and id(node.value) not in skip:
                parent = node.parent and self.of(node.parent)
                if parent or not node.parent:
                    known = Known(self._origin_of(node, parent.origin, stage) if parent else node.key)
                    self.by_origin[known.origin] = known
                    if parent:
                        self.attach(known, node.value)
                    new.append((node, known))
        for node, known in new:
            self._describe(node, known, snapshot, weights)
        cells = [node for node in snapshot.nodes.values() if node.kind is Kind.CELL]
        taken: list[tuple[str, Node, Collection[Any]]] = [(known.origin, node, node.slots) for node, known in new]
        for holder in (*snapshot.scopes.values(), *cells):
            if earlier := self.of(holder):
                taken.append((earlier.origin, holder, holder.slots.keys() - earlier.slots.keys()))
                self._adopt_variables(holder, earlier, is_first_loop)
        return taken

    def adopt_texts(self, snapshot: Snapshot) -> None:
        """Those that a variable first got between two loops. They may be a password, or this process's folder."""
        for scope in snapshot.scopes.values():
            if known := self.of(scope):
                unset = (key for key in scope.slots if known.slots.get(key, ABSENT) is ABSENT)
                new = (key for key in unset if key not in self.marks_of(known.origin))
                known.slots |= {key: text for key in new if isinstance(text := scope.slots[key], TEXTS)}

    def _origin_of(self, node: Node, parent: str, stage: str) -> str:
        """A model has the same one whether it is plain, compiled or wrapped for data parallelism."""
        table = node.parent
        owner = table.parent if table and table.key == MODULE_TABLES[0] else None
        is_wrapped = owner is not None and wraps(owner.value) == node.key
        origin = parent.rpartition("~")[0] if is_wrapped else f"{parent}/{stage}{node.key!r}"
        return f"{origin}~{type(node.value).__name__}" if wraps(node.value) else origin

    def _adopt_variables(self, holder: Node, known: Known, is_first_loop: bool) -> None:
        for key, part in holder.slots.items():
            is_new = key not in known.slots and key not in self.marks_of(known.origin)
            if is_new or (is_first_loop and not self._is_as(known.slots.get(key), part)):
                known.slots[key] = self._token(part)
                self.derived |= {(known.origin, key)} if is_first_loop else set()

    def attach(self, known: Known, value: object) -> None:
        """It must not keep alive what the script has let go of. What cannot be held weakly is let go in `release`."""
        self._by_id[id(value)] = known
        if type(value).__weakrefoffset__ and not _is_swapped(value):
            known.weak = weakref.ref(value)
        else:
            known.weak, known.strong = None, value
            self._held.append(known)

    def release(self) -> None:
        for known in self._held:
            if sys.getrefcount(known.strong) <= 2:
                known.strong, known.items = None, None if known.is_bulk else known.items
        self._held = [known for known in self._held if known.strong is not None]

    def note_changes(self, snapshots: Iterable[Snapshot]) -> None:
        self.digests = {}
        for snapshot in snapshots:
            for node in (*snapshot.scopes.values(), *snapshot.nodes.values()):
                if (known := self.of(node)) and (changes := self._changes(node, known, snapshot)):
                    self.marks.setdefault(known.origin, set()).update(changes)

    def changed_arrays(self, nodes: Iterable[Node]) -> list[Node]:
        """Those whose values are not as the script made them. A write of the same values does not count."""
        self.digests = {}
        pairs = ((node, self.of(node)) for node in nodes if _may_stay(node.value))
        return [node for node, known in pairs if known and known.digest not in (None, self.digest_of(node))]

    def learn(self, marks: Mapping[str, Iterable[Any]]) -> None:
        for origin, keys in marks.items():
            self.marks.setdefault(origin, set()).update(keys)

    def digest_of(self, node: Node) -> int:
        """Of an array, as the snapshot has it."""
        value = node.value if node.detail is None else node.detail
        if id(value) not in self.digests:
            self.digests[id(value)] = _digest(value, node.context)
        return self.digests[id(value)]

    def _describe(self, node: Node, known: Known, snapshot: Snapshot, weights: Container[int]) -> None:
        value = node.value
        known.slots, known.is_bulk = {key: self._token(part) for key, part in node.slots.items()}, node.is_bulk
        known.items = node.items if node.is_bulk or node.items is None else [*map(self._token, node.items)]
        if node.is_bulk:
            assert node.items
            # The order of a set is not the same in every process.
            sample = [] if isinstance(value, set | frozenset) else bulk.spread(node.items[-1], _SAMPLE)
            known.digest = of_items([len(value), *sample], snapshot.rules, snapshot.nodes)
            known.inside = _inside(node.items[-1], node, snapshot, self._by_id)
        elif node.kind is Kind.RANDOM:
            known.digest = fingerprint(node.detail)
        elif node.kind is Kind.SEALED:
            known.digest = of_sealed(value)
        elif node.kind is Kind.MAPPED and (node.context & Context.WRITTEN or not node.context & Context.DATA):
            known.digest = mapped.digest_of(value)
        elif node.kind is Kind.ARRAY and id(value) not in weights and _may_stay(value):
            known.digest, size = _digest(value, node.context), arrays.size_of(value)
            is_sampled = node.context & Context.BASE or (node.context & Context.DATA and arrays.is_sampled(value))
            known.inside = arrays.writes_to(value) if is_sampled else None
            if SMALL_BYTES < size <= _SPARE_BYTES - self._spare_bytes and not node.context:
                self._spare_bytes += size
                known.spare = value.detach().to("cpu", copy=True) if torch.is_tensor(value) else arrays.copy_of(value)

    def _changes(self, node: Node, known: Known, snapshot: Snapshot) -> list[Any]:
        kind, marks = node.kind, self.marks_of(known.origin)
        if kind is Kind.ARRAY and WHOLE not in marks and known.digest is not None:
            is_written = known.inside is not None and known.inside != arrays.writes_to(node.value)
            if is_written or not _may_stay(node.value) or self.digest_of(node) != known.digest:
                return [WHOLE]
        if kind is Kind.ARRAY and not (node.slots or known.slots):
            return []
        if kind is Kind.SEALED:
            return [WHOLE] * (of_sealed(node.value) != known.digest)
        if kind is Kind.MAPPED:
            return [WHOLE] * (known.digest is not None and mapped.digest_of(node.value) != known.digest)
        if kind is Kind.RANDOM:
            return [WHOLE] * (fingerprint(node.detail) != known.digest)
        if kind in ITERATORS or kind is Kind.PROCESS:
            return [WHOLE] * (kind is not Kind.PROCESS)
        then, now, is_as = known.slots, node.slots, self._is_as
        changes = [
            key for key, part in now.items() if (old := then.get(key, ABSENT)) is not part and not is_as(old, part)
        ]
        if kind is not Kind.SCOPE and (changes or len(then) != len(now)):
            changes += [key for key in then if key not in now and key not in node.hidden]
        elif kind is Kind.DICT and list(then) != list(now):
            changes.append(WHOLE)
        if WHOLE not in marks and not self._has_same_items(node, known):
            changes.append(WHOLE)
        if known.inside is not None and known.items and INSIDE not in marks:
            changes += [INSIDE] * (_inside(known.items[-1], node, snapshot, self._by_id) != known.inside)
        return changes

    def _has_same_items(self, node: Node, known: Known) -> bool:
        if node.items is None or known.items is None or node.is_bulk != known.is_bulk:
            return node.items is known.items
        if node.is_bulk:
            return bulk.are_the_same(node.items, known.items)
        return len(node.items) == len(known.items) and all(map(self._is_as, known.items, node.items))

    def _token(self, part: Any) -> Any:
        return self.of(part) or Known("") if type(part) is Node else part

    def _is_as(self, token: Any, part: Any) -> bool:
        if type(part) is Node:
            return type(token) is Known and token.get() is part.value
        return type(token) is not Known and is_same(token, part)


def _digest(value: Any, context: int) -> int:
    # A base may have gigabytes on a GPU. What writes to one past torch's count, as a merge does, changes all its rows.
    if context & Context.BASE and value.ndim > 1:
        return arrays.digest_of(value.detach()[:: max(len(value) // _SAMPLE, 1)])
    return arrays.digest_of(value, may_sample=bool(context & Context.DATA))


def _inside(items: list[Any], node: Node, snapshot: Snapshot, apart: Container[int]) -> int | None:
    """Where going through all of them would take long, some stand for the rest.

    What is `apart` has an origin of its own. An item that the loop holds for now has none, and counts as before.
    """
    if not bulk.can_change_inside(items, snapshot.rules.sorter):
        return None
    if (content := bulk.plain_bytes(items)) is not None:
        return hash(content)
    return hash((bulk.glance_at(items), of_items(bulk.probes_in(items, node), snapshot.rules, apart)))


def _may_stay(value: Any) -> bool:
    return arrays.is_readable(value) and not (isinstance(value, torch.Tensor) and value.requires_grad)


def _is_swapped(value: object) -> bool:
    """torch moves such a tensor by swapping it with another, which it refuses for one that has weak references."""
    if not isinstance(value, torch.Tensor):
        return False
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    return not is_plain or torch.__future__.get_swap_module_params_on_conversion()
