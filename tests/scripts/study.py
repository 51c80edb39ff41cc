"""A script with arguments, a validation score and no block."""

import argparse
import sys
from types import SimpleNamespace

import torch

import busrun

# An optimizer imports the compiler only to switch it off, which would double the time of each start.
sys.modules["torch._dynamo"] = torch._dynamo = SimpleNamespace(disable=lambda f, *_, **__: f, graph_break=lambda: None)

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--api-key")
arguments = parser.parse_args()

torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=arguments.lr)
for epoch in busrun.epochs(range(arguments.epochs)):
    for inputs in busrun.batches(torch.ones(4, 2)):
        loss = model(inputs).square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        busrun.log(loss=loss)
    busrun.log(val_acc=[0.5, 0.9, 0.7][epoch])
torch.save(model.state_dict(), f"final-{arguments.lr}.pt")
