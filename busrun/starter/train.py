"""A plain PyTorch loop. It also runs alone, as `python train.py`."""

import argparse

import torch
from task import make_data, make_model
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import busrun

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=40)
epochs = parser.parse_args().epochs

torch.manual_seed(0)
loader = DataLoader(make_data(25_600, seed=0), batch_size=128, shuffle=True)
model = make_model()
optimizer = torch.optim.Adam(model.parameters(), lr=5e-4)

# busrun finds what has to survive a restart. `busrun set trainer noise=0.1` changes a param as it runs.
with busrun.attach(params={"noise": 0.0}) as run:
    for _epoch in run.epochs(epochs):
        for inputs, targets in run.batches(loader):
            loss = cross_entropy(model(inputs + run.params["noise"] * torch.randn_like(inputs)), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)
