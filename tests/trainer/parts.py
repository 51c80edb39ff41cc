"""A small job with dropout, shuffling, a short last batch and a schedule."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import busrun

EVENTS = ("fit_start", "epoch_start", "batch_start", "forward", "regularizer", "backward", "update", "batch_end")
EVENTS += ("epoch_end", "fit_end", "interrupt", "resume", "terminate")
SAMPLES, BATCHES = 18, 5


def parts():
    torch.manual_seed(0)
    points = torch.randn(SAMPLES, 4)
    data = TensorDataset(points, (points.sum(1) > 0).long())
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8), data


def make(kind=busrun.Trainer, **keywords):
    model, optimizer, scheduler, data = parts()
    splits = {"train": DataLoader(data, 4, shuffle=True), "val": data}
    given = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loss": cross_entropy, "data": splits}
    return kind(**given | keywords)


def make_evaluator(**keywords):
    model, _, _, data = parts()
    given = {"model": model, "loss": cross_entropy, "data": data, "batch_size": 4, "metrics": ["accuracy"]}
    return busrun.Evaluator(**given | keywords)


def traced(engine, events=EVENTS):
    trace = []
    for event in events:
        engine.add_hook(event, lambda each, event=event: trace.append((event, each.epoch, each.step)))
    return trace


def at_step(engine, step, action):
    def once(each):
        if each.step == step:
            engine.remove_hook("batch_end", once)
            action()

    engine.add_hook("batch_end", once)


def unbroken(epochs, **keywords):
    trainer = make(**keywords)
    trainer.run(epochs)
    return trainer.weights()
