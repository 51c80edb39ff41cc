"""Putting a stored graph back into the script: in place where its objects are there, and else by making them."""

import types
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

from busrun.found import containers, filling, making, positions
from busrun.found.baseline import INSIDE, WHOLE, Baseline
from busrun.found.graph import Saved
from busrun.found.kinds import Kind
from busrun.found.matching import ALL, Match, Restoration, Round, changed
from busrun.found.node import Node
from busrun.found.snapshot import Snapshot


def restore_graph(
    whole: Restoration, present: Snapshot, frames: Mapping[str, types.FrameType], optimized: Container[int]
) -> dict[str, dict[Any, Any]]:
    """One round. Returns what each scope's variables were set to."""
    round, results = Round(whole, present, optimized, _restore), {}
    scopes = [(present.scopes[name], each) for name, each in whole.graph.scopes.items() if name in present.scopes]
    for scope, saved in scopes:
        for key, node in scope.slots.items():
            # A running function cannot be given other cells.
            if type(node) is Node and node.kind is Kind.CELL and round.saved(saved.get(key)):
                whole.objects[saved[key][1]] = node.value
    for scope, saved in scopes:
        known = whole.baseline.of(scope)
        results[scope.key] = round.slots(scope, saved, known, whole.baseline.marks_of(scope.key) if known else ALL)
        making.write_scope(scope.value or frames.get(scope.key), changed(scope, results[scope.key]))
    round.finish()
    return results


def obstacle_among(stored: Iterable[Any], present: Snapshot, baseline: Baseline) -> str | None:
    """One that had not changed by then, and so was not saved, but has by now."""
    for saved in (Saved(*each) for each in stored):
        known, marks = baseline.by_origin.get(saved.origin or ""), baseline.marks_of(saved.origin)
        if known is None or (node := present.nodes.get(id(known.get()))) is None:
            continue
        is_bare = saved.kind == Kind.ARRAY and saved.detail[2] is None and saved.detail[3] is not None
        is_lost = is_bare and WHOLE in marks and known.spare is None and baseline.digest_of(node) != saved.detail[3]
        if is_lost or (INSIDE in marks and "digest" in (saved.detail or ())):
            name = present.rules.addresses.name_of(node.value) or node.path
            return (
                f"{name} has changed since, and was left out of the checkpoints before it first did. "
                "`busrun fork --at` reaches that step, in a process that makes it anew."
            )
    return None


def _restore(round: Round, match: Match) -> Any:
    if match.node and match.node.kind is Kind.PROCESS:
        return match.present
    return _RESTORERS.get(match.saved.kind, _leave)(round, match)


def _leave(round: Round, match: Match) -> Any:
    if match.saved.kind == Kind.SEALED and match.known and match.known.digest != match.saved.detail:
        round.report.differing.add(match.path())
    return match.present


_RESTORERS: dict[str, Callable[[Round, Match], Any]] = {
    **dict.fromkeys((Kind.OBJECT, Kind.DICT, Kind.LIST, Kind.CELL), containers.restore_holder),
    Kind.TUPLE: containers.restore_tuple,
    Kind.FUNCTION: containers.restore_function,
    Kind.NAMED: containers.restore_named,
    Kind.ARRAY: filling.restore_array,
    Kind.MAPPED: filling.restore_mapped,
    Kind.RANDOM: filling.restore_random,
    Kind.GENERATOR: positions.restore_generator,
    Kind.ITERATOR: positions.restore_iterator,
    Kind.LOADER: positions.restore_loader,
    Kind.FILE: positions.restore_file,
}
