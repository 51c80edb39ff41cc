"""Putting a stored graph back into the script: in place where its objects are there, and else by making them."""

import collections
import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from busrun.found import iterators, making
from busrun.found.baseline import INSIDE, WHOLE, Baseline, Known
from busrun.found.definitions import Definitions
from busrun.found.filling import Filler, Report
from busrun.found.graph import AS_MADE, CLOCK, KEEP, NODE, UNBOUND, Graph, Saved
from busrun.found.kinds import ITERATORS, Kind, name_of
from busrun.found.making import MISSING
from busrun.found.node import ABSENT, VARS, Node
from busrun.found.snapshot import Snapshot
from busrun.found.values import is_same, read_value, reading_now
from busrun.state.plain import thaw
from busrun.torch_compat.objects import note_hooks

_WITH_PARTS = (Kind.OBJECT, Kind.DICT, Kind.LIST, Kind.CELL)


class _Everything:
    def __contains__(self, _key: object) -> bool:
        return True


_ALL: Container[Any] = _Everything()
"""The marks of an object that the loop has made."""


@dataclass
class Restoration:
    """Of one graph. A second round undoes the side effects of the first, and of whatever came between them."""

    graph: Graph
    stored: Sequence[Any]
    baseline: Baseline
    definitions: Definitions
    report: Report
    trusts_script: bool
    """Whether the script is as it was, so that what it has made otherwise is due to chance."""
    objects: dict[int, Any] = field(default_factory=dict)
    optimized: Container[int] = ()
    """The parameters whose gradients a registered optimizer restores."""

    def run(self, present: Snapshot, frames: Mapping[str, types.FrameType]) -> dict[str, dict[Any, Any]]:
        """Returns each scope's values."""
        self._present, self._is_first = present, not self.objects
        self._filler = Filler(self.stored, self.baseline, self.report, self.trusts_script, self.optimized)
        self._done: set[int] = set()
        self._bound: set[int] = set()
        self._replaced: set[int] = set()
        """Objects that could not be restored where they are. Whatever holds one gets the new one."""
        self._taken = set(map(id, self.objects.values()))
        self._to_fill: collections.deque[Callable[[], None]] = collections.deque()
        self._to_advance: collections.deque[Callable[[], None]] = collections.deque()
        self._to_place: collections.deque[Callable[[], None]] = collections.deque()
        scopes = [(present.scopes[name], each) for name, each in self.graph.scopes.items() if name in present.scopes]
        for scope, saved in scopes:
            self._keep_cells(scope, saved)
        results = {scope.key: self._fill_scope(scope, saved, frames.get(scope.key)) for scope, saved in scopes}
        while work := self._to_fill or self._to_advance or self._to_place:
            # An iterator's parts come after it in their queue, and have to be in place before it.
            (work.pop if work is self._to_place else work.popleft)()()
        return results

    def _keep_cells(self, scope: Node, saved: Mapping[Any, Any]) -> None:
        """A running function cannot be given others."""
        for key, node in scope.slots.items():
            part = saved.get(key)
            if type(node) is Node and node.kind is Kind.CELL and type(part) is list and part[0] == NODE:
                self.objects[part[1]] = node.value

    def _fill_scope(self, scope: Node, saved: Mapping[Any, Any], frame: types.FrameType | None) -> dict[Any, Any]:
        known = self.baseline.of(scope)
        marks = self.baseline.marks_of(scope.key) if known else _ALL
        values = self._slots(scope, saved, known, marks, scope.key)
        making.write_scope(
            scope.value or frame, {key: each for key, each in values.items() if each is not _now(scope, key)}
        )
        return values

    def _slots(
        self, node: Node, saved: Mapping[Any, Any], known: Known | None, marks: Container[Any], origin: str | None
    ) -> dict[Any, Any]:
        """The values for those that are to be set. The objects in the others are restored where they are."""
        values = {}
        for key, part in saved.items():
            present = node.slots.get(key, ABSENT)
            if key in node.hidden:
                continue
            is_wanted = key in marks or (self.trusts_script and (origin, key) in self.baseline.derived)
            is_clock = type(part) is list and part[0] == CLOCK
            if is_clock and type(present) is not type(value := read_value(part[2])) and is_wanted:
                values[key] = value if node.kind is Kind.DICT else reading_now(part[1], value)
            if is_clock:
                continue
            value = self._part(
                part, present, known and known.slots.get(key, MISSING), is_wanted, lambda: node.path_of(key)
            )
            is_process = (
                type(present) is Node and present.kind is Kind.PROCESS and not (type(part) is list and part[0] == NODE)
            )
            if value is MISSING or is_process:
                continue
            if is_wanted or self._is_replaced(present):
                values[key] = value
            elif isinstance(value, int | float) and isinstance(present, int | float) and not is_same(value, present):
                self.report.differing.add(node.path_of(key))
        return values

    def _part(self, part: Any, present: Any, token: Any, is_needed: bool, path: Callable[[], str]) -> Any:
        if type(part) is not list:
            return part
        if part[0] == NODE:
            return self._object(part[1], present if type(present) is Node else None, is_needed, path)
        if part[0] == KEEP:
            return MISSING if present is ABSENT else present.value if type(present) is Node else present
        if part[0] == AS_MADE:
            return MISSING if token is None or token is ABSENT or type(token) is Known else token
        return ABSENT if part[0] == UNBOUND else read_value(part)

    def _items(
        self, node: Node | None, parts: Sequence[Any], known: Known | None, is_needed: bool, path: Callable[[], str]
    ) -> list[Any]:
        present = itertools.chain(() if node is None or node.is_bulk else node.items or (), itertools.repeat(ABSENT))
        tokens = itertools.chain(known.items or () if known and not known.is_bulk else (), itertools.repeat(MISSING))
        return [self._part(*each, is_needed, path) for each in zip(parts, present, tokens, strict=False)]

    def _object(self, number: int, candidate: Node | None, is_needed: bool, path: Callable[[], str]) -> Any:
        if number in self._done:
            return self.objects[number]
        saved = Saved(*self.graph.nodes[number])
        known = self.baseline.by_origin.get(saved.origin) if saved.origin else None
        node = self._match(number, saved, known, candidate)
        if node is None and not is_needed:
            return MISSING
        # Until it is made: one that is made from its parts may be among them.
        self._done.add(number)
        self.objects[number] = MISSING
        is_own = node is not None and saved.origin is not None and saved.kind != Kind.GENERATOR
        marks = self.baseline.marks_of(saved.origin) if is_own else _ALL
        if is_own and node and known is None and (known := self.baseline.of(node)):
            self.baseline.learn({known.origin: self.baseline.marks.get(saved.origin or "", ())})
            marks = self.baseline.marks_of(known.origin)
        self.objects[number] = value = self._restore(number, saved, node, known, marks, path)
        if value is not MISSING:
            self._taken.add(id(value))
            is_another = node is not None and value is not node.value
            self._replaced |= {id(node.value)} if node and is_another else set()
            if known and (known.get() is None or (node and is_another and known.get() is node.value)):
                self.baseline.attach(known, value)
        elif saved.kind != Kind.PROCESS and not (saved.kind == Kind.NAMED and candidate):
            self.report.lost.add(path())
        return value

    def _match(self, number: int, saved: Saved, known: Known | None, candidate: Node | None) -> Node | None:
        """The object that is there for it: the one with its origin, or else the new one that is in its place."""
        value = self.objects.get(number, MISSING)
        if (
            value is MISSING
            and known
            and (made := known.get()) is not None
            and making.becomes(made, saved, self.definitions)
        ):
            value = made
        if value is not MISSING:
            seen = self._present.walk_from(value, candidate or Node(None, Kind.SCOPE, "", None, "", 0), "")
            return seen if type(seen) is Node else None
        if candidate is None or name_of(type(candidate.value)) != saved.type:
            return None
        is_free = self.baseline.of(candidate) is None or (saved.origin is not None and known is None)
        return candidate if is_free and id(candidate.value) not in self._taken else None

    def _restore(
        self,
        number: int,
        saved: Saved,
        node: Node | None,
        known: Known | None,
        marks: Container[Any],
        path: Callable[[], str],
    ) -> Any:
        kind, present = Kind(saved.kind), MISSING if node is None else node.value
        if node and node.kind is Kind.PROCESS:
            return present
        if kind in _WITH_PARTS:
            value = present if node else making.empty(saved, self.definitions)
            if value is not MISSING:
                # Read as it is now, since what it is made of may be found by its places.
                node = node or self._present.walk_from(value, Node(None, Kind.SCOPE, "", None, "", 0, path()), "")
                self._to_fill.append(functools.partial(self._fill, node, saved, known, marks))
            return value
        match kind:
            case Kind.ARRAY:
                content = saved.detail[2]
                owner = (
                    self._part(content[1], ABSENT, None, True, path) if content and content[0] == "view" else MISSING
                )
                is_filled = not self._is_first and node is not None and marks is _ALL
                return self._filler.array(saved, node, known, marks, owner, self.definitions, path, is_filled)
            case Kind.RANDOM:
                return self._filler.random(saved, present, WHOLE in marks)
            case Kind.TUPLE:
                return self._tuple(saved, node, known, marks, path)
            case Kind.FUNCTION:
                return self._function(saved, node, known, marks, path)
            case Kind.NAMED:
                parts = self._items(node, saved.items or (), known, node is None, path)
                return present if node and marks is not _ALL else making.named(saved, parts, present, self.definitions)
            case Kind.GENERATOR:
                return self._generator(saved, node, path, number in self._bound)
            case Kind.ITERATOR:
                parts = self._items(node, saved.items or (), None, True, path)
                if any(each is MISSING for each in parts):
                    return present
                value = iterators.reuse_or_make(node and present, parts, saved.detail)
                self._to_place.append(functools.partial(iterators.put_in_place, value, parts, saved.detail))
                return value
            case Kind.LOADER:
                named = {
                    key: self._part(each, node.slots.get(key) if node else None, None, True, path)
                    for key, each in saved.slots.items()
                }
                value = present if node else making.empty_loader(saved, named)
                if self._is_first and value is not MISSING:
                    self._to_place.appendleft(
                        functools.partial(self._filler.loader, value, named, saved.detail, path())
                    )
                return value
            case Kind.FILE if node and node.kind is not Kind.PROCESS:
                present.seek(saved.detail)
            case Kind.SEALED if known and known.digest != saved.detail:
                self.report.differing.add(path())
        return present

    def _fill(self, node: Node, saved: Saved, known: Known | None, marks: Container[Any]) -> None:
        value, is_whole = node.value, WHOLE in marks
        slots = self._slots(node, saved.slots, known, _ALL if is_whole else marks, saved.origin)
        if type(attributes := slots.pop(VARS, None)) is dict and attributes is not vars(value):
            self._to_advance.append(functools.partial(vars(value).update, attributes))
        kept = {key for key, each in node.slots.items() if type(each) is Node and each.kind is Kind.PROCESS}
        gone = [key for key in node.slots if key not in saved.slots and key not in kept and (is_whole or key in marks)]
        items = self._content(node, saved, known, marks)
        if saved.kind == Kind.OBJECT:
            if saved.detail is not None:
                # First, since it may give its owner other containers than those that others refer to.
                value.load_state_dict(thaw(self.stored[saved.detail]))
            making.write_attributes(value, slots, gone)
            if slots and issubclass(type(value), nn.Module):
                self._to_place.append(functools.partial(note_hooks, value))
        elif saved.kind == Kind.CELL:
            making.write_cell(value, slots)
        elif saved.kind == Kind.DICT:
            is_changed = is_whole or slots or gone
            making.write_dict(
                value, slots, gone, items, list(saved.slots) if is_changed else [], is_whole and bool(node.items)
            )
        elif items is not None:
            making.write_list(value, items)

    def _content(self, node: Node | None, saved: Saved, known: Known | None, marks: Container[Any]) -> list[Any] | None:
        """Its items, or for a dict its keys and then its values. None if they stay as they are."""

        def path() -> str:
            return f"{node.path}[...]" if node else "an item"

        detail = saved.detail if isinstance(saved.detail, dict) else {}
        if "columns" in detail:
            earlier = known.items if known and known.is_bulk else None
            present = node.items if node and node.is_bulk else None
            columns = [
                self._column(each, earlier and earlier[place], present and present[place], node, path)
                for place, each in enumerate(detail["columns"])
            ]
            return None if None in columns else [*itertools.chain.from_iterable(columns)]  # type: ignore[arg-type]
        if "digest" in detail:
            if known is None or known.digest != detail["digest"]:
                self.report.differing.add(node.path if node else "a list")
            if INSIDE in marks and marks is not _ALL:
                self.report.lost.add(path())
            return [*itertools.chain.from_iterable(known.items)] if WHOLE in marks and known and known.items else None
        if saved.items is None:
            return None
        items = self._items(node, saved.items, known, WHOLE in marks, path)
        if WHOLE in marks or (node and any(map(self._is_replaced, node.parts()))):
            return items
        if node and len(items) != len(node.items or ()):
            self.report.differing.add(node.path)
        return None

    def _column(
        self, column: Mapping[str, Any], earlier: Any, present: Any, node: Node | None, path: Callable[[], str]
    ) -> list[Any] | None:
        if "numbers" in column:
            return self.stored[column["numbers"]].tolist()  # type: ignore[no-any-return]
        # Others may hold on to an object among them, so one that is in its place is restored there.
        candidates: Iterable[Any] = itertools.repeat(ABSENT)
        if node and present and "places" not in column and any(type(each) is list for each in column["items"][:1]):
            seen = [self._present.see(each, node, place) for place, each in enumerate(present)]
            self._present.walk()
            candidates = itertools.chain(seen, candidates)
        new = iter([self._part(*each, None, True, path) for each in zip(column["items"], candidates, strict=False)])
        if "places" not in column:
            return list(new)
        with contextlib.suppress(IndexError, TypeError):
            return [earlier[place] if place >= 0 else next(new) for place in self.stored[column["places"]].tolist()]
        self.report.lost.add(path())
        return None

    def _tuple(
        self, saved: Saved, node: Node | None, known: Known | None, marks: Container[Any], path: Callable[[], str]
    ) -> Any:
        items = self._content(node, saved, known, marks)
        if node and (items is None or making.has_items(node, items)):
            return node.value
        return MISSING if items is None else making.composed(saved, items, self.definitions)

    def _function(
        self, saved: Saved, node: Node | None, known: Known | None, marks: Container[Any], path: Callable[[], str]
    ) -> Any:
        if node and marks is _ALL and self.definitions.name_of_code(node.value.__code__, None) != saved.detail:
            node = None
        holder = node or Node(None, Kind.FUNCTION, path(), None, "", 0, "")
        parts = self._slots(holder, saved.slots, known, marks if node else _ALL, saved.origin)
        return making.function(node and node.value, saved, parts, self.definitions)

    def _generator(self, saved: Saved, node: Node | None, path: Callable[[], str], is_bound: bool) -> Any:
        if saved.detail is None:
            if node is None:
                return (each for each in range(0))
            node.value.close()
            return node.value
        name, stop = saved.detail
        generator = node.value if node and node.detail else None
        if generator and node and self.definitions.name_of_code(generator.gi_code, node.detail[1]) != name:
            generator = None
        code = self.definitions.find_code(name)
        # It cannot be taken back to an earlier `yield`, though it may come round to it.
        if generator is None or (
            code and node and not is_bound and iterators.stop_of(generator.gi_code, node.detail[0]) > stop
        ):
            if code is None:
                return MISSING
            names = [each for each in (*iterators.parameters_of(code[0]), *code[0].co_freevars) if each in saved.slots]
            variables = {each: self._part(saved.slots[each], ABSENT, None, True, path) for each in names}
            if any(each is MISSING for each in variables.values()):
                return MISSING
            cells = [types.CellType(variables.get(each)) for each in code[0].co_freevars]
            generator = iterators.start(*code, cells, variables)
        self._to_advance.append(functools.partial(self._advance, generator, saved, path()))
        return generator

    def _advance(self, generator: Any, saved: Saved, path: str) -> None:
        stack = [Saved(*self.graph.nodes[each[1]]) for each in saved.items or () if each[0] == NODE]
        tables = [
            each.detail[1][0] for each in stack if each.kind == Kind.ITERATOR and each.detail[0] == iterators.TABLE
        ]
        if not iterators.advance(generator, saved.detail[1], tables):
            self.report.lost.add(path)
            return
        self._present.forget_iterators()
        node = self._present.walk_from(generator, Node(None, Kind.SCOPE, "", None, "", 0, path), "")
        # What its loops hold cannot be exchanged, so that has to be restored where it is.
        for part, present in zip(saved.items or (), node.items, strict=False):
            self._bind(part, present)
        held = [each.value for each in node.items]
        if list(map(id, self._items(node, saved.items or (), None, True, lambda: path))) != list(map(id, held)):
            self.report.lost.add(path)
        values = self._slots(node, saved.slots, None, _ALL, None)
        making.write_scope(
            generator.gi_frame, {key: each for key, each in values.items() if each is not _now(node, key)}
        )

    def _is_replaced(self, part: Any) -> bool:
        return type(part) is Node and id(part.value) in self._replaced

    def _bind(self, part: Any, present: Any) -> None:
        if type(part) is not list or part[0] != NODE or type(present) is not Node or part[1] in self._done:
            return
        saved = Saved(*self.graph.nodes[part[1]])
        if present.kind in ITERATORS and saved.type == name_of(type(present.value)):
            self.objects[part[1]] = present.value
            self._bound.add(part[1])
            for inner in (
                zip(saved.items or (), present.items or (), strict=False) if saved.kind == Kind.ITERATOR else ()
            ):
                self._bind(*inner)


def _now(node: Node, key: Any) -> Any:
    part = node.slots.get(key, MISSING)
    return part.value if type(part) is Node else part
