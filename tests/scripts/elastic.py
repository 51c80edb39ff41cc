"""A script for torchrun's elastic mode, as people write it. Each rank notes the samples that it trains on."""

import json
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import busrun

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
sampler = DistributedSampler(range(3000))
loader = DataLoader(range(3000), 6 // dist.get_world_size(), sampler=sampler)
for epoch in busrun.epochs(1):
    sampler.set_epoch(epoch)
    for indices in busrun.batches(loader):
        model(indices[:, None].float()).sum().backward()
        optimizer.step()
        with Path("seen.jsonl").open("a") as file:
            print(json.dumps([dist.get_world_size(), indices.tolist()]), file=file)
        time.sleep(0 if Path("hurry").exists() else 0.2)
dist.destroy_process_group()
