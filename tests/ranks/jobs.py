"""What the ranks run."""

import contextlib
import itertools
import os
import random
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset

import busrun
from busrun.state.shards import made_whole

STEPS = 4
"""In an epoch, on any number of ranks."""


class Noisy(Dataset):
    def __init__(self, length):
        self._length = length

    def __len__(self):
        return self._length

    def __getitem__(self, index):
        return torch.full((5,), index / self._length) + torch.rand(5), index % 2


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 67), nn.BatchNorm1d(67), nn.Dropout(0.2), nn.Linear(67, 67), nn.Linear(67, 2))


def wait_for(path):
    print("blocked", flush=True)
    while not Path(path).exists():
        time.sleep(0.01)


def train(
    epochs=3,
    wrap="ddp",
    accumulate=1,
    events=(),
    jitter=0.0,
    num_workers=0,
    scores=None,
    device="cpu",
    samples=None,
    **attach,
):
    """`events` are (rank, step, what): what that rank does while it makes that step."""
    rank, size = dist.get_rank(), dist.get_world_size()
    model = wrapped = new_model().to(device)

    def evaluate():
        """It leaves the root's parameters whole."""
        if wrap == "evaluated fsdp":
            with torch.no_grad():
                model.eval()(data[0][0][None].to(device))
            model.train()

    if wrap.endswith("fsdp"):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(device, (size,))
        for part in (model[3], model):
            fully_shard(part, mesh=mesh)
    else:
        wrapped = DistributedDataParallel(model, bucket_cap_mb=0.01, gradient_as_bucket_view=wrap == "views")
        # As on a GPU, where it has the inputs moved.
        wrapped.device_ids = [0] if wrap == "views" or device == "cuda" else None
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    torch.manual_seed(rank)
    data = Noisy(samples or 3 * STEPS * accumulate * size)
    loader = DataLoader(data, 3, sampler=DistributedSampler(data), num_workers=num_workers)
    own, delays = {"losses": torch.zeros(40, device=device)}, random.Random()
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "own": own}
    functions = {"total": lambda: all_reduced(torch.tensor(rank + 1.0))}
    evaluate()
    with busrun.attach(state=state, params={"weight": 1.0}, functions=functions, **attach) as run:
        for epoch in run.epochs(epochs):
            loader.sampler.set_epoch(epoch)
            for inputs, targets in run.batches(loader, accumulate):
                for what in (what for who, step, what in events if (who, step) == (rank, run.step + 1)):
                    act(what, run)
                loss = cross_entropy(wrapped(inputs), targets.to(device)) * run.params["weight"]
                loss.backward()
                if run.ends_step:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=wrap != "views")
                own["losses"][run.step % 40] += loss.detach()
                run.log(loss=loss, rank=rank)
                time.sleep(jitter * delays.random())
            time.sleep(5 * jitter * delays.random())
            run.log(closing=all_reduced(own["losses"].sum()))
            if scores and rank == size - 1:
                run.log(score=scores[epoch])
            scheduler.step()
            evaluate()
    best = run.best and run.best_weights()
    weights = {key: each.cpu() for key, each in (made_whole(model.state_dict()) | own).items()}
    return {"outcome": run.outcome, "step": run.step, "weights": weights, "best": best}


def fine_tune(steps, **attach):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(600, 600).requires_grad_(False), nn.Linear(600, 1))
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.Adam(model[1].parameters())
    torch.manual_seed(dist.get_rank())
    with busrun.attach(state={"model": model, "optimizer": optimizer}, **attach) as run:
        if run.step == 0:
            # Only the checkpoint has this after a restart.
            model[0].weight.mul_(2)
        for _ in run.epochs(steps):
            for _ in run.batches(range(1)):
                wrapped(torch.rand(600)).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
    return model.state_dict()


def all_reduced(tensor):
    dist.all_reduce(tensor)
    return tensor


def act(what, run):
    if what == "fail":
        raise ArithmeticError("the loss exploded")
    if what == "terminate":
        run.terminate("one rank has had enough")
    elif what == "block":
        wait_for("unblock")
    else:
        os.kill(os.getpid(), signal.Signals[what])


def uneven(lengths, known=True, until_step=None, **attach):
    """Returns the steps made, and how many exchanges of busrun's own fell within them."""
    length = lengths[dist.get_rank()]

    class Unknown:
        def __iter__(self):
            return iter(range(length))

    loader, exchanges = range(length) if known else Unknown(), []
    with busrun.attach(state={}, **attach) as run:
        for _ in [0] if until_step else run.epochs(2):
            for _ in run.batches(loader, until_step=until_step):
                all_reduced(torch.ones(1))
                exchanges.append(run._session.worker.ranks._loop.begun)
    return run.step, sum(after > before for before, after in itertools.pairwise(exchanges))


def samples():
    torch.manual_seed(1)
    points = torch.randn(21, 5)
    return TensorDataset(points, (points.sum(1) > 0).long())


def evaluate(blocks=False, **attach):
    model, data = new_model().eval(), samples()
    loader = DataLoader(data, 5, sampler=DistributedSampler(data, drop_last=dist.get_world_size() == 2))
    with torch.no_grad(), busrun.attach(role="evaluator", state={"model": model}, **attach) as run:
        for _ in run.evaluations():
            count = torch.zeros(1)
            for inputs, targets in run.batches(loader):
                if blocks:
                    time.sleep(0.01)
                run.mean("loss", cross_entropy(model(inputs).double(), targets, reduction="sum"), len(targets))
                count += len(targets)
            run.log(samples=all_reduced(count), bias=model[4].bias[0])
    return run.outcome


def metrics():
    # Not at the top: each start of a script would pay for it.
    import torchmetrics

    return {"accuracy": "accuracy", "f1": torchmetrics.F1Score("multiclass", num_classes=2, average="macro")}


def evaluator_class(count=21):
    data = torch.utils.data.Subset(samples(), range(count))
    keywords = {"model": new_model(), "loss": cross_entropy, "data": data, "batch_size": 2, "metrics": metrics()}
    return busrun.Evaluator(name="evaluator", **keywords).run(), busrun.Evaluator(**keywords).run()


def trainer_class(stop=None, interrupts=False, **keywords):
    rank, model = dist.get_rank(), new_model()
    data = {"train": Noisy(3 * STEPS * 2 * dist.get_world_size()), "val": samples()}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    torch.manual_seed(rank)
    trainer = busrun.Trainer(
        model=model,
        optimizer=optimizer,
        loss=cross_entropy,
        data=data,
        batch_size=3,
        accumulate=2,
        metrics=metrics(),
        **keywords,
    )
    synced, returns = [], 0
    trainer.add_hook("epoch_start", lambda each: model[3].requires_grad_(each.epoch != 1))
    model[3].requires_grad_(False)

    def note_whether_gradients_agree(_):
        own = model[0].weight.grad
        others = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(others, own)
        synced.append(all(torch.equal(own, each) for each in others))

    trainer.add_hook("backward", note_whether_gradients_agree)
    trainer.add_hook("batch_end", lambda each: rank == 1 and each.step == stop and signal.raise_signal(signal.SIGTERM))
    trainer.add_hook("batch_end", lambda each: rank == 1 and interrupts and each.interrupt())
    while trainer.outcome is None:
        trainer.run(3)
        returns += 1
        if rank == 0:
            # One rank alone may look at the model meanwhile.
            alone = trainer.evaluate("val")
    return {
        "weights": trainer.weights(),
        "metrics": trainer.metrics,
        "synced": synced,
        "returns": returns,
        "alone": rank == 0 and alone,
    }


def in_own_directory(**attach):
    with contextlib.chdir(Path(f"host-{dist.get_rank()}").absolute()):
        return train(**attach)


def doubtful(kind):
    """Returns whether the weights are untouched by entering the block."""
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def wipe(weight):
        weight.data.zero_()

    model = new_model()
    wrapped, state = DistributedDataParallel(model, static_graph=kind == "static_graph"), {"model": model}
    if kind == "hooks on gradients":
        model[0].weight.register_post_accumulate_grad_hook(wipe)
    elif kind == "communication hook":
        wrapped.register_comm_hook(power.PowerSGDState(None), power.powerSGD_hook)
    elif kind == "ZeroRedundancyOptimizer":
        state["optimizer"] = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    with busrun.attach(state=state):
        return torch.equal(model[0].weight, new_model()[0].weight)


def slow_closing(**attach):
    from busrun.distributed import group

    group.SILENCE_SECONDS, group._BEAT_SECONDS = 2.0, 0.3
    with busrun.attach(state={}, **attach) as run:
        for _ in run.epochs(1):
            for _ in run.batches(range(1)):
                pass
            if dist.get_rank() == 0:
                wait_for("unblock")
    return run.outcome
