"""What the training loop pays."""

import contextlib
from collections.abc import Iterator

import torch
from ignite.engine import Engine
from torch import nn
from torch.nn.functional import cross_entropy

import busrun
from benchmarks.harness import Row, against_first, live_bus, medians, timed

STEPS = 200_000
TRAINER_STEPS = 500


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
        "Empty step with one `log`, on a bus", step, "Bare Ignite Engine iteration", iteration, "1x", step <= iteration
    )


def trainer_step() -> Iterator[Row]:
    torch.manual_seed(0)
    batches = [(torch.randn(64, 784), torch.randint(10, (64,))) for _ in range(10)] * (TRAINER_STEPS // 10)
    model = small_mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def bare() -> None:
        for inputs, targets in batches:
            optimizer.zero_grad()
            cross_entropy(model(inputs), targets).backward()
            optimizer.step()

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
