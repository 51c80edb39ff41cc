"""Sites, and the plain computation that a federation of them must equal."""

import itertools
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import busrun
from tests.ranks.jobs import wait_for
from tests.support import eventually, in_background

BATCH = 4


def parts(index, dropout=0.0, width=6):
    """Each site has weights of its own at first, and epochs of another length that end in a short batch."""
    torch.manual_seed(index)
    points = torch.randn(10 + 4 * index, 3) + index
    data = TensorDataset(points, (points.sum(1) > 3 * index).long())
    model = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(dropout), nn.Linear(width, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    loader = DataLoader(data, BATCH, shuffle=dropout > 0)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), loader


def site(index, bus, epochs=100, dropout=0.0, width=6, events=None, listed=False, declares=None, scores=None, **attach):
    """`events` say what happens while a step is made. `scores` has what each rank's local evaluation returns."""
    model, optimizer, scheduler, loader = parts(index, dropout, width)
    wrapped = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    attach = {"name": f"site-{index}", "start_interrupted": True, **attach}

    def score():
        if scores:
            return scores[dist.get_rank() if dist.is_initialized() else 0]
        model.eval()
        return {"loss": cross_entropy(model(loader.dataset[:][0]), loader.dataset[:][1]).item()}

    with busrun.attach(state=state, bus=bus, functions={"score": score}, **attach) as run:
        for _ in run.epochs(epochs):
            for inputs, targets in run.batches(list(loader) if listed else loader):
                event = (events or {}).get(run.step + 1)
                if event == "block":
                    wait_for(f"unblock-{run.step + 1}")
                elif event == "hold":
                    in_background(interrupt, bus, attach["name"])
                    eventually(lambda: not run._session.worker.queue.is_empty())
                elif event == "die":
                    os.kill(os.getpid(), signal.SIGKILL)
                optimizer.zero_grad()
                loss = cross_entropy(wrapped(inputs), targets)
                loss.backward()
                optimizer.step()
                if event == "nan":
                    model[0].weight.data[0, 0] = torch.nan
                if declares is not None:
                    run.declare_samples(declares)
                run.log(loss=loss)
            scheduler.step()
    return {"outcome": run.outcome, "step": run.step, "weights": model.state_dict()}


def interrupt(bus, name):
    with busrun.connect(bus) as client:
        client.interrupt(name)


def trainer_site(index, bus, **keywords):
    model, optimizer, scheduler, loader = parts(index)
    data = {"train": loader, "val": loader.dataset}
    keywords |= {"name": f"site-{index}", "bus": bus, "start_interrupted": True}
    busrun.Trainer(
        model=model, optimizer=optimizer, scheduler=scheduler, loss=cross_entropy, data=data, **keywords
    ).run(100)


def perfect_score():
    return {"error": 0.0, "samples": 2}


def glitchy_site(index, bus, kind="loop", glitch=2, dies=None, **attach):
    """One batch of its last rank has NaN. The loop accumulates by itself, so gradients wait at a round's end."""
    model, _, _, loader = parts(index)
    if kind == "sharded":
        torch.distributed.fsdp.fully_shard(model)
    optimizer, made = torch.optim.Adam(model.parameters(), lr=0.1), {"batches": 0}
    state, attach = {"made": made}, {"name": f"site-{index}", "bus": bus, "start_interrupted": True, **attach}

    def taken(inputs):
        made["batches"] += 1
        if made["batches"] == dies:
            os.kill(os.getpid(), signal.SIGKILL)
        is_last_rank = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1
        return inputs * torch.nan if made["batches"] == glitch and is_last_rank else inputs

    def update(_engine, batch):
        cross_entropy(model(taken(batch[0])), batch[1]).backward()
        if kind == "ignite" or made["batches"] % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()

    if kind == "trainer":
        trainer = busrun.Trainer(
            model=model, optimizer=optimizer, loss=cross_entropy, data=loader, state=state, **attach
        )
        trainer.add_hook("batch_start", lambda self: setattr(self, "batch", (taken(self.batch[0]), self.batch[1])))
        trainer.run(100)
        return
    state |= {"model": model, "optimizer": optimizer}
    if kind == "ignite":
        from ignite.engine import Engine

        busrun.adapters.ignite.attach(engine := Engine(update), state=state, **attach)
        engine.run(loader, max_epochs=100)
        return
    with busrun.attach(state=state, **attach) as run:
        for batch in run.batches(loader, until_step=100):
            update(None, batch)


def federate(bus, **options):
    with busrun.connect(bus) as client:
        return [each.worker for each in client.federate("site-*", **options)]


def evaluator(bus, scores):
    model = parts(0)[0]
    with busrun.attach(role="evaluator", follows="federation", score="all", state={"model": model}, bus=bus) as run:
        for step in run.evaluations():
            run.log(score=scores[step - 1], bias=model[3].bias[0])


def unblock(step):
    Path(f"unblock-{step}").touch()


class PlainSite:
    def __init__(self, index):
        self.model, self.optimizer, scheduler, loader = parts(index)

        def batches():
            for _ in itertools.count():
                yield from loader
                scheduler.step()

        self._batches, self.epoch_length = batches(), len(loader)

    def train(self, steps, mu):
        anchors, samples = [each.detach().clone() for each in self.model.parameters()], 0
        for inputs, targets in itertools.islice(self._batches, steps):
            self.optimizer.zero_grad()
            distance = sum((p - a).square().sum() for p, a in zip(self.model.parameters(), anchors, strict=True))
            (cross_entropy(self.model(inputs), targets) + mu / 2 * distance).backward()
            self.optimizer.step()
            samples += len(targets)
        return samples


def plainly(attendance, steps, mu=0.0, private=(), reset_optimizer=False, weights=None):
    """FedAvg in one process. `attendance` has each round's sites, and `steps` None means an epoch."""
    sites = {index: PlainSite(index) for index in {0, *itertools.chain(*attendance)}}
    shared = {key: each.clone() for key, each in sites[0].model.state_dict().items() if not key.startswith(private)}
    for indices in attendance:
        counts = []
        for index in indices:
            sites[index].model.load_state_dict(shared, strict=False)
            if reset_optimizer:
                sites[index].optimizer.state.clear()
            counts.append(sites[index].train(steps or sites[index].epoch_length, mu))
        counts = weights or counts
        for key, old in shared.items():
            values = [sites[index].model.state_dict()[key].double() for index in indices]
            mean = sum(value * count for value, count in zip(values, counts, strict=True)) / sum(counts)
            shared[key] = (mean if old.is_floating_point() else mean.round()).to(old.dtype)
    return shared
