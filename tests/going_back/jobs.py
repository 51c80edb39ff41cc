"""One training in three forms. `drop` and `settings` do by hand what `skip` and `set` do."""

import math
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import busrun

EPOCHS, BATCHES = 4, 6
STEPS = EPOCHS * BATCHES


class BadGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * math.nan


def parts():
    torch.manual_seed(0)
    size = dist.get_world_size() if dist.is_initialized() else 1
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.1), nn.Linear(8, 1))
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=0.01, weight_decay=0.01)
    data = TensorDataset(points := torch.randn(4 * BATCHES * size, 3), points.sum(1, keepdim=True))
    sampler = DistributedSampler(data) if size > 1 else None
    loader = DataLoader(data, 4, shuffle=sampler is None, sampler=sampler)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), loader


def harmed(loss, harm):
    """Only the last rank is harmed."""
    if harm is None or (dist.is_initialized() and dist.get_rank() + 1 < dist.get_world_size()):
        return loss
    if harm == "once":
        harm = "nan" if not Path("harmed").exists() else None
        Path("harmed").touch()
    if harm == "kill" and Path("kill").exists():
        Path("kill").unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    while harm == "wait" and Path("wait").exists():
        Path("waiting").touch()
        time.sleep(0.01)
    factor = {"nan": math.nan, "spike": 1000.0, "entropy": 1 + os.urandom(1)[0] / 256 + os.getpid() * time.time() % 1}
    return BadGradient.apply(loss) if harm == "gradient" else loss * factor.get(harm, 1.0)


def three_lines(harms=None, drop=(), settings=None, **keywords):
    """`harms` and `drop` go by the batch's number in the run, from 1, and `settings` by the steps made."""
    model, optimizer, scheduler, loader = parts()
    wrapped = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    busrun.configure(**{"checkpoint_every": 5, "keep": 9, **keywords})
    made = 0
    for epoch in busrun.epochs(EPOCHS):
        if dist.is_initialized():
            loader.sampler.set_epoch(epoch)
        total, passes = 0.0, 0
        for number, (inputs, targets) in busrun.batches(enumerate(loader, epoch * BATCHES + 1)):
            if number in drop:
                continue
            if change := (settings or {}).get(made):
                change(optimizer)
            optimizer.zero_grad()
            (loss := harmed(mse_loss(wrapped(inputs), targets), (harms or {}).get(number))).backward()
            optimizer.step()
            made, passes, total = made + 1, passes + 1, total + loss.item()
            busrun.log(loss=loss, seconds=time.time())
        scheduler.step()
        busrun.log(score=total / passes)
    run = busrun.current()
    return model.state_dict() | (run.best_weights() if "early_stopping" in keywords else {})


def block(**keywords):
    model, optimizer, scheduler, loader = parts()
    with busrun.attach(checkpoint_every=5, keep=9, **keywords) as run:
        for _ in run.epochs(EPOCHS):
            for inputs, targets in run.batches(loader):
                optimizer.zero_grad()
                (loss := mse_loss(model(inputs), targets)).backward()
                optimizer.step()
                run.log(loss=loss)
            scheduler.step()
    return model.state_dict()


def trainer_class(**keywords):
    model, optimizer, scheduler, loader = parts()
    given = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loss": mse_loss, "data": loader}
    trainer = busrun.Trainer(**given, checkpoint_every=5, keep=9, **keywords)
    trainer.run(EPOCHS)
    return trainer.weights()


def draws_its_own(bad=None, accumulate=1, **keywords):
    """Returns what it has drawn in each pass. A batch is bad if its first number is `bad`."""
    torch.manual_seed(0)
    model, own, drawn = nn.Linear(1, 1), torch.Generator().manual_seed(1), []
    busrun.configure(**keywords)
    for step in busrun.steps(6, accumulate):
        drawn.append((step, torch.rand(()).item(), torch.rand((), generator=own).item()))
        busrun.log(loss=math.nan if drawn[-1][1] == bad else model(torch.ones(1)))
    return drawn


def advances_an_iterator(**keywords):
    def forever():
        while True:
            yield from DataLoader(range(5))

    batches = forever()
    busrun.configure(**keywords)
    seen = []
    for _ in busrun.steps(6):
        seen += next(batches).tolist()
    return seen


def spoils_unseen(scales, bad=None, drop=None, **keywords):
    """A bad batch shows in no logged value that counts: it passes for an overflow, or its loss is not logged."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu", enabled=scales)
    busrun.configure(checkpoint_every=4, **keywords)
    for number, inputs in busrun.batches(list(enumerate(torch.randn(12, 4, 2)))):
        if number == drop:
            continue
        optimizer.zero_grad()
        scaler.scale(loss := model(inputs * (math.nan if number == bad else 1)).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        if scales or number % 7 == 0:
            busrun.log(loss=loss)
    return model.state_dict()


def with_scaler(**keywords):
    """Its first steps overflow. Returns how many passes the process has made."""
    model, optimizer, _, loader = parts()
    scaler, passes = torch.amp.GradScaler("cpu", init_scale=2.0**127), 0
    busrun.configure(ignore="passes", **keywords)
    for _ in busrun.epochs(EPOCHS):
        for inputs, targets in busrun.batches(loader):
            optimizer.zero_grad()
            scaler.scale(100 * mse_loss(model(inputs), targets)).backward()
            scaler.unscale_(optimizer)
            busrun.log(norm=nn.utils.clip_grad_norm_(model.parameters(), 1.0))
            scaler.step(optimizer)
            scaler.update()
            passes += 1
    return passes
