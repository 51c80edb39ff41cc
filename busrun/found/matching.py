"""Which object of the script's a stored one is, and which of its parts are to be set."""

import collections
import functools
import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct, field

from busrun.found import bulk, making
from busrun.found.baseline import Baseline, Known
from busrun.found.definitions import Definitions
from busrun.found.graph import AS_MADE, CLOCK, KEEP, NODE, UNBOUND, Graph, Saved
from busrun.found.kinds import Kind, name_of
from busrun.found.making import MISSING
from busrun.found.node import ABSENT, Node
from busrun.found.snapshot import Snapshot
from busrun.found.telling import Report
from busrun.found.values import is_same, read_value, reading_now

Path = Callable[[], str]
"""Spelled only if there is something to say."""
Work = Callable[[], object]


class _Everything:
    def __contains__(self, _key: object) -> bool:
        return True


ALL: Container[Any] = _Everything()
"""The marks of an object that the loop has made."""


class Restoration(Struct):
    """Of one graph. A second round undoes the side effects of the first, and of whatever came between them."""

    graph: Graph
    stored: Sequence[Any]
    baseline: Baseline
    definitions: Definitions
    trusts_script: bool
    """Whether the script is as it was, so that what it has made otherwise is due to chance."""
    report: Report = field(default_factory=Report)
    objects: dict[int, Any] = field(default_factory=dict)
    lies_in_a_weight: Callable[[Any], bool] = lambda _: False
    """Whether a tensor that is none of the model's has its memory from one that is."""


class Match(NamedTuple):
    number: int
    saved: Saved
    node: Node | None
    """Of the object that is there for it."""
    known: Known | None
    marks: Container[Any]
    path: Path

    @property
    def present(self) -> Any:
        return MISSING if self.node is None else self.node.value


class Round:
    def __init__(
        self, whole: Restoration, present: Snapshot, optimized: Container[int], restore: Callable[["Round", Match], Any]
    ) -> None:
        """`optimized` are the parameters whose gradients a registered optimizer restores."""
        self.whole, self.present, self.optimized, self._restore = whole, present, optimized, restore
        self.baseline, self.definitions, self.report = whole.baseline, whole.definitions, whole.report
        self.is_first = not whole.objects
        self.done: set[int] = set()
        self.bound: set[int] = set()
        """Iterators that a generator holds on its stack, and that cannot be exchanged."""
        self.to_fill: collections.deque[Work] = collections.deque()
        self.to_advance: collections.deque[Work] = collections.deque()
        self.to_place: collections.deque[Work] = collections.deque()
        self.in_their_places: set[int] = set()
        """Items of large containers that are being restored as those."""
        self._taken = set(map(id, whole.objects.values()))
        self._passed: set[int] = set()
        self._replaced: set[int] = set()

    def finish(self) -> None:
        while work := self.to_fill or self.to_advance or self.to_place:
            work.popleft()()

    def saved(self, part: Any) -> Saved | None:
        return Saved(*self.whole.graph.nodes[part[1]]) if type(part) is list and part[0] == NODE else None

    def read(self, value: Any, path: str) -> Node:
        """The node of an object that the walk has not come to."""
        node: Node = self.present.walk_from(value, Node(None, Kind.SCOPE, "", None, "", 0, path), "")
        return node

    def is_replaced(self, part: Any) -> bool:
        """Whether it could not be restored where it is, so that whatever holds it gets another."""
        return type(part) is Node and id(part.value) in self._replaced

    def is_derived(self, known: Known | None, key: Any) -> bool:
        return bool(known and self.whole.trusts_script and (known.origin, key) in self.baseline.derived)

    def slots(self, node: Node, saved: Mapping[Any, Any], known: Known | None, marks: Container[Any]) -> dict[Any, Any]:
        """The values for those that are to be set. The objects in the others are restored where they are."""
        values = {}
        for key, part in saved.items():
            if key in node.hidden:
                continue
            present, form = node.slots.get(key, ABSENT), part[0] if type(part) is list else None
            is_wanted = key in marks or self.is_derived(known, key)
            if form == CLOCK:
                if is_wanted and type(present) is not type(earlier := read_value(part[2])):
                    values[key] = earlier if node.kind is Kind.DICT else reading_now(part[1], earlier)
                continue
            token = known.slots.get(key, ABSENT) if known else ABSENT
            value = self.part(part, present, functools.partial(node.path_of, key), is_wanted, token)
            if value is MISSING or (form != NODE and type(present) is Node and present.kind is Kind.PROCESS):
                continue
            if is_wanted or self.is_replaced(present):
                values[key] = value
            elif isinstance(value, int | float) and isinstance(present, int | float) and not is_same(value, present):
                self.report.differing.add(node.path_of(key))
        return values

    def items(self, match: Match, is_needed: bool) -> list[Any]:
        node, known = match.node, match.known
        present = itertools.chain(node.items or () if node and not node.is_bulk else (), itertools.repeat(ABSENT))
        tokens = itertools.chain(known.items or () if known and not known.is_bulk else (), itertools.repeat(ABSENT))
        parts = zip(match.saved.items or (), present, tokens, strict=False)
        return [self.part(part, here, match.path, is_needed, token) for part, here, token in parts]

    def part(self, part: Any, present: Any, path: Path, is_needed: bool = True, token: Any = ABSENT) -> Any:
        """`present` is what is in its place, and `token` what was there before the loop."""
        if type(part) is not list:
            return part
        if part[0] == NODE:
            return self._object(part[1], present if type(present) is Node else None, is_needed, path)
        if part[0] == KEEP:
            return MISSING if present is ABSENT else present.value if type(present) is Node else present
        if part[0] == AS_MADE:
            return MISSING if token is ABSENT or type(token) is Known else token
        return ABSENT if part[0] == UNBOUND else read_value(part)

    def _object(self, number: int, candidate: Node | None, is_needed: bool, path: Path) -> Any:
        objects, baseline = self.whole.objects, self.baseline
        if number in self.done:
            return objects[number]
        saved = Saved(*self.whole.graph.nodes[number])
        known = baseline.by_origin.get(saved.origin) if saved.origin else None
        node = self._find(number, saved, known, candidate, path)
        if node is None and not is_needed:
            # The script no longer makes it, but may make what was in it.
            for part in () if number in self._passed else (*saved.slots.values(), *(saved.items or ())):
                self.to_fill.append(functools.partial(self.part, part, ABSENT, path, False))
            self._passed.add(number)
            return MISSING
        # Until it is made: one that is made from its parts may be among them.
        objects[number] = MISSING
        self.done.add(number)
        if node and saved.origin and known is None and (known := baseline.of(node)):
            baseline.learn({known.origin: baseline.marks.get(saved.origin, ())})
        is_itself = node is not None and known is not None and known.get() is node.value
        marks = baseline.marks_of(known.origin) if known and is_itself else ALL
        objects[number] = value = self._restore(self, Match(number, saved, node, known, marks, path))
        if value is MISSING:
            if saved.kind != Kind.PROCESS and not (saved.kind == Kind.NAMED and candidate):
                self.report.lost.add(path())
            return MISSING
        self._taken.add(id(value))
        if node and value is not node.value:
            self._replaced.add(id(node.value))
        if known and (known.get() is None or id(known.get()) in self._replaced):
            baseline.attach(known, value)
        return value

    def _find(self, number: int, saved: Saved, known: Known | None, candidate: Node | None, path: Path) -> Node | None:
        """The one with its origin, or else the new one that is in its place."""
        value, made = self.whole.objects.get(number, MISSING), known.get() if known else None
        if value is MISSING and made is not None and making.becomes(made, saved, self.definitions):
            value = made
        if value is not MISSING:
            return self.present.nodes.get(id(value)) or self.read(value, path())
        if candidate is None or name_of(type(candidate.value)) != saved.type:
            return None
        is_free = self.baseline.of(candidate) is None or (saved.origin is not None and known is None)
        # A stream's buffer has other samples now than it had then, and the data set must keep those as they are.
        is_borrowed = id(candidate.value) in self._in_bulk and id(candidate.value) not in self.in_their_places
        return candidate if is_free and not is_borrowed and id(candidate.value) not in self._taken else None

    @functools.cached_property
    def _in_bulk(self) -> set[int]:
        columns = (known.items[-1] for known in self.baseline.by_origin.values() if known.is_bulk and known.items)
        sorter = self.present.rules.sorter
        return {id(item) for column in columns if bulk.can_change_inside(column, sorter) for item in column}


def changed(node: Node, values: Mapping[Any, Any]) -> dict[Any, Any]:
    """Those of the values that it does not have already."""
    present = {key: part.value if type(part) is Node else part for key, part in node.slots.items()}
    return {key: each for key, each in values.items() if each is not present.get(key, MISSING)}
