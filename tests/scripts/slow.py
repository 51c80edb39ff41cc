"""A script with the three lines. Each part of its step takes the seconds in the file of that name, or hangs on -1."""

import argparse
import contextlib
import logging
import os
import socket
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

import busrun
from busrun.worker.features.stalls import pauses

# An optimizer imports the compiler only to switch it off, which would double the time of each start.
if "PROFILED" not in os.environ:
    torch._dynamo = SimpleNamespace(disable=lambda f, *_, **__: f, graph_break=lambda: None)
    sys.modules["torch._dynamo"] = torch._dynamo
pauses.LEAST_SECONDS = float(os.environ.get("LEAST_SECONDS", 30))


def spend(part):
    seconds = -1.0
    while seconds < 0:
        seconds = float((Path(part).exists() and Path(part).read_text()) or 0)
        time.sleep(seconds if seconds >= 0 else 0.01)


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        spend("data")
        return torch.rand(4) + index


class Model(torch.nn.Sequential):
    def forward(self, inputs):
        spend("forward")
        return super().forward(inputs)


class Meter:
    total = 0.0

    @property
    def mean(self):
        raise AssertionError("the script's code has run")

    __repr__ = __len__ = mean.fget


def main():
    torch.manual_seed(0)
    args = argparse.Namespace(lr=0.01, wandb_api_key="sk-abcdefgh", database="postgres://me:hunter22@db/x")
    header, environment, copied = f"Bearer {args.wandb_api_key}", dict(os.environ), os.environ.get("PRIVATE")
    model = Model(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    model[0].weight.register_hook(lambda _: spend("backward"))
    optimizer = torch.optim.SGD(model.parameters(), args.lr / 100)
    optimizer.register_step_post_hook(lambda *_: spend("optimizer"))
    loader = torch.utils.data.DataLoader(Points(), 1, shuffle=True, num_workers=int(os.environ.get("WORKERS", 0)))
    meter, retries, log, wire, spoilt = Meter(), 0, logging.getLogger(), socket.socket(), np.array([1, np.nan, 3])
    with contextlib.ExitStack() as profilers:
        busrun.configure(ignore=["retries"], start_interrupted="HELD" in os.environ, checkpoint_every=5)
        for _ in busrun.epochs(range(int(os.environ.get("EPOCHS", 10_000)))):
            for inputs in busrun.batches(loader):
                if Path("own-profiler").exists():
                    Path("own-profiler").unlink()
                    schedule = torch.profiler.schedule(wait=0, warmup=1, active=10**6)
                    profilers.enter_context(torch.profiler.profile(schedule=schedule))
                loss = model(inputs).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                spend("other")
                meter.total, retries = meter.total + loss.item(), retries + 1
            spend("validation")
            log.debug("%s", (header, environment, copied, wire, spoilt, args))
    print("result", [each.tolist() for each in model.parameters()], torch.rand(()))


main()
