"""A loop's found state over the life of a run: when it is looked at, what a checkpoint has of it, and the way back."""

import collections
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import torch

from busrun.data import worker_copies
from busrun.found.arrays import Owners
from busrun.found.baseline import WHOLE, Baseline
from busrun.found.borders import Borders
from busrun.found.encoding import Encoder, Knowledge
from busrun.found.frames import OPERANDS
from busrun.found.graph import FORMAT, Graph, Saved, pack, unpack
from busrun.found.iterators import is_iterator
from busrun.found.kinds import Kind
from busrun.found.matching import Restoration
from busrun.found.moments import Moment, fed_by, hold
from busrun.found.node import ABSENT, Context, Node
from busrun.found.placing import can_be_placed
from busrun.found.principals import Followed
from busrun.found.restoring import obstacle_among, restore_graph
from busrun.found.results import Made, sort_results
from busrun.found.search import EPOCH_ITEMS, EPOCHS, LOADER, SOURCE, THE_LOADER, Search
from busrun.found.settings import SETTINGS, write_settings
from busrun.found.snapshot import Snapshot
from busrun.found.telling import Teller
from busrun.found.turns import Turn, Turns, turn_of
from busrun.protocol.errors import BusrunError
from busrun.state.lora import end_of_base, take_out_of_base
from busrun.state.randomness import GLOBAL_GENERATORS, randomness_kept
from busrun.state.registry import Registry
from busrun.state.staging import Staging
from busrun.torch_compat.loader_iterators import after_workers_start
from busrun.torch_compat.objects import saved_tensors

PLACED = "is_placed"
"""Whether a checkpoint has the loader's iterator as it stood."""

When = Literal["epoch", "feed", "checkpoint"]
"""The start of the checkpoint's epoch, the start of that epoch's batches, or the checkpoint itself."""

_ENDED_LOOPS = 32
MOST_KEPT_LOOPS = 16
"""With no block, the last checkpoint of each of so many is pinned, and the code behind it finds all as it was."""


class FoundState:
    def __init__(
        self,
        ignore: Collection[str],
        roots: Callable[[], Mapping[str, Any]] | None = None,
        opened_up: Mapping[int, Any] | None = None,
        blockless_caller: str | None = None,
        borders: Borders | None = None,
    ) -> None:
        self.search = Search(ignore, roots, opened_up, blockless_caller, borders)
        self._teller = Teller()
        self._baseline = Baseline()
        self._knowledge = Knowledge(self._baseline, self.search.definitions, self.search.timed, self.search.opened)
        self._followed: Followed | None = None
        self._turns = Turns()
        self._epoch: Moment | None = None
        self._feed: Moment | None = None
        self._loop_end: Moment | None = None
        self._made_for_epoch: set[int] = set()
        self._ended: collections.deque[tuple[int, torch.Tensor]] = collections.deque(maxlen=_ENDED_LOOPS)
        self._at_last_end: Snapshot | None = None
        self._layouts: dict[str, str] = {}
        self.has_kept_end = roots is not None
        """Whether a restart gives the code behind the last loop all that the loop had left."""

    # The run's course

    def open(self, registry: Registry, params: object) -> None:
        """Before anything is restored."""
        after_workers_start(worker_copies.note_start)
        self.search.registry = registry
        registry.note_layouts()
        registry.first_layouts = self._layouts = self._layouts or registry.first_layouts
        self.search.rules.apart = {id(each) for each in (params, *GLOBAL_GENERATORS.values())}
        for each in self.search.roots().values() if self.search.roots else ():
            if id(each) in self.search.rules.opened_up:
                self.search.rules.sorter.adopt(type(each).__module__)
        snapshot = self.search.look_before_loop()
        self._followed = Followed(registry, snapshot)
        if not self._turns.count:
            self._adopt(snapshot, "", is_first_loop=False)

    def begin_loop(self, loader: Any = None) -> None:
        """With the loader, if that is given before the first epoch."""
        self.search.at_loop_head = {}
        if self.search.frames:
            self.search.frames.note_operands()
        snapshot = self.search.look_before_loop(loader)
        self.search.at_loop_head = {name: tuple(each.slots) for name, each in snapshot.scopes.items()}
        frames, number = self.search.frames, self._turns.count
        if number:
            self._baseline.adopt_texts(snapshot)
            self._baseline.note_changes([snapshot])
            if self._followed and self.search.registry:
                self._followed.find_again(self.search.registry, snapshot)
            if frames and frames.is_in_block and (function := frames.gathered_unseen()):
                self._teller.name_unseen_results(function)
        made = self._adopt(snapshot, f"{number}:", is_first_loop=not number)
        if number and not self.has_kept_end:
            marks, derived = sort_results(made)
            self._baseline.learn(marks)
            self._baseline.derived |= derived
        self._turns.begin(turn_of(frames.iterators_around()) if frames and not frames.is_in_block else None)
        self._loop_end = self._at_last_end = None

    def pass_over_loops(self, section: Mapping[str, Any]) -> int:
        frames = self.search.frames
        return self._turns.pass_over(_turns_in(section), turn_of(frames.iterators_around())) if frames else 0

    def has_come_another_way(self, section: Mapping[str, Any]) -> bool:
        return self._turns.has_come_another_way(_turns_in(section))

    def needs_loop_ends(self) -> bool:
        """Whether the code behind this loop has to compute the same at a restart, since nothing can set that right."""
        frames = self.search.frames
        return bool(frames and (frames.gathered_unseen() or frames.may_decide_next()))

    def begin_epoch(self) -> None:
        self._epoch = None
        self._baseline.release()
        self._epoch = self._hold(self.search.look(loader=ABSENT), is_for_later=True)

    def begin_feed(self, loader: Any, has_opening_code: bool) -> None:
        """Before the loader is asked for anything. Opening code makes its iterators again by itself."""
        self.search.loader, self.search.source, self._feed = loader, ABSENT, None
        self._epoch = self._epoch if has_opening_code else None
        self._made_for_epoch = self.search.frames.values_now() if self.search.frames and has_opening_code else set()
        snapshot = Snapshot(self.search.rules)
        snapshot.add_scope(LOADER, {THE_LOADER: loader})
        snapshot.walk()
        self._feed = self._hold(snapshot, is_for_later=True, is_replayed=has_opening_code)
        self._teller.doubt_data(snapshot.codes)

    def end_feed(self) -> None:
        self.search.loader, self.search.source, self._feed = ABSENT, ABSENT, None

    def end_epoch(self) -> None:
        self._epoch = None

    @property
    def can_rewind(self) -> bool:
        """Whether this epoch's batches can be begun again with no opening code."""
        return not (self._feed and any(map(self._feed.replays, self._feed.snapshot.nodes.values())))

    def end_loop(self, number: int, is_left_early: bool) -> None:
        """The code after it runs again at a restart, and must find things as they are now."""
        self._loop_end = moment = self._hold(self.search.look(are_waiting=not is_left_early), is_for_later=True)
        self._at_last_end, self.search.epoch_items = moment.snapshot, ABSENT
        self._baseline.note_changes([moment.snapshot])
        if self.search.frames:
            self._note_weights()
            columns = self._knowledge.columns
            self._ended.append((number, pack({"graph": Encoder(self._knowledge, None).graph(moment)})))
            self._knowledge.columns = columns
            self.search.frames.forget_operands()

    def let_go(self) -> None:
        """Of the script's data."""
        self.end_feed()
        self._epoch = self._loop_end = self._at_last_end = None
        self._knowledge.columns = {}
        self._baseline.release()

    def close(self) -> None:
        """A loader's workers that were left to the garbage collector would take 5 s each to end."""
        self.let_go()
        self.search.epoch_items = ABSENT
        self._baseline = self._knowledge.baseline = Baseline()

    def follow(self, snapshot: Snapshot | None = None) -> bool:
        """Whether the script has replaced a registered module or optimizer."""
        registry, followed = self.search.registry, self._followed
        if not (registry and followed and followed.routes):
            return False
        return followed.follow(registry, snapshot or self._between_steps())

    def note_trained_base(self) -> None:
        """Before the weights are given out."""
        if self.search.rules.frozen_base:
            self._note_trained_base(self._between_steps())

    # Checkpoints

    def capture(
        self,
        staging: Staging,
        capture_registry: Callable[[], int | None],
        has_used_gradient: Callable[[torch.Tensor], bool],
    ) -> dict[str, Any]:
        """`capture_registry` is called once that is up to date, and gives the number of weights that it took."""
        registry, knowledge = self.search.registry, self._knowledge
        assert registry
        snapshot = self._loop_end.snapshot if self._loop_end else self.search.look()
        if self.follow(snapshot) and not self._loop_end:
            snapshot = self.search.look()
        if self._note_trained_base(snapshot) and not self._loop_end:
            snapshot = self.search.look()
        entries = capture_registry()
        now = self._loop_end or self._hold(snapshot, is_for_later=False, is_replayed=not self._can_place(snapshot))
        earlier = {name: each for name, each in (("epoch", self._epoch), ("feed", self._feed)) if each}
        self._baseline.note_changes(each.snapshot for each in (now, *earlier.values()))
        optimized = self._note_weights()
        knowledge.may_lack_weights = entries is not None and entries < len(knowledge.weights)
        knowledge.has_own_gradient = lambda tensor: (
            id(tensor) not in optimized and (self.search.reads_gradients or not has_used_gradient(tensor))
        )
        encoder = Encoder(knowledge, staging)
        graphs = {"checkpoint": (graph := encoder.graph(now))}
        self._teller.name_unsaved(encoder.unsaved, self._is_made_again)
        if not self._loop_end and self.search.frames and (generator := self.search.frames.yielding_unseen()):
            self._teller.name_unseen_yields(generator)
        graphs |= {name: encoder.graph(each, graph) for name, each in earlier.items()}
        marks = {origin: list(keys) for origin, keys in self._baseline.marks.items()}
        return {
            "format": FORMAT,
            "graphs": pack({**graphs, "marks": marks}),
            # Apart from the graphs, since a restart reads them at each loop that it passes over.
            "turns": pack({"turns": self._turns.noted}),
            "stored": encoder.tensors,
            "ended": [list(each) for each in self._ended],
            "layouts": registry.first_layouts,
            PLACED: not now.is_replayed,
        }

    def capture_between_runs(self, registry: Registry) -> dict[str, Any]:
        """Of a Trainer, whose script may have changed it since its loop ended."""
        self.search.registry, self._loop_end = registry, None
        return self.capture(Staging(), lambda: None, lambda _: True)

    def copy(self, staging: Staging) -> dict[str, Any]:
        """Of how things stand now, less what is registered: to compare with, and to restore in this process."""
        now = self._loop_end or self._hold(self.search.look(), is_for_later=False)
        self._baseline.note_changes([now.snapshot])
        optimized, self._knowledge.may_lack_weights = self._note_weights(), False
        self._knowledge.has_own_gradient = lambda tensor: id(tensor) not in optimized
        encoder = Encoder(self._knowledge, staging)
        graphs = pack({"checkpoint": encoder.graph(now), "marks": {}})
        return {"format": FORMAT, "graphs": graphs, "stored": encoder.tensors, "ended": list(self._ended)}

    def obstacle_to(self, section: Mapping[str, Any]) -> str | None:
        """Why going back there would not be exact."""
        snapshot = self.search.look()
        self._baseline.note_changes([snapshot])
        return obstacle_among(_read(section)["checkpoint"][1].values(), snapshot, self._baseline)

    def restore(
        self,
        section: Mapping[str, Any],
        when: When,
        trusts_script: bool,
        restore_registry: Callable[[], None],
        loader: Any,
        places_source: bool = False,
    ) -> Any:
        """Returns the loader to use. If it `places_source`, that is in `source` afterwards, unless it has failed."""
        content = _read(section)
        graph = Graph(*content["checkpoint"])
        if when == "epoch" and when in content:
            graph = Graph(content[when][0], graph.nodes | content[when][1])
        elif when in content:
            graph = graph.under(Graph(*content[when]))
        if places_source:
            self.search.source = loader if is_iterator(loader) else self.search.source
        elif LOADER in graph.scopes:
            graph.scopes[LOADER] = {key: each for key, each in graph.scopes[LOADER].items() if key != SOURCE}
        self._baseline.learn(content["marks"])
        self._ended = collections.deque(((number, each.clone()) for number, each in section["ended"]), _ENDED_LOOPS)
        loader = ABSENT if loader is None else loader
        restoration = self._restoration(graph, section["stored"], trusts_script)
        with randomness_kept():
            loader = self._run(restoration, loader)
            self.follow(self.search.look())
            restore_registry()
            loader = self._run(restoration, loader)
        self._teller.report(restoration.report, trusts_script)
        return loader

    def distrust_start(self, section: Mapping[str, Any]) -> None:
        """The script has loaded a later checkpoint of its own, so what had not changed by this one is set as well."""
        stored = (Saved(*each) for each in _read(section)["checkpoint"][1].values())
        holders = (Kind.OBJECT, Kind.DICT, Kind.LIST)
        self._baseline.learn({each.origin: [WHOLE] for each in stored if each.origin and each.kind in holders})

    def skip_loop(self, section: Mapping[str, Any], number: int) -> None:
        """An earlier process has been through it. The code after it reads what it left, as far as that is small."""
        for packed in (each for ended, each in section["ended"] if ended == number):
            self._baseline.learn(_read(section)["marks"])
            graph = Graph(*unpack(packed)["graph"])
            self._run(self._restoration(graph, (), False), ABSENT)

    @property
    def is_data_as_before(self) -> bool:
        """Whether the script has made all that the loop had not changed as it did the first time."""
        return not self._teller.told.differing

    @property
    def other_base(self) -> Collection[str]:
        """The tensors of an adapter's frozen base that the script has not loaded as it did the first time."""
        return self._teller.told.other_base

    @property
    def unsaved(self) -> dict[str, str]:
        """What the checkpoints so far lack, by its path."""
        return self._teller.unsaved

    def _hold(self, snapshot: Snapshot, is_for_later: bool, is_replayed: bool = True) -> Moment:
        registered = {id(piece.value) for piece in self.search.registry.pieces.values()} if self.search.registry else ()
        return hold(snapshot, snapshot.scopes.get(LOADER), registered, is_for_later, is_replayed)

    def _can_place(self, snapshot: Snapshot) -> bool:
        if self.search.source is ABSENT or self._feed is None:
            return False
        at_start = self._feed.snapshot.nodes

        def is_made_again(node: Node) -> bool:
            return id(node.value) in at_start or self._baseline.of(node) is not None

        nodes = fed_by(snapshot.scopes[LOADER])
        return can_be_placed(nodes, is_made_again, self.search.rules.sorter, self.search.definitions)

    def _between_steps(self) -> Snapshot:
        return self._loop_end.snapshot if self._loop_end else self.search.look(are_waiting=False)

    def _adopt(self, snapshot: Snapshot, stage: str, is_first_loop: bool) -> list[Made]:
        self._note_weights()
        self.search.definitions.meet(snapshot, is_start=True)
        # No restart makes that again as it was, so it is saved whole.
        snapshot.scopes.pop(OPERANDS, None)
        made_by_loop = self._at_last_end.nodes if self._at_last_end else ()
        return self._baseline.adopt(snapshot, stage, self._knowledge.weights, is_first_loop, made_by_loop)

    def _note_weights(self) -> set[int]:
        """Returns the parameters whose gradients a registered optimizer looks after."""
        assert self.search.registry
        modules, optimizers = self.search.registry.modules.values(), self.search.registry.optimizers.values()
        saved = (id(each) for module in modules for each in saved_tensors(module))
        self._knowledge.weights = {each for each in saved if each not in self.search.rules.frozen_base}
        self._knowledge.end_of_base = {id(each) for module in modules for each in end_of_base(module)}
        return {id(each) for piece in optimizers for each in piece.parameters()}

    def _note_trained_base(self, snapshot: Snapshot) -> bool:
        """What has changed of an adapter's base, by training for a while or by a merge, is among its weights."""
        base = [node for node in snapshot.nodes.values() if node.context & Context.BASE and node.kind is Kind.ARRAY]
        changed = self._baseline.changed_arrays(base)
        for node in changed:
            take_out_of_base(node.value)
        return bool(changed)

    def _run(self, restoration: Restoration, loader: Any) -> Any:
        present = self.search.look(loader, also=restoration.graph.scopes)
        for name, names in restoration.graph.scopes.items():
            if name in present.scopes and type(namespace := present.scopes[name].value) is dict:
                present.add_globals(namespace, names)
        present.walk()
        self._baseline.note_changes([present])
        optimized, weights = self._note_weights(), self._knowledge.weights
        owners = Owners(present.nodes[each].value for each in weights if each in present.nodes)
        restoration.lies_in_a_weight = lambda tensor: id(tensor) not in weights and owners.find(tensor) is not None
        values = restore_graph(restoration, present, self.search.frames.now() if self.search.frames else {}, optimized)
        write_settings(values.get(SETTINGS, {}))
        if self.search.frames:
            self.search.frames.set_operands(values.get(OPERANDS, {}))
        self.search.source = values.get(LOADER, {}).get(SOURCE, self.search.source)
        self.search.epoch_items = values.get(EPOCHS, {}).get(EPOCH_ITEMS, self.search.epoch_items)
        restored = values.get(LOADER, {}).get(THE_LOADER, loader)
        return restored if isinstance(restored, tuple | torch.Tensor) else loader

    def _restoration(self, graph: Graph, stored: Sequence[Any], trusts_script: bool) -> Restoration:
        return Restoration(graph, stored, self._baseline, self.search.definitions, trusts_script)

    def _is_made_again(self, node: Node, variable: Node) -> bool:
        """By the epoch's opening code, or by the code behind an earlier loop."""
        if variable.parent and variable.parent.key == OPERANDS:
            return self._turns.count <= MOST_KEPT_LOOPS
        is_new = self._epoch is not None and id(node.value) not in self._epoch.snapshot.nodes
        return is_new and node.kind is not Kind.OPAQUE and id(variable.value) in self._made_for_epoch


def _turns_in(section: Mapping[str, Any]) -> dict[int, Turn]:
    turns = unpack(section["turns"])["turns"] if "turns" in section else {}
    return {number: Turn(*each) for number, each in turns.items()}


def _read(section: Mapping[str, Any]) -> dict[str, Any]:
    if section["format"] != FORMAT:
        raise BusrunError(
            f"the checkpoint's found state has format version {section['format']}, and this busrun reads version "
            f"{FORMAT}. Upgrade busrun."
        )
    return unpack(section["graphs"])  # type: ignore[no-any-return]
