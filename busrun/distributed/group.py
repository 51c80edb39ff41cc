"""The ranks of a worker that has several."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from busrun.checkpoint.files import CannotCapture, CannotWrite
from busrun.distributed.channel import LAST, RankChannel
from busrun.distributed.fence import CLOSE, POSITION, TARGET, Fence
from busrun.distributed.ranks import Ranks, is_in_group
from busrun.gate import Gate
from busrun.protocol.errors import BusrunError, UsageError
from busrun.state.accelerators import backend_in_use
from busrun.state.exchange import Exchange
from busrun.state.progress import Progress
from busrun.torch_compat.distributed import collectives_begun
from busrun.torch_compat.profiler import unrecorded

Result = TypeVar("Result")

SILENCE_SECONDS = 600.0
"""For a rank whose host has vanished, or that is stopped. It is NCCL's default time-out."""
_TICK_SECONDS = 0.2
_BEAT_SECONDS = 5.0
_QUIET_SECONDS = 2.0
_CLOSING_SECONDS = 2.0
_ERRORS = {kind.__name__: kind for kind in (BusrunError, UsageError, CannotWrite, CannotCapture)}


GatherWeights = Callable[[list[str]], object]


class RankLost(Exception):
    """No BusrunError, since those are taken for refusals, after which a worker goes on."""


class _Letter(NamedTuple):
    topic: str
    kind: str
    value: Any
    content: memoryview


class _Lane(Exchange):
    """One thread's exchanges."""

    def __init__(self, name: str, group: "RankGroup") -> None:
        self.rank, self.size = group.channel.rank, group.channel.size
        self.begun = 0
        self.boxes: dict[int, queue.SimpleQueue[_Letter | None]] = {
            each: queue.SimpleQueue() for each in group.channel.peers
        }
        self._name, self._group = name, group

    def gather(self, topic: str, value: Any) -> list[Any]:
        self.begun += 1
        if not self.leads:
            self.tell(topic, "value", value)
            return list(self._take(0, topic).value)
        values = [value, *(self._take(peer, topic).value for peer in self.boxes)]
        self.tell(topic, "value", values)
        return values

    def decide(self, topic: str, decision: Callable[[], Result]) -> Result:
        self.begun += 1
        if self.leads:
            try:
                result = decision()
            except BusrunError as error:
                self.tell(topic, "error", _describe(error))
                raise
            self.tell(topic, "value", result)
            return result
        while (letter := self._take(0, topic)).kind == "weights request":
            self._group.gather_weights(letter.value)
        if letter.kind == "error":
            raise _ERRORS[letter.value[0]](letter.value[1])
        decided: Result = letter.value
        return decided

    def together(self, topic: str, work: Callable[[], Result]) -> Result:
        try:
            result = work()
        except BusrunError as error:
            self._agree(topic, _describe(error))
            raise
        self._agree(topic, None)
        return result

    def spread(self, topic: str, content: memoryview | None) -> memoryview:
        if not self.leads:
            return self._take(0, topic).content
        assert content is not None
        self.tell(topic, "value", None, content)
        return content

    def tell(self, topic: str, kind: str, value: Any, content: memoryview | None = None) -> None:
        self._group.channel.send([self._name, topic, kind, value], content)

    def _agree(self, topic: str, error: list[str] | None) -> None:
        errors = self.gather(topic, error)
        for rank, each in enumerate(errors):
            if each:
                raise _ERRORS[each[0]](each[1] if errors.count(each) == self.size else f"on rank {rank}, {each[1]}")

    def _take(self, peer: int, topic: str) -> _Letter:
        box = self.boxes[peer]

        def try_box() -> _Letter | None:
            with contextlib.suppress(queue.Empty):
                return box.get(timeout=_TICK_SECONDS)
            return None

        letter = self._group.wait_for(
            try_box, f"rank {peer}" if self.leads else "the other ranks", is_loop=self._name == "loop"
        )
        if letter.topic != topic and letter.kind != "weights request":
            raise RankLost(
                f"the ranks have gone different ways: rank {self.rank} has come to {topic}, and rank {peer} to "
                f"{letter.topic}. All must go through the same loops, and leave one with `break` at the same step."
            )
        return letter


def _describe(error: BusrunError) -> list[str]:
    return [type(error).__name__ if type(error).__name__ in _ERRORS else BusrunError.__name__, str(error)]


class RankGroup(Ranks):
    def __init__(self, gate: Gate, progress: Progress, gather_weights: GatherWeights) -> None:
        super().__init__(gate)
        self.gather_weights = gather_weights
        self.channel = RankChannel(self._hear)
        self.rank, self.size = self.channel.rank, self.channel.size
        self._progress = progress
        self._lanes = {name: _Lane(name, self) for name in ("loop", "disk")}
        self._loop, self.disk = self._lanes["loop"], self._lanes["disk"]
        self._fence = Fence(self.size, self.channel.send)
        self._changed = threading.Condition()
        self._is_scheduled = True
        self._broken: tuple[int, str] | None = None
        self._is_over = threading.Event()
        self._silent_seconds = dict.fromkeys(self.channel.peers, 0.0)
        self._world: Any = dist.group.WORLD
        self._pokes: queue.SimpleQueue[bool] = queue.SimpleQueue()
        gate.listeners.append(self._pokes)
        self.channel.start()
        threading.Thread(target=self._serve_pokes, name="busrun-fence", daemon=True).start()

    def gather(self, topic: str, value: Any) -> list[Any]:
        return self._loop.gather(topic, value)

    def decide(self, topic: str, decision: Callable[[], Result]) -> Result:
        return self._loop.decide(topic, decision)

    def together(self, topic: str, work: Callable[[], Result]) -> Result:
        return self._loop.together(topic, work)

    def spread(self, topic: str, content: memoryview | None) -> memoryview:
        return self._loop.spread(topic, content)

    def request_weights(self, keys: list[str]) -> None:
        self._loop.tell("", "weights request", keys)

    def schedule(self) -> None:
        self._is_scheduled = self._gate.attention = True

    def should_sync(self) -> bool:
        gate, fence, step = self._gate, self._fence, self._progress.step
        if self._is_scheduled or fence.is_sync or step >= gate.next_stop:
            self._is_scheduled = False
            return True

        def try_gate() -> list[bool] | None:
            with self._changed:
                gate.attention = False
                if not (fence.is_closed or gate.is_wanted):
                    return [False]
                gate.attention = fence.waits_at_gate = True
                if fence.stops_at(step) is None:
                    self._changed.wait(_TICK_SECONDS)
                stops = fence.stops_at(step)
                fence.waits_at_gate = stops is None
                return None if stops is None else [stops]

        self._check()
        return self.wait_for(try_gate, "the other ranks", is_loop=True)[0]

    def sync(self, requests: Callable[[], Any]) -> list[Any]:
        told = requests()
        all_wishes = self.gather("a safe point", told)
        with self._changed:
            self._fence.meet()
        self._gate.is_wanted = False
        if requests() != told:
            self._gate.knock()
        return all_wishes

    def wait(self) -> None:
        self.decide("a hold", self._gate.wait)

    def end_sync(self) -> None:
        with self._changed:
            self._fence.end_sync(self._progress.step)
            if self._fence.is_closed:
                self._gate.attention = True
        if self._gate.is_wanted:
            self._gate.knock()

    def collectives(self) -> int | None:
        world = self._world
        # Not every backend counts, and the script may have destroyed its group.
        with contextlib.suppress(RuntimeError, AttributeError):
            return collectives_begun(world) + self._loop.begun
        return None

    def finish_collectives(self) -> None:
        # NCCL's count as done once they are launched.
        if dist.is_initialized() and (dist.get_backend() == "gloo" or not backend_in_use()):
            with unrecorded():
                dist.barrier()

    def blame(self, patience: float) -> tuple[int, str] | None:
        self._is_over.wait(patience)
        return self._broken if self._broken and self._broken[0] != self.rank else None

    def fail(self, reason: str) -> None:
        self._break(self.rank, f"has failed ({reason.splitlines()[0] if reason else ''})")

    def wait_for_goodbyes(self) -> None:
        with contextlib.suppress(RankLost):
            self.gather("the end", None)

    def close(self) -> None:
        self._break(self.rank, "has left its block")
        self.channel.close(_CLOSING_SECONDS)
        self._world = None

    def wait_for(self, attempt: Callable[[], Result | None], whom: str, is_loop: bool) -> Result:
        """`attempt` blocks for a tick at most. Time is counted in those, so that a job may be suspended as a whole."""
        waited = 0.0
        try:
            while True:
                # Looked at first: what a rank sent before its end still counts.
                was_broken = self._broken
                if (result := attempt()) is not None:
                    return result
                if was_broken:
                    self._check()
                waited += _TICK_SECONDS
                if is_loop and waited > _QUIET_SECONDS:
                    self.waiting_for = f"it waits for {whom}"
                for peer in self._silent_seconds:
                    self._silent_seconds[peer] += _TICK_SECONDS
                    if self._silent_seconds[peer] > SILENCE_SECONDS:
                        self._break(peer, f"has been silent for {SILENCE_SECONDS:g} s")
        finally:
            if is_loop:
                self.waiting_for = None

    def _check(self) -> None:
        if self._broken:
            raise RankLost(f"rank {self._broken[0]} {self._broken[1]}")

    def _break(self, rank: int, how: str) -> None:
        with self._changed:
            self._broken = self._broken or (rank, how)
            self.channel.send([LAST, *self._broken])
            self._gate.attention = True
            self._changed.notify_all()
        self._is_over.set()
        self._pokes.put(False)
        for lane in self._lanes.values():
            for box in lane.boxes.values():
                box.put(None)

    def _hear(self, peer: int, message: list[Any], content: memoryview) -> None:
        self._silent_seconds[peer] = 0.0
        kind = message[0]
        if kind in self._lanes:
            self._lanes[kind].boxes[peer].put(_Letter(message[1], message[2], message[3], content))
        elif kind in (CLOSE, POSITION, TARGET):
            with self._changed:
                self._gate.attention = True
                self._fence.hear(message, self._progress.step)
                self._changed.notify_all()
        elif kind == "want":
            self._gate.knock()
        elif kind == LAST:
            self._break(message[1], message[2])

    def _serve_pokes(self) -> None:
        """A knock may come from a signal handler, which can take no lock."""
        next_beat = 0.0
        while not self._broken:
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + _BEAT_SECONDS
                self.channel.send(["beat"])
            try:
                is_knock = self._pokes.get(timeout=max(next_beat - time.monotonic(), 0))
            except queue.Empty:
                continue
            with self._changed:
                if is_knock and self._gate.is_wanted and self.leads:
                    self._gate.attention = True
                    self._fence.begin(self._progress.step)
                elif is_knock and self._gate.is_wanted:
                    self.channel.send(["want"])


def form_ranks(gate: Gate, progress: Progress, is_guest: bool, gather_weights: GatherWeights) -> Ranks:
    return RankGroup(gate, progress, gather_weights) if is_in_group() and not is_guest else Ranks(gate)
