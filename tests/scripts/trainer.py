"""A trainer with dropout, shuffling, augmentation and a schedule. Tests shape it through $SETTINGS."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

import busrun

# An optimizer imports the compiler only to switch it off, which would double the time of each start.
sys.modules["torch._dynamo"] = torch._dynamo = SimpleNamespace(disable=lambda f, *_, **__: f, graph_break=lambda: None)

settings = json.loads(os.environ.get("SETTINGS", "{}"))


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.full((4,), index / 40) + torch.rand(4) + np.random.rand() + random.random(), index


def wait_for(path):
    print("blocked", flush=True)
    while not Path(path).exists():
        time.sleep(0.01)


torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
model.register_buffer("steps", torch.tensor(0))
model.register_buffer("ballast", torch.zeros(settings.get("ballast", 0)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
loader = torch.utils.data.DataLoader(Noisy(), 4, shuffle=True, num_workers=settings.get("num_workers", 0))
if settings.get("own_handler"):
    signal.signal(signal.SIGTERM, lambda *_: print("own handler ran"))

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
with busrun.attach(state=state, params={"weight": 1.0}, **settings.get("attach", {})) as run:
    for epoch in run.epochs(settings.get("epochs", 3)):
        for inputs, indices in run.batches(loader):
            if run.step + 1 == settings.get("fail_in"):
                raise ArithmeticError("the loss \x1b[31mexploded")
            if run.step + 1 == settings.get("block_in"):
                wait_for("unblock")
            loss = model(inputs).square().mean() * run.params["weight"]
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            model.steps += 1
            run.log(loss=loss, first_index=indices[0])
            time.sleep(settings.get("step_seconds", 0))
        scheduler.step()
        run.log(epochs_done=epoch + 1)
print(f"after the block: {run.outcome} at step {run.step}")
torch.save(model.state_dict(), settings.get("out", "final.pt"))
