"""What runs on each machine. A machine is a folder."""

import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import busrun
from tests.ranks.jobs import Noisy, new_model, wait_for

STEPS = 20


def train(machine, environment=(), events=None, rate=0.01, frozen=0, **keywords):
    """`events` has, by step, the name of a signal or of a file to wait for."""
    os.environ.update(environment)
    Path(machine).mkdir(exist_ok=True)
    os.chdir(machine)
    model, rank = new_model(), dist.get_rank() if dist.is_initialized() else 0
    model.register_buffer("frozen", torch.rand(frozen))
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.Adam(model.parameters(), rate)
    torch.manual_seed(rank)
    loader = DataLoader(Noisy(20), 4, shuffle=True)
    busrun.configure(**{"checkpoint_every": 3, "keep": 2, "ignore": ["events"], **keywords})
    for _ in busrun.epochs(4):
        for inputs, targets in busrun.batches(loader):
            optimizer.zero_grad()
            (loss := torch.nn.functional.cross_entropy(wrapped(inputs), targets)).backward()
            optimizer.step()
            busrun.log(loss=loss)
            if (event := (events or {}).get(busrun.current().step + 1, "")).startswith("SIG"):
                os.kill(os.getpid(), signal.Signals[event])
            elif event:
                wait_for(f"../{event}")
    busrun.log(last=1)
    return model.state_dict()
