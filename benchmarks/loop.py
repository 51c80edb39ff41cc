"""What the training loop pays."""

from collections.abc import Iterator

from ignite.engine import Engine

import busrun
from benchmarks.harness import Row, live_bus, medians, timed

STEPS = 200_000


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
