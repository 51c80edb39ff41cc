"""Where the search for a loop's state begins, and what it has learned of the script's code on its way."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from busrun.data.wrappers import is_moved_by_hand
from busrun.found.addresses import Addresses
from busrun.found.borders import Borders
from busrun.found.bytecode import mentions
from busrun.found.definitions import Definitions
from busrun.found.fingerprints import fingerprints_in
from busrun.found.frames import OPERANDS, Frames
from busrun.found.kinds import Kind, Sorter
from busrun.found.moments import fed_by
from busrun.found.node import ABSENT
from busrun.found.placing import can_be_placed
from busrun.found.principals import find_principals
from busrun.found.settings import SETTINGS, read_settings
from busrun.found.snapshot import BAR_COUNT, Rules, Snapshot, matcher
from busrun.found.values import clock_of
from busrun.state.lora import frozen_base
from busrun.state.registry import Registry

LOADER, THE_LOADER, SOURCE = "batches", "the loader", "the loader's iterator"
EPOCHS, EPOCH_ITEMS = "epochs", "the epochs"
_GIVEN = "given"


class Search:
    def __init__(
        self,
        ignore: Collection[str],
        roots: Callable[[], Mapping[str, Any]] | None,
        opened_up: Mapping[int, Any] | None,
        blockless_caller: str | None,
        borders: Borders | None,
    ) -> None:
        """With no `roots`, it begins at the variables of the functions that are running."""
        self._on_gradients: set[str] = set()
        self.rules = Rules(Sorter(borders), matcher(list(ignore)), opened_up=opened_up or {})
        self.rules.addresses = Addresses(lambda: self.registry.modules if self.registry else {})
        self.roots, self.frames = roots, None if roots else Frames(self.rules.sorter, blockless_caller)
        self.definitions = Definitions(self.rules.sorter)
        self.timed: set[tuple[str, str]] = set()
        self.opened: set[str] = set()
        self.registry: Registry | None = None
        self.at_loop_head: dict[str, Any] = {}
        self.loader: Any = ABSENT
        self.source: Any = ABSENT
        """The loader's iterator, in the loader's own order."""
        self.epoch_items: Any = ABSENT
        """The outer loop's iterator, if that is the script's own."""

    @property
    def reads_gradients(self) -> bool:
        """Whether those that an optimizer has used count later: the script looks at them, or never clears them."""
        return "grad" in self._on_gradients or bool(self.frames and not self._on_gradients)

    def look(
        self, loader: Any = None, also: Mapping[str, Iterable[str]] | None = None, are_waiting: bool = True
    ) -> Snapshot:
        """By default with the loader that is in use."""
        registry, snapshot = self.registry, Snapshot(self.rules)
        self.rules.addresses.look_again()
        self.rules.saved_elsewhere = {id(each.value) for each in registry.optimizers.values()} if registry else ()
        modules = registry.modules.values() if registry else ()
        self.rules.frozen_base = {id(each) for module in modules for each in frozen_base(module).values()}
        if self.frames:
            self.frames.add_to(snapshot, also or self.at_loop_head, are_waiting)
        elif self.roots:
            snapshot.add_scope("roots", self.roots())
        snapshot.walk()
        # Last, so that what has a name of the script's goes by that.
        pieces = registry.pieces.values() if registry else ()
        snapshot.add_scope(_GIVEN, {piece.path: piece.value for piece in pieces})
        if (loader := self.loader if loader is None else loader) is not ABSENT:
            snapshot.add_scope(LOADER, {THE_LOADER: loader, SOURCE: self.source})
        snapshot.add_scope(SETTINGS, read_settings())
        if self.epoch_items is not ABSENT:
            snapshot.add_scope(EPOCHS, {EPOCH_ITEMS: self.epoch_items})
        snapshot.walk()
        if self.frames and (operands := self.frames.operands(are_waiting)):
            snapshot.add_scope(OPERANDS, operands)
            snapshot.walk()
        self.definitions.meet(snapshot, is_start=False)
        for code in snapshot.codes:
            self.timed |= mentions(code).timed
            self.opened |= mentions(code).opened
            self._on_gradients |= mentions(code).attributes & {"grad", "zero_grad"}
        return snapshot

    def look_before_loop(self, loader: Any = None) -> Snapshot:
        """It takes in the bars of tqdm's that the script moves by itself, if it reads their count."""
        snapshot = self.look(loader, are_waiting=False)
        apart = (node.value for node in snapshot.nodes.values() if node.kind is Kind.PROCESS)
        bars = {id(each): each for each in apart if is_moved_by_hand(each) and id(each) not in self.rules.counting_bars}
        if not (bars and any(BAR_COUNT in mentions(code).attributes for code in snapshot.codes)):
            return snapshot
        self.rules.counting_bars = {**self.rules.counting_bars, **bars}
        return self.look(loader, are_waiting=False)

    def find_principals(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return find_principals(self.look())

    def is_own_file(self, file: str) -> bool:
        return self.rules.sorter.is_own_file(file)

    def namespaces(self) -> Mapping[str, Mapping[str, Any]]:
        """Where the search begins, with the variables that it passes over: by scope, and innermost first."""
        return self.frames.variables() if self.frames else {"roots": self.roots() if self.roots else {}}

    def is_clock(self, spot: str, value: object) -> bool:
        return clock_of(spot, value, self.timed) is not None

    def carry(self, epoch_items: object) -> bool:
        """Before its loop begins. False if its place cannot be saved."""
        self.epoch_items = epoch_items
        snapshot = self.look()
        if not can_be_placed(fed_by(snapshot.scopes[EPOCHS]), lambda _: True, self.rules.sorter, self.definitions):
            self.epoch_items = ABSENT
        return self.epoch_items is not ABSENT

    def fingerprints(self) -> dict[str, int]:
        source, self.source = self.source, ABSENT
        rules, self.rules = self.rules, Rules(self.rules.sorter, None, self.rules.apart, self.rules.opened_up)
        self.rules.addresses, self.rules.counting_bars = rules.addresses, rules.counting_bars
        try:
            snapshot = self.look()
        finally:
            self.rules, self.source = rules, source
        return dict(fingerprints_in(snapshot, self.timed))

    def is_ignored(self, path: str) -> bool:
        is_flag = any(each.rpartition(":")[2] == path.rpartition(".")[2] for each in self.opened)
        prefixes = (path[:end] for end, each in enumerate(f"{path}.") if each in ".[")
        return is_flag or bool(self.rules.ignored and any(map(self.rules.ignored, prefixes)))
