"""What it costs to find a loop's state: at a checkpoint, and at each epoch's start."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

import busrun
from benchmarks.harness import Row

_ROUNDS = 9
_INDICES = 5_000_000


class _Tokenizer:
    def __init__(self, size: int) -> None:
        self.numbers = {f"token{number}": number for number in range(size)}
        self.tokens = dict(enumerate(self.numbers))


class _Reversing:
    def __init__(self, indices: Any) -> None:
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[int]:
        self.indices[:] = self.indices[::-1].copy()
        order: Iterator[int] = iter(self.indices)
        return order


def found_state() -> Iterator[Row]:
    def stall(tokens: int, samples: int) -> float:
        return _stall(range(_ROUNDS + 2), (_Tokenizer(tokens), [(f"{n}.jpg", n % 10) for n in range(samples)]))

    large, small = stall(100_000, 1_000_000), stall(10, 10)
    work = "Stall of a checkpoint with a tokenizer and a million samples in reach"
    yield Row(work, large, "With ten of each", small, "50 ms", large < 0.05)

    def with_sampler(indices: Any) -> float:
        return _stall(DataLoader(range(_INDICES), 8, sampler=_Reversing(indices)), None)  # type: ignore[arg-type]

    listed, array = with_sampler(list(range(_INDICES))), with_sampler(torch.arange(_INDICES).numpy())
    yield Row(
        "The same with a sampler's list of 5 million indices", listed, "As an array", array, "5x", listed <= 5 * array
    )

    saved, bare = _epoch(is_saved=True), _epoch(is_saved=False)
    yield Row(
        "Epoch of one step of a small MLP",
        saved,
        "With no checkpoint directory",
        bare,
        "That + 5 ms",
        saved < bare + 0.005,
    )


def _stall(loader: Any, in_reach: object) -> float:
    """The median time between two steps, where each has a checkpoint."""
    stalls, left = [], 0.0
    with (
        tempfile.TemporaryDirectory() as directory,
        busrun.attach(bus=False, checkpoint_dir=directory, checkpoint_every=1, ignore="stalls") as run,
    ):
        for _ in run.epochs(1):
            for _ in run.batches(loader):
                stalls.append(time.perf_counter() - left)
                if len(stalls) > _ROUNDS + 1:
                    break
                # For the writer to be idle.
                time.sleep(0.5)
                left = time.perf_counter()
    # It is in reach for as long as it is yet to be used.
    del in_reach
    return statistics.median(stalls[2:])


def _epoch(is_saved: bool) -> float:
    model = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer, batches, starts = torch.optim.SGD(model.parameters(), lr=0.01), [torch.rand(64, 784)], []
    with (
        tempfile.TemporaryDirectory() as directory,
        busrun.attach(bus=False, checkpoint_dir=directory if is_saved else None, ignore="starts") as run,
    ):
        for _ in run.epochs(200):
            starts.append(time.perf_counter())
            for batch in run.batches(batches):
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(starts))
