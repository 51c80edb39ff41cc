"""Holding a snapshot still, so that it can be saved later as it was then."""

import io
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from busrun.data.survey import private_generators
from busrun.found import arrays
from busrun.found.baseline import SMALL_BYTES
from busrun.found.kinds import ITERATORS, Kind
from busrun.found.node import Context, Node
from busrun.found.snapshot import Snapshot, reachable_from
from busrun.state.plain import freeze, thaw
from busrun.state.randomness import GLOBAL_GENERATORS, Generators
from busrun.state.staging import Staging
from busrun.torch_compat import loader_iterators

WAITING = b"waiting"
_MOST_COPIED_BYTES = 16 * 2**20
_MOST_INDEX_BYTES = 64 * 2**20


@dataclass
class Moment:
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


def hold(snapshot: Snapshot, loader: Any, registered: Container[int], is_for_later: bool, is_replayed: bool) -> Moment:
    """`loader` is its node. For later, small arrays are copied. Weights and large ones are read when it is saved."""
    moment = Moment(snapshot, is_replayed=is_replayed)
    moment.fed = {id(each.value) for each in reachable_from(loader, lambda node: node.kind is not Kind.FUNCTION)}
    nodes = list(snapshot.nodes.values())
    for node in nodes:
        if node.kind is Kind.LOADER and not moment.replays(node):
            _hold_loader(node, snapshot)
        elif node.kind is Kind.OPAQUE and _hold_owner(node, snapshot, registered):
            moment.covered.add(id(node.value))
    if is_for_later:
        found = [node for node in nodes if node.kind is Kind.ARRAY]
        moment.trainable = {id(node.value) for node in found if getattr(node.value, "requires_grad", False)}
        _copy_small([node for node in found if not node.context & Context.WEIGHTS and arrays.is_readable(node.value)])
    return moment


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


def _hold_loader(node: Node, snapshot: Snapshot) -> None:
    iterator = node.value
    if not loader_iterators.has_workers(iterator):
        return
    try:
        if not loader_iterators.reads_stream(iterator):
            node.slots[WAITING] = snapshot.walk_from(loader_iterators.waiting_batches(iterator), node, WAITING)
        if WAITING in node.slots or node.detail["is_idle"]:
            node.detail["workers"] = loader_iterators.ask_workers(iterator, swap_random_state, None)
    except Exception:
        # Its workers have died, or its batches cannot be copied.
        node.kind, node.slots = Kind.OPAQUE, {}


def swap_random_state(sources: Any, wanted: bytes | None) -> bytes:
    """In a loader's worker: set its generators if that is `wanted`, and say how they stand."""
    generators, file = Generators(GLOBAL_GENERATORS | private_generators({"sources": sources})), io.BytesIO()
    if wanted:
        generators.restore(thaw(torch.load(io.BytesIO(wanted), weights_only=True)))
    torch.save(freeze(generators.states(), "", Staging().copy), file)
    return file.getvalue()
