"""The runs whose files are stored. A change to what one of them computes makes its stored files useless.

They give the same bits on any processor. Whatever reaches the weights is a sum of two numbers, or a product with zero
or a power of two. So neither the order of a sum nor a fused multiply-add can round it differently. The loss is a longer
sum, and nothing may depend on its value.
"""

import functools
import importlib
import random
import signal
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import busrun

WIDTH, BATCH, EPOCH_STEPS, EPOCHS = 8, 2, 5, 3
PARAMS = {"scale": 1.0, "shift": 0.0}
ROUNDS = {
    "fedprox": {"rounds": 3, "steps": 4, "min_sites": 2, "strategy": "fedprox", "settings": {"mu": 0.5}},
    "fedavgm": {"rounds": 3, "steps": 4, "min_sites": 2, "strategy": "fedavgm", "settings": {"momentum": 0.5}},
}


class Points(Dataset):
    def __init__(self, ranks=1, is_noisy=True):
        self._length, self._is_noisy = BATCH * EPOCH_STEPS * ranks, is_noisy

    def __len__(self):
        return self._length

    def __getitem__(self, index):
        point = (torch.arange(WIDTH) * (index + 1) % 23).float()
        return point + torch.randint(8, (WIDTH,)) if self._is_noisy else point


class Model(nn.Module):
    """It draws from the global generators of torch, NumPy and Python, and reads both live params."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randint(1, 16, (WIDTH,)).float())
        self.params = lambda: PARAMS
        self.probe = None
        """A number to log in place of the loss. It is as exact as the weights."""

    def forward(self, points):
        mask = 1 - torch.randint(2, (WIDTH,)) / 2
        noise = int(np.random.randint(16)) + int(16 * random.random())
        errors = (self.weight * mask - points + noise + self.params()["shift"]) * self.params()["scale"]
        self.probe = errors.flatten()[0].item()
        return errors


def loss_of(errors, _targets=None):
    return errors.square().sum() / 4


def optimizer_for(model, period=1):
    """The schedule goes by its own count. StepLR goes by the optimizer's rate, and would hide a count that was lost."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1 / 8, momentum=0.5)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: 1 / 2 ** (count // period))


def listed(weights):
    """JSON keeps a float's bits."""
    return {key: each.tolist() for key, each in weights.items()}


def result_of(model, worker):
    weight = model.weight.full_tensor() if hasattr(model.weight, "full_tensor") else model.weight
    return {"outcome": worker.outcome, "weights": listed({"weight": weight})}


def loop(wrap=None, preempted_in=None, scores=None, **attach):
    model = wrapped = Model()
    if wrap == "ddp":
        wrapped = nn.parallel.DistributedDataParallel(model)
    elif wrap == "fsdp":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer, scheduler = optimizer_for(model)
    data = Points(2 if wrap else 1)
    sampler = DistributedSampler(data) if wrap else None
    loader = DataLoader(data, BATCH, shuffle=not sampler, sampler=sampler)
    # With two ranks, each has a total of its own.
    own = {"total": 0.0}
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "own": own}
    with busrun.attach(state=state, params=PARAMS, **attach) as run:
        model.params = lambda: run.params
        for epoch in run.epochs(EPOCHS):
            if sampler:
                sampler.set_epoch(epoch)
            for points in run.batches(loader):
                optimizer.zero_grad()
                loss_of(wrapped(points)).backward()
                optimizer.step()
                own["total"] += model.probe
                run.log(probe=model.probe, **({"score": scores(run.step + 1)} if scores else {}))
                if run.step + 1 == preempted_in:
                    signal.raise_signal(signal.SIGTERM)
            scheduler.step()
    best = run.best and {"step": run.best.step, "weights": listed(run.best_weights())}
    return {**result_of(model, run), "step": run.step, "best": best, **own}


def ddp(**attach):
    return loop("ddp", **attach)


def fsdp(**attach):
    return loop("fsdp", **attach)


def score_at(step):
    return float(abs(step - 5))


def stopping(**attach):
    """Its best score is at step 5, and it stops at step 13."""
    return loop(scores=score_at, early_stopping={"metric": "score", "mode": "min", "patience": 8}, **attach)


def judged(**attach):
    """It never runs out of patience, since the step at which it would hear of that varies."""
    return loop(early_stopping={"metric": "score", "mode": "min", "patience": 99, "evaluator": "judge"}, **attach)


def judge(stuck_at=None, **attach):
    """Its records have the very weights that it was given."""
    model = Model()
    attach = {"role": "evaluator", "name": "judge", "follows": "trainer", "every": 1, "score": "all", **attach}
    with busrun.attach(state={"model": model}, **attach) as run:
        for step in run.evaluations():
            while step == stuck_at:
                signal.pause()
            run.log({f"weight{index}": each for index, each in enumerate(model.weight.tolist())}, score=score_at(step))


def trainer(save_at=None, load=False, **attach):
    model = Model()
    optimizer, scheduler = optimizer_for(model)
    data = torch.utils.data.StackDataset(Points(), range(len(Points())))
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loss": loss_of, "data": data}
    worker = busrun.Trainer(**parts, batch_size=BATCH, params=PARAMS, device="cpu", **attach)
    model.params = lambda: worker.params

    def end_step(_):
        worker.log(probe=model.probe)
        if worker.step == save_at:
            Path("state.bytes").write_bytes(worker.state_bytes())

    worker.add_hook("batch_end", end_step)
    if load:
        worker.load_state_bytes(Path("state.bytes").read_bytes())
    worker.run(max_epochs=EPOCHS)
    return result_of(model, worker)


def federate(bus, strategy):
    with busrun.connect(bus) as client:
        client.federate("site-*", **ROUNDS[strategy])


def _run(job, seed, **keywords):
    seed += dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    # Only the fork server loads the frameworks.
    function = globals().get(job) or getattr(importlib.import_module("tests.formats.frameworks"), f"{job}_job")
    return function(**keywords)


def start(ranks, job, seed=1000, **keywords):
    """The recorder gives other seeds than this one. So a run that is continued has only its files to go by."""
    return ranks(2 if job in ("ddp", "fsdp") else 0, functools.partial(_run, job), seed=seed, **keywords)
