"""The worker that the control benchmarks steer: `python -m benchmarks.trainer BUS KIND MEGABYTES [NAME [EVERY]]`."""

import itertools
import sys
import time
from pathlib import Path

import torch

import busrun
from benchmarks.harness import STEP_SECONDS


def main(bus: str, kind: str, megabytes: int, name: str = "trainer", every: str = "1") -> None:
    torch.set_num_threads(1)
    model = torch.nn.ParameterList(torch.zeros(250_000) for _ in range(megabytes))
    if kind == "evaluator":
        with busrun.attach(
            role="evaluator", follows="trainer", every=int(every), state={"model": model}, bus=bus
        ) as run:
            for _ in run.evaluations():
                run.log(score=1.0)
        return
    matrix = torch.ones(160, 160)
    with busrun.attach(
        state={"model": model},
        bus=bus,
        name=name,
        checkpoint_dir=Path(bus).with_name(name) if Path(bus).is_file() else None,
        params={"unused": 0},
        start_interrupted=kind == "site",
    ) as run:
        for _ in run.batches(itertools.count()):
            end = time.perf_counter() + STEP_SECONDS
            while time.perf_counter() < end:
                if kind == "torch":
                    matrix @ matrix
            run.log(loss=0.5)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), *sys.argv[4:])
