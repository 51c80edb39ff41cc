"""Turning snapshots into the stored graph, and noticing what cannot go into it."""

import collections
import enum
import types
from collections.abc import Callable, Collection, Container
from typing import Any

import numpy as np
import torch
from msgspec import Struct, field
from torch import nn

from busrun.found import arrays, bulk, iterators, mapped
from busrun.found.baseline import INSIDE, SMALL_BYTES, WHOLE, Baseline, Known
from busrun.found.definitions import Definitions
from busrun.found.graph import AS_MADE, CLOCK, KEEP, NODE, UNBOUND, Graph, Saved
from busrun.found.kinds import ITERATORS, Kind, name_of
from busrun.found.moments import Moment
from busrun.found.node import ABSENT, Context, Node
from busrun.found.values import PROCESS_ID, TEXTS, clock_of, write_value
from busrun.protocol.model import SCALARS
from busrun.state.randomness import write_state
from busrun.state.shards import is_sharded
from busrun.state.staging import Staging
from busrun.state.weights import bytes_of
from busrun.torch_compat import loader_iterators

_PARAMETER = name_of(nn.Parameter)
_INLINE_BYTES = 4096
# Of arrays that have not changed, which are saved only so that an abort can return to before they do.
_ROOM_FOR_UNCHANGED, _ROOM_FOR_FROZEN_WEIGHTS = 16 * 2**20, 2**30
# And of large ones that the script has made between two loops, perhaps of the weights.
_DERIVED, _ROOM_FOR_DERIVED = -1, 64 * 2**20


class Knowledge(Struct):
    """What the encoder goes by."""

    baseline: Baseline
    definitions: Definitions
    timed: Container[tuple[str, str]]
    opened: Container[str]
    """These two are the search's own, and grow as it meets more code."""
    weights: Collection[int] = ()
    """The tensors of registered modules."""
    may_lack_weights: bool = False
    """Whether their state dicts have fewer entries than that."""
    end_of_base: Collection[int] = ()
    """The few tensors of an adapter's frozen base that are saved."""
    has_own_gradient: Callable[[torch.Tensor], bool] = lambda _: False
    columns: dict[int, tuple[list[Any], Any]] = field(default_factory=dict)
    """Large lists of numbers as they were last packed, by the id of their copy, which stays while they do."""


class Encoder:
    """An object has the same number in each graph of one encoder."""

    def __init__(self, knowledge: Knowledge, staging: Staging | None) -> None:
        """With no `staging`, it leaves out weights, iterators and all that is large."""
        self.tensors: list[Any] = []
        self.unsaved: dict[Node, str] = {}
        self._knowledge, self._baseline, self._staging = knowledge, knowledge.baseline, staging
        self._owners: arrays.Owners | None = None
        self._weights: arrays.Owners | None = None
        self._numbers: dict[int, int] = {}
        self._kept_columns: dict[int, int] = {}
        self._arrays: dict[int, list[Any]] = {}
        self._room = {0: _ROOM_FOR_UNCHANGED, Context.WEIGHTS: _ROOM_FOR_FROZEN_WEIGHTS, _DERIVED: _ROOM_FOR_DERIVED}
        self._earlier_columns, knowledge.columns = knowledge.columns, {}

    def graph(self, moment: Moment, base: Graph | None = None) -> Graph:
        """Less the objects that are the same in `base`."""
        self._moment, self._owners, self._weights = moment, None, None
        self._unwritten: collections.deque[Node] = collections.deque()
        self._queued: set[int] = set()
        scopes: dict[str, dict[Any, Any]] = {}
        nodes: dict[int, Any] = {}
        # Going into many items may lead to further scopes.
        while self._unwritten or len(scopes) < len(moment.snapshot.scopes):
            for name, scope in list(moment.snapshot.scopes.items()):
                scopes[name] = scopes.get(name) or self._slots(scope, self._baseline.of(scope))
            while self._unwritten:
                node = self._unwritten.popleft()
                number, saved = self._numbers[id(node.value)], self._saved(node)
                if base is None or base.nodes.get(number) != saved:
                    nodes[number] = saved
        return Graph(scopes, nodes)

    def _part(self, part: Any, is_as_made: bool = False) -> Any:
        if type(part) is not Node:
            if is_as_made and isinstance(part, TEXTS):
                return [AS_MADE]
            return [UNBOUND] if part is ABSENT else write_value(part)
        if self._moment.replays(part) or (self._staging is None and _is_heavy(part)):
            return [KEEP]
        key = id(part.value)
        if key not in self._queued:
            self._queued.add(key)
            self._unwritten.append(part)
        return [NODE, self._numbers.setdefault(key, len(self._numbers))]

    def _slots(self, node: Node, known: Known | None) -> dict[Any, Any]:
        marks, timed, saved = self._baseline.marks_of(known.origin if known else None), self._knowledge.timed, {}
        for key, part in node.slots.items():
            if type(part) is bool and node.spot_of(key) in self._knowledge.opened:
                saved[key] = [KEEP]
            elif type(part) is Node or type(part) is bool or part is None:
                saved[key] = self._part(part)
            elif (clock := clock_of(node.spot_of(key), part, timed)) and (
                clock != PROCESS_ID or _only_seeds(node, key)
            ):
                saved[key] = [CLOCK, clock, write_value(part)]
            else:
                saved[key] = self._part(part, known is not None and key not in marks)
        return saved | {key: [KEEP] for key in node.hidden} if node.hidden else saved

    def _saved(self, node: Node) -> Saved:
        known, kind, value = self._baseline.of(node), node.kind, node.value
        origin = known.origin if known else None
        if kind is Kind.ARRAY:
            slots = self._slots(node, known) if node.slots else {}
            if type(value) is nn.Parameter and (brief := self._brief(value)):
                return Saved(kind, origin, _PARAMETER, slots, None, brief)
            return Saved(kind, origin, name_of(type(value)), slots, None, self._array(node, known))
        if node.is_bulk:
            items, detail = None, self._bulk(node, known)
        else:
            is_as_made = known is not None and WHOLE not in self._baseline.marks_of(origin)
            items = None if node.items is None else [self._part(each, is_as_made) for each in node.items]
            detail = self._detail(node, known)
        if kind is Kind.LIST:
            detail = {**(detail or {}), "most": getattr(value, "maxlen", None)}
        self._check(node, known)
        return Saved(kind, origin, name_of(type(value)), self._slots(node, known), items, detail)

    def _detail(self, node: Node, known: Known | None) -> Any:
        value, definitions = node.value, self._knowledge.definitions
        match node.kind:
            case Kind.OBJECT if node.detail and self._staging:
                return self._keep(node.detail[0])
            case Kind.RANDOM:
                device = str(value.device) if isinstance(value, torch.Generator) else None
                return [device, write_state(node.detail)]
            case Kind.FUNCTION:
                return definitions.name_of_code(value.__code__, None)
            case Kind.NAMED if isinstance(value, enum.Enum):
                return value.name
            case Kind.NAMED if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
                return name_of(value)
            case Kind.GENERATOR if node.detail:
                offset, module = node.detail
                return [definitions.name_of_code(value.gi_code, module), iterators.stop_of(value.gi_code, offset)]
            case Kind.LOADER:
                return {**node.detail, "settings": loader_iterators.settings_of(value)}
            case Kind.ITERATOR | Kind.FILE | Kind.MAPPED:
                return node.detail
            case Kind.SEALED:
                return known and known.digest
        return None

    def _bulk(self, node: Node, known: Known | None) -> dict[str, Any]:
        assert node.items
        marks = self._baseline.marks_of(known.origin if known else None)
        if known and WHOLE not in marks and INSIDE not in marks and (known.origin, WHOLE) not in self._baseline.derived:
            return {"digest": known.digest}
        earlier = known.items if known and known.is_bulk and INSIDE not in marks else None
        columns = zip(node.items, earlier or (None, None), strict=False)
        return {"columns": [self._column(node, items, before) for items, before in columns]}

    def _column(self, node: Node, items: list[Any], earlier: list[Any] | None) -> dict[str, Any]:
        assert node.items and self._staging
        cached = self._knowledge.columns.get(id(items)) or self._earlier_columns.get(id(items))
        if (numbers := cached[1] if cached else bulk.packed(items)) is not None:
            self._knowledge.columns[id(items)] = items, numbers
            if id(items) not in self._kept_columns:
                self._kept_columns[id(items)] = self._keep(torch.from_numpy(numbers))
            return {"numbers": self._kept_columns[id(items)]}
        column: dict[str, Any] = {}
        if earlier:
            places = bulk.places_in(earlier, items)
            column["places"] = self._keep(torch.from_numpy(places))
            items = [items[place] for place in np.flatnonzero(places < 0)]
        if not SCALARS.issuperset(map(type, items)):
            snapshot = self._moment.snapshot
            seen = [snapshot.see(each, node, place) for place, each in enumerate(items)]
            snapshot.walk()
            items = [self._part(each) for each in seen]
        return {**column, "items": items}

    def _brief(self, parameter: nn.Parameter) -> list[Any] | None:
        """For one whose values and gradient are saved elsewhere, as nearly all are. A model may have thousands."""
        knowledge, trainable, has_gradient = self._knowledge, self._moment.trainable, parameter.grad is not None
        if id(parameter) not in knowledge.weights or knowledge.may_lack_weights or parameter.is_meta:
            return None
        if has_gradient and knowledge.has_own_gradient(parameter):
            return None
        trains = parameter.requires_grad if trainable is None else id(parameter) in trainable
        return [arrays.describe(parameter), trains, None, None, has_gradient]

    def _array(self, node: Node, known: Known | None) -> list[Any]:
        """Its description, whether it trains, its content, its fingerprint if it has not changed, and its gradient."""
        value, trainable = node.value, self._moment.trainable
        trains = getattr(value, "requires_grad", False) if trainable is None else id(value) in trainable
        is_as_ever = node.detail is None or (
            known and known.digest and WHOLE not in self._baseline.marks_of(known.origin)
        )
        if not is_as_ever or (saved := self._arrays.get(id(value))) is None:
            saved = self._read_array(node, known)
            if is_as_ever:
                self._arrays[id(value)] = saved
        return [saved[0], trains and value.is_leaf, *saved[1:]]

    def _read_array(self, node: Node, known: Known | None) -> list[Any]:
        value, staging = node.value if node.detail is None else node.detail, self._staging
        gradient: int | None = None
        is_weight = id(node.value) in self._knowledge.weights
        if isinstance(value, torch.Tensor) and nn.parameter.is_lazy(value):
            return [None, None, None, None]
        if not arrays.is_readable(value):
            if not is_weight and (known is None or is_sharded(value)):
                self.unsaved[node] = "a sharded tensor" if is_sharded(value) else "an array whose values cannot be read"
            return [None, None, None, None]
        if staging and isinstance(node.value, torch.Tensor) and node.value.requires_grad and node.value.is_leaf:
            if (grad := node.value.grad) is None or not self._knowledge.has_own_gradient(node.value):
                gradient = grad is not None
            else:
                gradient = self._keep(staging.copy(grad, f"found/{len(self.tensors)}"))
        description = arrays.describe(value)
        # A `state_dict` of the script's own may leave out what trains.
        is_left_out = is_weight and staging and self._knowledge.may_lack_weights and not staging.has(value)
        if is_weight and not (is_left_out and value.requires_grad):
            return [description, None, None, gradient]
        is_unchanged = known and known.digest is not None and WHOLE not in self._baseline.marks_of(known.origin)
        may_be_view = not isinstance(node.value, nn.Parameter) and not (known and node.context)
        if found := self._find_owner(node.value) if may_be_view else self._find_weight_under(node):
            owner = self._part(self._moment.snapshot.nodes[id(found[0])])
            return [description, ["view", owner, found[1]], None, gradient]
        if known and is_unchanged:
            return [description, self._unchanged(node, value, known), known.digest, gradient]
        return [description, self._content_and_file(node, value), None, gradient]

    def _unchanged(self, node: Node, value: Any, known: Known) -> list[Any] | None:
        size, pool = arrays.size_of(value), node.context & Context.WEIGHTS
        if node.context & Context.BASE:
            return self._content(value) if id(node.value) in self._knowledge.end_of_base else None
        if node.context & Context.WRITTEN:
            # After a kill, its file has writes that a checkpoint from before the first of them has to undo.
            return self._content_and_file(node, value)
        if size > _INLINE_BYTES and (constant := arrays.constant_in(value)) is not None:
            return ["constant", constant]
        pool = _DERIVED if size > SMALL_BYTES and (known.origin, WHOLE) in self._baseline.derived else pool
        if size > self._room[pool] or (size > SMALL_BYTES and not pool):
            return None
        self._room[pool] -= size
        return self._content(value)

    def _content_and_file(self, node: Node, value: Any) -> list[Any]:
        return [*self._content(value), mapped.written_place(node.value)]

    def _content(self, value: Any) -> list[Any]:
        is_on_cpu = not isinstance(value, torch.Tensor) or value.is_cpu
        if self._staging is None or (arrays.size_of(value) <= _INLINE_BYTES and is_on_cpu and arrays.is_plain(value)):
            return ["bytes", bytes(bytes_of(arrays.as_tensor(value)))]
        tensor = value if isinstance(value, torch.Tensor) else arrays.as_tensor(value)
        return ["tensor", self._keep(self._staging.copy(tensor, f"found/{len(self.tensors)}"))]

    def _find_weight_under(self, node: Node) -> tuple[Any, list[Any]] | None:
        """After `a.data = b.data`, a parameter or a buffer outside the model changes along with one inside."""
        value = node.value
        if not node.is_weight_like or id(value) in self._knowledge.weights or self._staging is None:
            return None
        if self._weights is None:
            nodes = self._moment.snapshot.nodes
            self._weights = arrays.Owners(nodes[each].value for each in self._knowledge.weights if each in nodes)
        return self._weights.find(value)

    def _find_owner(self, value: Any) -> tuple[Any, list[Any]] | None:
        if self._owners is None:
            nodes = [each for each in self._moment.snapshot.nodes.values() if each.kind is Kind.ARRAY]
            nodes = [each for each in nodes if arrays.is_readable(each.value)]
            nodes.sort(
                key=lambda each: (
                    not self._baseline.of(each),
                    not isinstance(each.value, nn.Parameter),
                    -arrays.size_of(each.value),
                )
            )
            self._owners = arrays.Owners(each.value for each in nodes)
        found = self._owners.find(value)
        return (
            None if found and self._staging is None and _is_heavy(self._moment.snapshot.nodes[id(found[0])]) else found
        )

    def _keep(self, frozen: Any) -> int:
        self.tensors.append(frozen)
        return len(self.tensors) - 1

    def _check(self, node: Node, known: Known | None) -> None:
        value, definitions, moment = node.value, self._knowledge.definitions, self._moment
        if (
            id(value) in moment.fed
            or id(value) in moment.covered
            or (known and node.context & Context.DATA and node.kind not in (Kind.SEALED, Kind.MAPPED))
        ):
            return
        match node.kind:
            case Kind.OPAQUE:
                self.unsaved[node] = f"a {type(value).__qualname__}"
            case Kind.GENERATOR if node.detail:
                if not definitions.find_code(definitions.name_of_code(value.gi_code, node.detail[1])):
                    self.unsaved[node] = f"a running {value.__qualname__}"
            case Kind.SEALED | Kind.MAPPED if known and WHOLE in self._baseline.marks_of(known.origin):
                self.unsaved[node] = f"a {type(value).__qualname__} that the loop has changed"
            case Kind.NAMED if (
                known is None and isinstance(value, types.FunctionType) and "<locals>" in value.__code__.co_qualname
            ):
                self.unsaved[node] = "a library's function that the loop has made"
            case Kind.SEALED if known is None:
                self.unsaved[node] = f"a {type(value).__qualname__} that the loop has made"
            case Kind.OBJECT | Kind.DICT | Kind.LIST | Kind.TUPLE if known is None:
                if not definitions.can_make(type(value)):
                    self.unsaved[node] = f"a {type(value).__qualname__} that the loop has made"


def _only_seeds(owner: Node, key: object) -> bool:
    """One that finds itself in another process makes a generator anew, which it must not, or a handle, as it must."""
    kinds = {each.kind for each in owner.slots.values() if type(each) is Node}
    is_named_so = any(each in str(key).lower() for each in ("generator", "rng", "random", "seed"))
    return Kind.RANDOM in kinds and (is_named_so or kinds <= {Kind.RANDOM, Kind.ARRAY})


def _is_heavy(node: Node) -> bool:
    if node.kind is Kind.ARRAY:
        return not arrays.is_readable(node.value) or arrays.size_of(node.value) > _INLINE_BYTES
    return bool(node.context & Context.WEIGHTS) or node.is_bulk or node.kind in ITERATORS
