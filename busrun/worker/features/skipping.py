"""`skip`: passing over batches, which the loop does between two safe points."""

import collections
import itertools
from typing import Any

from torch.utils.data import DataLoader

from busrun.data.fingerprint import fingerprint
from busrun.found.kinds import ITERATORS, Kind
from busrun.found.node import Node
from busrun.gate import NEVER
from busrun.notices import say
from busrun.protocol import arguments as commands
from busrun.protocol.errors import BusrunError
from busrun.state.accelerators import backend_in_use
from busrun.state.randomness import GLOBAL_GENERATORS, Generators, derive_seed, kind_of
from busrun.worker import states as s
from busrun.worker.commands import QueuedCommand
from busrun.worker.control import Control
from busrun.worker.features.base import Feature, Handlers
from busrun.worker.features.pacing import Pacing
from busrun.worker.features.replay import CommandReplay
from busrun.worker.requests import RankRequests
from busrun.worker.run_state import RunState
from busrun.worker.worker import Worker


class Skipping(Feature):
    def __init__(self, state: RunState, control: Control, replay: CommandReplay, pacing: Pacing) -> None:
        self._state, self._progress = state, state.worker.progress
        self._control, self._replay, self._pacing = control, replay, pacing

    def note_failure(self) -> None:
        """The script may have failed on an epoch with no batch, and would at each start."""
        if self._control.task("skip"):
            self._replay.forget_last()
            say("the `skip` that was under way is taken back, so a start goes on without it.")

    def handlers(self) -> Handlers:
        return {commands.Skip: self._skip}

    def next_due(self) -> int:
        return 0 if self._progress.to_skip or self._control.task("skip") else NEVER

    def settle(self, requests: RankRequests) -> None:
        if not self._progress.to_skip and (task := self._control.task("skip")):
            if task.hold_before:
                self._control.hold(task.hold_before.reason, "skip")
            self._control.send(s.EndTask("skip"))

    def begin_saving_end(self, ending: s.Ending) -> None:
        # What is left of it is in the checkpoint.
        if self._control.task("skip"):
            self._control.send(s.EndTask("skip"))

    def _skip(self, command: QueuedCommand, skip: commands.Skip) -> s.Deferred:
        total, is_counted = self._progress.total_steps, self._state.loop.counts_steps
        if total is not None and not is_counted and skip.n > (left := total - self._progress.step):
            raise BusrunError(f"it has only the batches of {left} step(s) left")
        self._pacing.make_ready()
        self._replay.skip(skip.n)
        task = s.Task("skip", f"it passes over the batches of {skip.n} step(s)", command.id, self._control.held)
        self._control.send(s.BeginTask(task))
        if task.hold_before:
            self._pacing.release("skip")
        return s.Deferred()


def draw_anew(worker: Worker, passes: int) -> None:
    """For a loop that gets its own batches: from a loader's iterator, or at random."""
    snapshot = worker.found.search.look() if worker.found else None
    nodes = list(snapshot.nodes.values()) if snapshot else []
    for iterator in {id(each): each for each in map(_iterator_around, nodes) if each is not None}.values():
        collections.deque(itertools.islice(iterator, passes), maxlen=0)
    # Each seed follows from the old state, so ranks differ as before.
    private = [each.value for each in nodes if each.kind is Kind.RANDOM]
    registered = [piece.value for piece in worker.registry.pieces.values() if kind_of(piece.value)]
    for generator in {id(each): each for each in (*GLOBAL_GENERATORS.values(), *private, *registered)}.values():
        one = Generators({"": generator})
        one.seed(derive_seed(fingerprint(one.states())))
    if hasattr(backend := backend_in_use(), "manual_seed"):
        backend.manual_seed(derive_seed(fingerprint(backend.get_rng_state())))


def _iterator_around(node: Node) -> Any:
    """What the script calls `next` on, if this is a loader's iterator. One with persistent workers keeps its last."""
    if node.kind is not Kind.LOADER or (node.parent and isinstance(node.parent.value, DataLoader)):
        return None
    while node.parent and node.parent.kind in ITERATORS:
        node = node.parent
    return node.value
