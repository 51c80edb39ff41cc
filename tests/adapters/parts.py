"""What the jobs of all frameworks are made of."""

import collections
import math
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset


class Points(Dataset):
    """Its noise comes from the global generators. With a `log`, it notes each sample that it loads there."""

    def __init__(self, count, as_dict=False, noise=0.1, log=None):
        self.points = torch.randn(count, 3, generator=torch.Generator().manual_seed(count))
        self.as_dict, self.noise, self.log = as_dict, noise, log

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        note_load(self.log, index)
        noise = torch.randn(3) + random.random() - np.random.rand()
        point, label = self.points[index] + self.noise * noise, (self.points[index].sum() > 0).long()
        return {"image": point, "label": label} if self.as_dict else (point, label)


class Stream(IterableDataset):
    """It shuffles in a buffer. With a small one, its place cannot be saved. A rival shares dropout's generator."""

    def __init__(self, samples, buffered=4, is_rival=False):
        self.buffered, self.is_rival = buffered, is_rival or buffered != 4
        self.samples = [samples[index] for index in range(len(samples))]

    def __iter__(self):
        waiting = []
        order = range(len(self.samples))
        for index in collections.deque(order) if self.buffered == 4 else order:
            waiting.append(self.samples[index])
            if len(waiting) == self.buffered:
                yield waiting.pop(int(torch.randint(self.buffered, ())) if self.is_rival else random.randrange(4))
        yield from waiting


def note_load(log, index):
    if log:
        with Path(log).open("a") as file:
            print(index, file=file)


def seed(number=0):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


def network():
    seed()
    return nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.3), nn.Linear(8, 2))


def shared_loader(data, **keywords):
    sampler = DistributedSampler(data) if dist.is_initialized() else None
    return DataLoader(data, 2, shuffle=sampler is None, sampler=sampler, **keywords)


def distributed(model):
    return nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model


def sharded(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=init_device_mesh("cpu", (world(),)))


def new_scaler(is_enabled=True):
    return torch.amp.GradScaler("cpu", init_scale=64.0, growth_factor=3.0, growth_interval=3, enabled=is_enabled)


def happen(events, step):
    """`events` say what happens while a step is made."""
    event = (events or {}).get(step)
    if event == "fail":
        raise ValueError("the job's own fault")
    if event == "block":
        print("blocked", flush=True)
        while not Path("unblock").exists():
            time.sleep(0.01)
        return 1.0
    if event == "nan":
        # Once, as by a fault of the hardware.
        is_first = not Path("struck").exists()
        Path("struck").touch()
        return math.nan if is_first else 1.0
    if event and (not dist.is_initialized() or dist.get_rank() == 1):
        os.kill(os.getpid(), signal.Signals[event])
    return 1.0


def note_hooks(base):
    seen = []
    # Lightning's own file is made with its hooks.
    names = [name for name in vars(base) if name.startswith("on_") and "checkpoint" not in name]
    return type("Notes", (base,), {name: lambda *_, name=name, **__: seen.append(name) for name in names})(), seen


def tell_of_ranks():
    if dist.is_initialized():
        rank = str(dist.get_rank())
        os.environ |= {"LOCAL_RANK": rank, "RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
