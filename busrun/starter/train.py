"""A plain PyTorch loop. After Ctrl-C or a kill, `python train.py` continues where it stopped."""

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

# Optional. `busrun set trainer noise=0.1` changes this as it runs.
busrun.configure(params={"noise": 0.0})
params = busrun.current().params

for _epoch in busrun.epochs(range(epochs)):
    for inputs, targets in busrun.batches(loader):
        loss = cross_entropy(model(inputs + params["noise"] * torch.randn_like(inputs)), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        busrun.log(loss=loss)
