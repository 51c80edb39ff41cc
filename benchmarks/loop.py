"""What the training loop pays."""

import contextlib
import copy
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from ignite.engine import Engine
from torch import nn
from torch.nn.functional import cross_entropy

import busrun
from benchmarks.harness import Row, against_first, live_bus, medians, process, timed

STEPS = 200_000
TRAINER_STEPS = 500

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
    torch.manual_seed(0)
    batches = [(torch.randn(64, 784), torch.randint(10, (64,))) for _ in range(10)] * (TRAINER_STEPS // 10)
    model = small_mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    # The bare loop has one of its own, on which busrun has no hook.
    bare_model = copy.deepcopy(model)
    bare_optimizer = torch.optim.SGD(bare_model.parameters(), lr=1e-3, momentum=0.9)

    def bare() -> None:
        for inputs, targets in batches:
            _update(bare_model, bare_optimizer, inputs, targets)

    with (
        live_bus() as (directory, bus),
        process("-m", "busrun", "monitor", "--bus", str(directory)),
        one_thread(),
        busrun.attach(state={"model": model, "optimizer": optimizer}, bus=directory) as run,
    ):

        def ours() -> None:
            for inputs, targets in run.batches(batches, until_step=run.step + TRAINER_STEPS):
                run.log(loss=_update(model, optimizer, inputs, targets))

        bare_step, step = against_first([lambda: timed(bare) / TRAINER_STEPS, lambda: timed(ours) / TRAINER_STEPS], 61)
        bus.wait("trainer", step=run.step)
        assert len(bus.metrics("trainer")) == run.step
    work = "Step of a small MLP that logs its loss, with a monitor"
    yield Row(work, step, "Bare loop", bare_step, "1.03x", step <= 1.03 * bare_step)


def _update(
    model: nn.Module, optimizer: torch.optim.Optimizer, inputs: torch.Tensor, targets: torch.Tensor
) -> torch.Tensor:
    optimizer.zero_grad()
    loss = cross_entropy(model(inputs), targets)
    loss.backward()
    optimizer.step()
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


def trainer_step() -> Iterator[Row]:
    torch.manual_seed(0)
    batches = [(torch.randn(64, 784), torch.randint(10, (64,))) for _ in range(10)] * (TRAINER_STEPS // 10)
    model = small_mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def bare() -> None:
        for inputs, targets in batches:
            _update(model, optimizer, inputs, targets)

    with live_bus() as (directory, bus), one_thread():
        trainer = busrun.Trainer(
            model=model, optimizer=optimizer, loss=cross_entropy, data=batches, bus=directory, progress=False
        )

        def ours() -> None:
            trainer.run(steps=TRAINER_STEPS)

        bare_step, step = against_first([lambda: timed(bare) / TRAINER_STEPS, lambda: timed(ours) / TRAINER_STEPS], 61)
        trainer.terminate()
        assert len(bus.metrics("trainer")) == trainer.step
    yield Row(
        "Step of a `Trainer` that logs its loss, on a bus",
        step,
        "Bare loop",
        bare_step,
        "1.05x",
        step <= 1.05 * bare_step,
    )


def small_mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """As each of several workers on a host would have."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
