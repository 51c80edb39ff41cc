"""A script with the three lines. It stops itself as $STOP says: a step, and a signal or "hold"."""

import os
import sys
import time

import torch
from torch.utils.data import DataLoader, TensorDataset

import busrun

if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
loader = DataLoader(TensorDataset(torch.randn(16, 3)), 4, shuffle=True, num_workers=int(os.environ.get("WORKERS", 0)))
model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(3, 1))
model = torch.nn.parallel.DistributedDataParallel(model) if "RANK" in os.environ else model
# Not one of torch's optimizers, the first of which takes seconds to import its compiler.
rate = float(sys.argv[1]) if sys.argv[1:] else 0.1

for _epoch in busrun.epochs(range(3)):
    for i, (x,) in busrun.batches(enumerate(loader)):
        model.zero_grad()
        (loss := (model(x) - i).square().mean()).backward()
        for each in model.parameters():
            each.data -= rate * each.grad
        busrun.log(loss=loss)
        step, _, how = os.environ.get("STOP", "-1").partition(" ")
        if busrun.current().step == int(step):
            print("stopping", flush=True)
            while how == "hold" and not os.path.exists("go"):  # noqa: PTH110
                time.sleep(0.01)
            os.kill(os.getpid(), 0 if how == "hold" else int(how))
if "RANK" in os.environ:
    torch.distributed.destroy_process_group()
busrun.log(final=1)
print("result", [each.tolist() for each in model.parameters()], torch.rand(()))
