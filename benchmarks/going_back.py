"""What a rollback takes beyond its steps, and what `recover` costs a step."""

import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import busrun
from benchmarks import turns
from benchmarks.harness import Row, live_bus, process, timed

_ROUNDS, _STEPS = 7, 100


def rollback() -> Iterator[Row]:
    with live_bus() as (directory, bus), process("-m", "benchmarks.going_back", str(directory)):
        bus.wait("trainer", state="interrupted", timeout=120)
        bus.step("trainer", 5)
        [saved] = bus.checkpoint("trainer")
        state, rounds = Path(str(saved.checkpoint), "state.pt"), []
        bus.step("trainer", _STEPS)
        for _ in range(_ROUNDS):
            baseline = timed(lambda: torch.load(state)) + timed(lambda: bus.step("trainer", _STEPS))
            rounds.append((timed(lambda: bus.rollback("trainer", saved.step + _STEPS)), baseline))
    own, baseline = map(statistics.median, zip(*rounds, strict=True))
    work = f"Rollback to {_STEPS} steps after a checkpoint"
    yield Row(work, own, "`torch.load` of it, and those steps", baseline, "1.2x", own <= 1.2 * baseline)


def recover_step() -> Iterator[Row]:
    def training(bus: Path, name: str, recover: bool) -> Callable[[turns.Job], None]:
        def train(job: turns.Job) -> None:
            state = {"model": job.model, "optimizer": job.optimizer}
            with busrun.attach(state=state, bus=bus, name=name, resume="never", recover=recover) as run:
                for inputs, targets in run.batches(job.batches):
                    job.optimizer.zero_grad()
                    (loss := cross_entropy(job.model(inputs), targets)).backward()
                    job.optimizer.step()
                    run.log(loss=loss)

        return train

    with live_bus() as (directory, _):
        # The method adds the time of both link threads, so the baseline is taken in the same way.
        pairs = [
            turns.step_seconds(training(directory, "one", False), training(directory, "other", x))
            for x in (False, True)
        ]
    baseline, own = (pairs[0][0] * with_links / alone for alone, with_links in pairs)
    yield Row("Step of a small MLP with `recover=True`", own, "Without", baseline, "1.01x", own <= 1.01 * baseline)


def _train(bus: str) -> None:
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
    optimizer = torch.optim.Adam(model.parameters())
    with busrun.attach(bus=bus, start_interrupted=True, checkpoint_every=None) as run:
        for _ in run.batches(range(10**6)):
            optimizer.zero_grad()
            (loss := cross_entropy(model(torch.randn(64, 784)), torch.randint(10, (64,)))).backward()
            optimizer.step()
            run.log(loss=loss)


if __name__ == "__main__":
    _train(sys.argv[1])
