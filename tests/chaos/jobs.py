"""The processes that the chaos is let loose on."""

import importlib.util
import math
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import busrun

EPOCHS, EPOCH_STEPS, EVERY = 30, 10, 25
STEPS = EPOCHS * EPOCH_STEPS
SETTINGS = {"checkpoint_every": 7, "recover": True}


class Noisy(Dataset):
    def __len__(self):
        return 4 * EPOCH_STEPS * (dist.get_world_size() if dist.is_initialized() else 1)

    def __getitem__(self, index):
        return torch.full((4,), index / 40) + torch.rand(4) + random.random()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))


def leads():
    return not (dist.is_initialized() and dist.get_rank())


def fork_if_asked():
    """One child leaves through the block, and another is ended at once."""
    if leads() and Path("fork").exists():
        Path("fork").unlink()
        if not (child := os.fork()):
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
        if not (child := os.fork()):
            time.sleep(60)
            os._exit(1)
        os.kill(child, signal.SIGTERM)
        assert os.waitpid(child, 0)[1] == signal.SIGTERM


def is_struck():
    """Once, as by a fault of the hardware."""
    if is_due := leads() and Path("nan").exists():
        Path("nan").unlink()
    return is_due


def trainer(only=None, **attach):
    """It trains `only` on the batches of these numbers."""
    model = network()
    wrapped = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    sampler = DistributedSampler(Noisy()) if dist.is_initialized() else None
    loader = DataLoader(Noisy(), 4, shuffle=sampler is None, sampler=sampler)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "notes": (notes := [])}
    trained = []

    def note(number):
        """The file shows each time that it has run, and the state those that count."""
        notes.append(number)
        if leads():
            with Path("applied").open("a") as file:
                file.write(f"{number} {os.getpid()}\n")

    with busrun.attach(state=state, params={"idle": 0}, functions={"note": note}, **attach) as run:
        for epoch in run.epochs(EPOCHS):
            if sampler:
                sampler.set_epoch(epoch)
            for inputs in run.batches(loader):
                number = epoch * EPOCH_STEPS + run.batch
                if only is not None and number not in only:
                    continue
                trained.append(number)
                fork_if_asked()
                loss = wrapped(inputs).square().mean() * (math.nan if attach and is_struck() else 1)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                run.log(loss=loss)
                # So that the run outlasts the faults.
                time.sleep(0.02 if attach and not Path("hurry").exists() else 0)
            scheduler.step()
    return {"weights": model.state_dict(), "notes": notes, "trained": trained, "idle": run.params["idle"]}


def trainer_as_script(**attach):
    """A fork needs a command line."""
    main, spec = sys.modules["__main__"], importlib.util.find_spec("tests.chaos.train")
    main.__spec__, main.__file__ = spec, spec.origin
    return trainer(**SETTINGS, **attach)


def evaluator(bus):
    model = network()
    with busrun.attach(
        role="evaluator", follows="trainer", every=EVERY, score="all", state={"model": model}, bus=bus
    ) as run:
        for _ in run.evaluations():
            for _ in run.batches(range(3)):
                run.log(bias=model[2].bias[0])


def client(bus, command, arguments):
    """What became of the command, as the client was told."""
    try:
        with busrun.connect(bus, timeout=20) as connected:
            Path(f"client-{os.getpid()}").touch()
            return getattr(connected, command)(*arguments, timeout=20)
    except busrun.BusrunError as error:
        return str(error)
