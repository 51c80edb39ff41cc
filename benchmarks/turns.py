"""Timing a step to a fraction of a percent, on a machine whose speed moves by a third within seconds."""

import contextlib
import os
import queue
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

STEPS, _PAIRS = 600, 21
_TURN_STEPS, _COLD_STEPS = 20, 2


class Job:
    """A small MLP, which times its own steps, and makes them in turns with another."""

    def __init__(self) -> None:
        self.model = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3, momentum=0.9)
        self.batches = [(torch.randn(64, 784), torch.randint(10, (64,))) for _ in range(10)] * (STEPS // 10)
        self.turns: list[float] = []
        """The time of a step in each."""
        self.link_clock: list[tuple[float, float]] = []
        """At the end of each turn: the time, and how much of it busrun's link thread has used."""
        self.go: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.other: Job | None = None
        self._times: list[float] = []
        self.model.register_forward_pre_hook(self._note_step)

    def _note_step(self, *_: object) -> None:
        times = self._times
        times.append(time.perf_counter())
        if len(times) > _TURN_STEPS:
            self.turns.append((times[-1] - times[_COLD_STEPS]) / (_TURN_STEPS - _COLD_STEPS))
            self.link_clock.append((times[-1], _link_seconds()))
            # Two cores can differ by a tenth. Not sooner, or busrun's threads would inherit it.
            os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
            if self.other:
                self.other.go.put(None)
                self.go.get()
            self._times = [time.perf_counter()]


def step_seconds(bare: Callable[[Job], None], ours: Callable[[Job], None]) -> tuple[float, float]:
    """Of several pairs, since where a model lies in memory is worth a percent."""
    baselines, ratios = zip(*(_compare(bare, ours) for _ in range(_PAIRS)), strict=True)
    return statistics.median(baselines), statistics.median(baselines) * statistics.median(ratios)


def _compare(bare: Callable[[Job], None], ours: Callable[[Job], None]) -> tuple[float, float]:
    """The bare step, and the median ratio of neighbouring turns.

    The link thread works during the turns of both, so all of its time is added, as if it held the GIL throughout.
    """
    first, second = Job(), Job()
    first.other, second.other = second, first

    def take_turns(train: Callable[[Job], None], job: Job) -> None:
        job.go.get()
        try:
            train(job)
        finally:
            if other := job.other:
                other.other = None
                other.go.put(None)

    first.go.put(None)
    with one_thread(), ThreadPoolExecutor(2) as threads:
        list(threads.map(take_turns, (bare, ours), (first, second)))
    (began, used_before), (ended, used) = second.link_clock[0], second.link_clock[-1]
    ratio = statistics.median(b / a for a, b in zip(first.turns, second.turns, strict=True))
    return statistics.median(first.turns), ratio + (used - used_before) / (ended - began)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """As each of several workers on a host would have."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _link_seconds() -> float:
    links = (each.ident for each in threading.enumerate() if each.name == "busrun-link")
    return sum(time.clock_gettime(time.pthread_getcpuclockid(ident)) for ident in links if ident)
