"""Scores the trainer's weights on held-out data, in a process of its own."""

import torch
from task import make_data, make_model
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import busrun

loader = DataLoader(make_data(4096, seed=1), batch_size=512)
model = make_model().eval()

with busrun.attach(role="evaluator", state={"model": model}) as run, torch.no_grad():
    for _step in run.evaluations():
        for inputs, targets in run.batches(loader):
            outputs = model(inputs)
            run.mean("accuracy", (outputs.argmax(1) == targets).sum(), len(targets))
            run.mean("val_loss", cross_entropy(outputs, targets, reduction="sum"), len(targets))
