"""Restoring what is nothing but its parts: objects, dicts, lists, tuples, cells and functions."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from busrun.found import making
from busrun.found.baseline import INSIDE, WHOLE
from busrun.found.kinds import Kind
from busrun.found.making import MISSING
from busrun.found.matching import ALL, Match, Round
from busrun.found.node import ABSENT, VARS, Node
from busrun.state.plain import thaw
from busrun.torch_compat.objects import note_hooks
from busrun.torch_compat.parametrizations import fit_class


def restore_holder(round: Round, match: Match) -> Any:
    """It is filled later, since its parts may lead back to it."""
    value = match.present if match.node else making.empty(match.saved, round.definitions)
    if value is not MISSING:
        node = match.node or round.read(value, match.path())
        round.to_fill.append(functools.partial(_fill, round, match._replace(node=node), node))
    return value


def restore_tuple(round: Round, match: Match) -> Any:
    items = _content(round, match)
    if match.node and (items is None or making.has_items(match.node, items)):
        return match.present
    return MISSING if items is None else making.composed(match.saved, items, round.definitions)


def restore_function(round: Round, match: Match) -> Any:
    node, saved = match.node, match.saved
    if node and match.marks is ALL and round.definitions.name_of_code(node.value.__code__, None) != saved.detail:
        node = None
    holder = node or Node(None, Kind.FUNCTION, match.path(), None, "", 0, "")
    parts = round.slots(holder, saved.slots, match.known, match.marks if node else ALL)
    return making.function(node and node.value, saved, parts, round.definitions)


def restore_named(round: Round, match: Match) -> Any:
    parts = round.items(match, is_needed=match.node is None)
    if match.node and match.marks is not ALL:
        return match.present
    return making.named(match.saved, parts, match.present, round.definitions)


def _fill(round: Round, match: Match, node: Node) -> None:
    value, saved, marks = node.value, match.saved, match.marks
    is_whole = WHOLE in marks
    if saved.kind == Kind.OBJECT and saved.detail is not None:
        # First, since it may give its owner other containers than those that others refer to.
        value.load_state_dict(thaw(round.whole.stored[saved.detail]))
    slots = round.slots(node, saved.slots, match.known, ALL if is_whole else marks)
    if (attributes := slots.pop(VARS, None)) is value:
        value.__dict__ = value
    elif type(attributes) is dict and attributes is not vars(value):
        round.to_advance.append(functools.partial(vars(value).update, attributes))
    kept = {key for key, each in node.slots.items() if type(each) is Node and each.kind is Kind.PROCESS}
    gone = [key for key in node.slots if key not in saved.slots and key not in kept and (is_whole or key in marks)]
    items = _content(round, match)
    if saved.kind == Kind.OBJECT:
        making.write_attributes(value, slots, gone)
        if issubclass(type(value), nn.Module):
            round.to_place.append(functools.partial(fit_class, value))
            round.to_place += [functools.partial(note_hooks, value)] if slots else []
    elif saved.kind == Kind.CELL:
        making.write_cell(value, slots)
    elif saved.kind == Kind.DICT:
        items = [] if items is None and is_whole and node.items else items
        key_for = round.present.rules.addresses.key_for
        order = [*map(key_for, saved.slots)] if is_whole or slots or gone else []
        making.write_dict(value, {key_for(key): slots[key] for key in slots}, [*map(key_for, gone)], items, order)
    elif items is not None:
        making.write_list(value, items)


def _content(round: Round, match: Match) -> list[Any] | None:
    """Its items, or for a dict its keys and then its values. None if they stay as they are."""
    _, saved, node, known, marks, path = match
    detail = saved.detail if isinstance(saved.detail, dict) else {}
    is_whole = WHOLE in marks or round.is_derived(known, WHOLE)
    if "columns" in detail:
        if not (is_whole or INSIDE in marks):
            return None
        columns = [_column(round, match, place, each) for place, each in enumerate(detail["columns"])]
        return None if None in columns else [*itertools.chain.from_iterable(filter(None, columns))]
    if "digest" in detail:
        if known is None or known.digest != detail["digest"]:
            round.report.differing.add(path())
        if INSIDE in marks and marks is not ALL:
            round.report.lost.add(path())
        return [*itertools.chain.from_iterable(known.items)] if WHOLE in marks and known and known.items else None
    if saved.items is None:
        return None
    items = round.items(match._replace(path=lambda: f"{path()}[...]"), is_needed=is_whole)
    if is_whole or (node and any(map(round.is_replaced, node.parts()))):
        return items
    if node and len(items) != len(node.items or ()):
        round.report.differing.add(path())
    return None


def _column(round: Round, match: Match, place: int, column: Mapping[str, Any]) -> list[Any] | None:
    node, known, stored = match.node, match.known, round.whole.stored
    if "numbers" in column:
        return stored[column["numbers"]].tolist()  # type: ignore[no-any-return]
    # Others may hold on to an object among them, so one that is in its place is restored there.
    present: Iterable[Any] = ()
    if node and node.is_bulk and node.items and "places" not in column and list in map(type, column["items"][:1]):
        present = [round.present.see(each, node, index) for index, each in enumerate(node.items[place])]
        round.in_their_places.update(map(id, node.items[place]))
        round.present.walk()
    pairs = zip(column["items"], itertools.chain(present, itertools.repeat(ABSENT)), strict=False)
    new = iter([round.part(part, here, match.path) for part, here in pairs])
    if "places" not in column:
        return list(new)
    earlier = known.items[place] if known and known.is_bulk and known.items else []
    with contextlib.suppress(IndexError):
        return [earlier[index] if index >= 0 else next(new) for index in stored[column["places"]].tolist()]
    round.report.lost.add(match.path())
    return None
