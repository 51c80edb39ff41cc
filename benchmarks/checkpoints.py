"""Checkpoints of states that are awkward: mostly frozen, in thousands of pieces, or large enough to fill memory."""

import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import nn

import busrun
from benchmarks.harness import Row, live_bus, process, timed
from busrun.state.accelerators import best_device

_ROUNDS = 9
_ABORTED_BYTES = 300_000_000


class Cost(NamedTuple):
    stall: float
    on_disk: float
    new_bytes: float


def frozen_checkpoint() -> Iterator[Row]:
    def cost(frozen_layers: int) -> Cost:
        frozen = (nn.Parameter(torch.rand(1_000_000), requires_grad=False) for _ in range(frozen_layers))
        model = nn.ParameterList([*frozen, torch.rand(1_000_000)])
        optimizer = torch.optim.Adam([model[-1]])

        def train() -> None:
            model[-1].square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        return _cost_of({"model": model, "optimizer": optimizer}, train)

    turns = [(cost(99), cost(0)) for _ in range(5)]
    whole, alone = (Cost(*map(statistics.median, zip(*each, strict=True))) for each in zip(*turns, strict=True))
    work, baseline = "Checkpoint of 400 MB that are 99% frozen, until it is on disk", "The trained 1% alone"
    yield Row(work, whole.on_disk, baseline, alone.on_disk, "2x", whole.on_disk <= 2 * alone.on_disk)
    is_small = whole.new_bytes <= 2 * alone.new_bytes
    yield Row("Its new bytes on disk", whole.new_bytes, baseline, alone.new_bytes, "2x", is_small, unit="bytes")


def tiny_tensors_checkpoint() -> Iterator[Row]:
    model, saves = nn.ParameterList(torch.rand(4) for _ in range(10_000)), []
    with tempfile.TemporaryDirectory() as directory:
        plain = Path(directory, "plain.pt")
        cost = _cost_of({"model": model}, lambda: saves.append(timed(lambda: torch.save(model.state_dict(), plain))))
    save = statistics.median(saves)
    works = {"Stall of a checkpoint of 10,000 tiny tensors": cost.stall, "The same until it is on disk": cost.on_disk}
    for work, seconds in works.items():
        yield Row(work, seconds, "`torch.save`", save, "1.5x", seconds <= 1.5 * save)


def _cost_of(state: dict[str, Any], step: Callable[[], None]) -> Cost:
    """The medians over the checkpoints after the first."""
    costs, step_ended = [], 0.0
    with (
        tempfile.TemporaryDirectory() as directory,
        busrun.attach(state=state, bus=False, checkpoint_dir=directory, checkpoint_every=1) as run,
    ):
        for number in run.batches(range(_ROUNDS + 1)):
            stall = time.perf_counter() - step_ended
            while not (written := list(Path(directory).glob(f"[0-9]*-step-{number}"))):
                time.sleep(0.002)
            on_disk = time.perf_counter() - step_ended
            new = [status.st_size for status in map(Path.stat, written[0].iterdir()) if status.st_nlink == 1]
            costs.append(Cost(stall, on_disk, sum(new)))
            # For the writer to be idle, as it is between checkpoints that are minutes apart.
            time.sleep(0.1)
            step()
            step_ended = time.perf_counter()
    return Cost(*map(statistics.median, zip(*costs[1:], strict=True)))


def abort_memory() -> Iterator[Row]:
    with live_bus() as (directory, bus):
        with process("-m", "benchmarks.checkpoints", str(directory), "bare"):
            while not (note := directory / "bare").exists():
                time.sleep(0.1)
            bare = int(note.read_text())
        with process("-m", "benchmarks.checkpoints", str(directory), "attached"):
            bus.wait("trainer", state="interrupted", timeout=120)
            bus.step("trainer", 3)
            [trainer] = [each for each in psutil.Process().children() if "attached" in each.cmdline()]
            above = _peak_memory(trainer, lambda: bus.abort("trainer")) - bare
    work, is_met = "Peak memory of an `abort`, above the bare script", above <= 1.5 * _ABORTED_BYTES
    yield Row(work, above, "The state's size", _ABORTED_BYTES, "1.5x", is_met, unit="bytes")


def staging_memory() -> Iterator[Row]:
    # Each just over a power of two, which is the worst for torch's own pinned memory.
    model = nn.ParameterList(torch.rand(2**20 + 1, device=best_device()) for _ in range(100))
    size, own = sum(each.nbytes for each in model), psutil.Process()
    with (
        tempfile.TemporaryDirectory() as directory,
        busrun.attach(state={"model": model}, bus=False, checkpoint_dir=directory, checkpoint_every=1) as run,
    ):
        before = own.memory_info().rss

        def train() -> None:
            for _ in run.batches(range(3)):
                model[0].data += 1

        above = _peak_memory(own, train) - before
    yield Row("Host memory for staging", above, "The state's size", size, "1.1x", above <= 1.1 * size, unit="bytes")


def _peak_memory(watched: psutil.Process, work: Callable[[], object]) -> int:
    samples, done = [watched.memory_info().rss], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            samples.append(watched.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return max(samples)


def _train_large_state(directory: Path, way: str) -> None:
    model = nn.ParameterList(torch.rand(_ABORTED_BYTES // (3 * 4 * 16)) for _ in range(16))
    optimizer = torch.optim.Adam(model.parameters())

    def train() -> None:
        torch.autograd.backward([each.sum() for each in model])
        optimizer.step()
        optimizer.zero_grad()

    train()
    if way == "bare":
        # As many steps as the other makes: after the first, the allocator keeps the room of the gradients.
        for _ in range(3):
            train()
        (directory / "bare.new").write_text(str(psutil.Process().memory_info().rss))
        (directory / "bare.new").rename(directory / "bare")
        return
    state = {"model": model, "optimizer": optimizer}
    with busrun.attach(state=state, bus=directory, checkpoint_every=2, start_interrupted=True) as run:
        for _ in run.batches(range(100)):
            train()


if __name__ == "__main__":
    _train_large_state(Path(sys.argv[1]), sys.argv[2])
