"""What several ranks pay. As a program it is one rank: `python -m benchmarks.ranks DIRECTORY RANK`."""

import itertools
import json
import os
import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import busrun
from benchmarks.harness import Row, against_first, live_bus, medians, process, timed

STEPS = 40
ROUNDS = 101


def ddp() -> Iterator[Row]:
    moments = random.Random(0)
    with (
        live_bus() as (directory, bus),
        process("-m", "benchmarks.ranks", str(directory), "0"),
        process("-m", "benchmarks.ranks", str(directory), "1"),
    ):
        bus.wait("trainer", step=STEPS * ROUNDS + 1)
        bare, step, flagged = json.loads((directory / "steps.json").read_text())

        def interrupt() -> float:
            bus.resume("trainer")
            time.sleep(moments.uniform(0.01, 0.03))
            return timed(lambda: bus.interrupt("trainer"))

        [latency] = medians([interrupt], rounds=200)
    yield Row("Step of 2-rank DDP with one `log`, on a bus", step, "Bare DDP", bare, "1.03x", step <= 1.03 * bare)
    yield Row("The same", step, "DDP that all-reduces a flag", flagged, "1x", step <= flagged)
    yield Row(
        "Interrupt of those ranks", latency, "Two of their steps", 2 * step, "That + 10 ms", latency <= 2 * step + 0.01
    )


def be_a_rank(directory: Path, rank: int) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{directory}/store", world_size=2, rank=rank)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    inputs, targets, flag = torch.randn(64, 784), torch.randint(10, (64,)), torch.zeros(1)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        return loss

    def bare() -> None:
        for _ in range(STEPS):
            step()

    def flagged() -> None:
        for _ in range(STEPS):
            step()
            dist.all_reduce(flag)

    with busrun.attach(state={"model": model, "optimizer": optimizer}, bus=directory) as run:
        batches = iter(run.batches(range(10**9)))

        def ours() -> None:
            for _ in itertools.islice(batches, STEPS):
                run.log(loss=step())

        seconds = against_first([lambda work=work: timed(work) / STEPS for work in (bare, ours, flagged)], ROUNDS)
        if rank == 0:
            (directory / "steps.json").write_text(json.dumps(seconds))
        while True:
            ours()


if __name__ == "__main__":
    be_a_rank(Path(sys.argv[1]), int(sys.argv[2]))
