"""What the training loop pays."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine
from torch.nn.functional import cross_entropy

import busrun
from benchmarks import turns
from benchmarks.harness import Row, against_first, live_bus, medians, process, timed

# Enough for several of the link thread's turns, whose packing counts.
STEPS = 1_000_000

_FIRST_STEP = """
import time
began = time.time()
import pathlib, torch
model = torch.nn.Linear(784, 64)
optimizer = torch.optim.SGD(model.parameters())
torchs = time.time() - began
for _ in {loop}:
    pathlib.Path("first-step").write_text(f"{{time.time()}} {{torchs}}")
"""


def empty_step() -> Iterator[Row]:
    with live_bus() as (directory, bus):

        def ours(loop: Callable[[busrun.Run], None]) -> float:
            with busrun.attach(state={}, order="loader", bus=directory, resume="never") as run:
                seconds = timed(lambda: loop(run))
            assert len(bus.history("trainer")["step"]) == STEPS
            return seconds / STEPS

        def with_functions(_run: busrun.Run) -> None:
            for _ in busrun.steps(STEPS):
                busrun.log(loss=0.5)

        def with_methods(run: busrun.Run) -> None:
            for _ in run.batches(range(STEPS)):
                run.log(loss=0.5)

        def ignite() -> float:
            return timed(lambda: Engine(lambda _engine, _batch: None).run(range(STEPS // 5))) / (STEPS // 5)

        iteration, *steps = against_first([ignite, lambda: ours(with_functions), lambda: ours(with_methods)], rounds=15)
    for name, step in zip(("busrun.log", "run.log"), steps, strict=True):
        work = f"Empty step with one `{name}`, on a bus"
        yield Row(work, step, "Bare Ignite Engine iteration", iteration, "0.2x", 5 * step <= iteration)


def mlp_step() -> Iterator[Row]:
    with live_bus() as (directory, bus), process("-m", "busrun", "monitor", "--bus", str(directory)):

        def ours(job: turns.Job) -> None:
            state = {"model": job.model, "optimizer": job.optimizer}
            with busrun.attach(state=state, bus=directory, resume="never") as run:
                for inputs, targets in run.batches(job.batches):
                    run.log(loss=_update(job, inputs, targets))

        bare, step = turns.step_seconds(_bare_loop, ours)
        assert len(bus.metrics("trainer")) == turns.STEPS
    work = "Step of a small MLP that logs its loss, with a monitor"
    yield Row(work, step, "Bare loop", bare, "1.03x", step <= 1.03 * bare)


def trainer_step() -> Iterator[Row]:
    with live_bus() as (directory, bus):

        def ours(job: turns.Job) -> None:
            parts: dict[str, Any] = {"model": job.model, "optimizer": job.optimizer, "data": job.batches}
            busrun.Trainer(**parts, loss=cross_entropy, bus=directory, resume="never", progress=False).run(1)

        bare, step = turns.step_seconds(_bare_loop, ours)
        assert len(bus.metrics("trainer")) == turns.STEPS
    yield Row("Step of a `Trainer` that logs its loss, on a bus", step, "Bare loop", bare, "1.05x", step <= 1.05 * bare)


def step_noise() -> Iterator[Row]:
    bare, same = turns.step_seconds(_bare_loop, _bare_loop)
    yield Row(
        "That bare loop, as a check of the method", same, "Itself", bare, "0.99x to 1.01x", abs(same / bare - 1) <= 0.01
    )


def _bare_loop(job: turns.Job) -> None:
    for inputs, targets in job.batches:
        _update(job, inputs, targets)


def _update(job: turns.Job, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    job.optimizer.zero_grad()
    loss = cross_entropy(job.model(inputs), targets)
    loss.backward()
    job.optimizer.step()
    return loss


def launch() -> Iterator[Row]:
    of_torch: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "bare.py").write_text(_FIRST_STEP.format(loop="range(1)"))
        Path(folder, "train.py").write_text("import busrun" + _FIRST_STEP.format(loop="busrun.steps(1)"))

        def python(*arguments: str) -> None:
            subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)

        def until_first_step(*arguments: str) -> Callable[[], float]:
            def measure() -> float:
                began = time.time()
                python(*arguments)
                stepped, torchs = map(float, Path(folder, "first-step").read_text().split())
                of_torch.append(torchs)
                return stepped - began - torchs

            return measure

        starts = ["bare.py"], ["train.py"], ["-m", "busrun", "run", "train.py", "--fresh"]
        # torch's own start varies by more than all the rest takes, so each gets the same.
        besides = medians([until_first_step(*each) for each in starts], 15)
        bare, *ours = (each + statistics.median(of_torch) for each in besides)
        empty, imported = medians(
            [lambda: timed(lambda: python("-c", "")), lambda: timed(lambda: python("-c", "import busrun"))], 21
        )
    yield Row("`import busrun`", imported, "Starting Python", empty, "That + 30 ms", imported <= empty + 0.03)
    for name, seconds in zip(("python train.py", "busrun run"), ours, strict=True):
        work = f"From `{name}` to the first step"
        yield Row(work, seconds, "The script without busrun", bare, "That + 0.3 s", seconds <= bare + 0.3)
