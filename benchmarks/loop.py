"""What the training loop pays."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine
from torch.nn.functional import cross_entropy

import busrun
from benchmarks import turns
from benchmarks.harness import Row, live_bus, medians, process, timed

STEPS = 200_000

_FIRST_STEP = """
import pathlib, time, torch, busrun
model = torch.nn.Linear(784, 64)
with busrun.attach(state={"model": model, "optimizer": torch.optim.SGD(model.parameters())}) as run:
    for _ in run.batches(range(1)):
        pathlib.Path("first-step").write_text(str(time.time()))
"""


def empty_step() -> Iterator[Row]:
    with live_bus() as (directory, bus):

        def ours() -> float:
            with busrun.attach(state={}, bus=directory, resume="never") as run:

                def loop() -> None:
                    for _ in run.batches(range(STEPS)):
                        run.log(loss=0.5)

                seconds = timed(loop)
            assert len(bus.metrics("trainer")) == STEPS
            return seconds / STEPS

        def ignite() -> float:
            return timed(lambda: Engine(lambda _engine, _batch: None).run(range(STEPS))) / STEPS

        step, iteration = medians([ours, ignite], rounds=5)
    yield Row(
        "Empty step with one `log`, on a bus",
        step,
        "Bare Ignite Engine iteration",
        iteration,
        "0.5x",
        2 * step <= iteration,
    )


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
    with tempfile.TemporaryDirectory() as folder:
        script, stamp = Path(folder, "train.py"), Path(folder, "first-step")
        script.write_text(_FIRST_STEP)

        def until_first_step(*launcher: str) -> float:
            began = time.time()
            subprocess.run([sys.executable, *launcher, str(script)], cwd=folder, check=True, capture_output=True)
            return float(stamp.read_text()) - began

        ours, alone = medians([lambda: until_first_step("-m", "busrun", "run", "--fresh"), until_first_step], rounds=7)
    yield Row(
        "From `busrun run` to the first step",
        ours,
        "`python` and the same script",
        alone,
        "That + 1 s",
        ours <= alone + 1,
    )
