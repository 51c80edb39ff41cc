"""Holding a snapshot still, so that it can be saved later as it was then."""

import itertools
import types
from collections.abc import Callable, Container

import torch
from msgspec import Struct, field
from torch import nn

from busrun.data import worker_copies, worker_randomness
from busrun.found import arrays
from busrun.found.baseline import SMALL_BYTES
from busrun.found.frames import LOOPS
from busrun.found.kinds import ITERATORS, Kind
from busrun.found.node import Context, Node
from busrun.found.snapshot import Snapshot, reachable_from
from busrun.state.plain import freeze
from busrun.state.staging import Staging
from busrun.torch_compat import loader_iterators

WAITING, OUTDATED = b"waiting", b"outdated"
_STAND_INS: dict[type, Callable[[], object]] = {
    types.GeneratorType: lambda: (each for each in range(0)),
    enumerate: lambda: enumerate(()),
    zip: zip,
    map: lambda: map(str, ()),
    filter: lambda: filter(None, ()),
    itertools.islice: lambda: itertools.islice((), 0),
    itertools.chain: itertools.chain,
}
_MOST_COPIED_BYTES = 16 * 2**20
_MOST_INDEX_BYTES = 64 * 2**20


class Moment(Struct):
    snapshot: Snapshot
    fed: set[int] = field(default_factory=set)
    """The objects that the training batches come from, by id."""
    is_replayed: bool = True
    """Whether the iterators among those get to their places by going through the epoch again."""
    covered: set[int] = field(default_factory=set)
    """What busrun cannot look into, but a `state_dict` around it can."""
    trainable: set[int] | None = None

    def replays(self, node: Node) -> bool:
        return self.is_replayed and node.kind in ITERATORS and id(node.value) in self.fed


def fed_by(scope: Node | None) -> list[Node]:
    """What the training batches come from."""
    return [*reachable_from(scope, lambda node: node.kind is not Kind.FUNCTION)][1:]


def hold(
    snapshot: Snapshot, feed: Node | None, registered: Container[int], is_for_later: bool, is_replayed: bool
) -> Moment:
    """`feed` is the loader's scope. For later, small arrays are copied, and large ones are read when it is saved."""
    moment = Moment(snapshot, {id(each.value) for each in fed_by(feed)}, is_replayed)
    nodes = list(snapshot.nodes.values())
    for node in nodes:
        if node.kind is Kind.LOADER and not moment.replays(node):
            if _hold_loader(node, snapshot):
                continue
            if id(node.value) in moment.fed:
                moment.is_replayed = True
            else:
                node.kind, node.slots = Kind.OPAQUE, {}
        elif node.kind is Kind.OPAQUE and _hold_owner(node, snapshot, registered):
            moment.covered.add(id(node.value))
    if is_for_later:
        _let_go_of_loops(snapshot)
        found = [node for node in nodes if node.kind is Kind.ARRAY]
        moment.trainable = {id(node.value) for node in found if getattr(node.value, "requires_grad", False)}
        _copy_small([node for node in found if not node.context & Context.WEIGHTS and arrays.is_readable(node.value)])
    return moment


def _let_go_of_loops(snapshot: Snapshot) -> None:
    """A `break` shows only when its loop's iterator is freed. What is saved of those has been read already."""
    for node in reachable_from(snapshot.scopes.get(LOOPS), lambda each: each.kind in (Kind.SCOPE, Kind.ITERATOR)):
        leads_on = node.kind in (Kind.ITERATOR, Kind.PROCESS) and type(node.value) in _STAND_INS
        if leads_on and any(
            each.kind is Kind.PROCESS for each in reachable_from(node, lambda each: each.kind is Kind.ITERATOR)
        ):
            del snapshot.nodes[id(node.value)]
            node.value = _STAND_INS[type(node.value)]()
            snapshot.nodes[id(node.value)] = node


def _copy_small(nodes: list[Node]) -> None:
    room = _MOST_COPIED_BYTES
    for node in nodes:
        size = arrays.size_of(node.value)
        if arrays.holds_indices(node.value) and size <= _MOST_INDEX_BYTES:
            node.detail = arrays.copy_of(node.value)
        elif size <= min(SMALL_BYTES, room) and not isinstance(node.value, nn.Parameter):
            node.detail, room = arrays.copy_of(node.value), room - size


def _hold_owner(node: Node, snapshot: Snapshot, registered: Container[int]) -> bool:
    owner = node.parent
    while owner and owner.kind is not Kind.SCOPE:
        kind = type(owner.value)
        if owner.kind is Kind.OBJECT and not issubclass(kind, nn.Module | torch.optim.Optimizer):
            if snapshot.rules.sorter.is_own(kind) and hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"):
                try:
                    owner.detail = owner.detail or [freeze(owner.value.state_dict(), "", Staging().copy_with_device)]
                except Exception:
                    return False
                return True
            if id(owner.value) in registered:
                return True
        owner = owner.parent
    return False


def _is_found(owner: object, name: str, snapshot: Snapshot) -> bool:
    """Or has been deleted."""
    node = snapshot.nodes.get(id(owner))
    return node is not None and (name in node.slots or name not in vars(owner))


def _hold_loader(node: Node, snapshot: Snapshot) -> bool:
    """False if its workers have died, or its batches cannot be copied."""
    iterator = node.value
    is_stream = loader_iterators.reads_stream(iterator)
    changed = worker_copies.outdated_in(iterator) if loader_iterators.has_workers(iterator) else []
    if outdated := [each for each in changed if _is_found(each[0], each[1], snapshot)]:
        node.slots[OUTDATED] = snapshot.walk_from(outdated, node, OUTDATED)
    if not loader_iterators.has_workers(iterator) or (is_stream and not node.detail["is_idle"]):
        return True
    ahead = loader_iterators.tasks_ahead(iterator)
    none_ahead = [0] * len(ahead)
    try:
        states = loader_iterators.ask_workers(
            iterator, worker_randomness.state_before, none_ahead if is_stream else ahead
        )
        if not all(states):
            # Those that it was asked for before it took notes are saved as they are.
            node.slots[WAITING] = snapshot.walk_from(loader_iterators.waiting_batches(iterator), node, WAITING)
            states = loader_iterators.ask_workers(iterator, worker_randomness.state_before, none_ahead)
            worker_randomness.have_it_noted(iterator)
    except Exception:
        return False
    node.detail["workers"] = states
    return all(states)
