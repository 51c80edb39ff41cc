"""What runs on the simulated device."""

import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import busrun
from tests.device import simulated
from tests.device.simulated import gauges
from tests.support import eventually, in_background
from tests.trainer.parts import make

WIDTH = 256


def with_device(library, work, **keywords):
    os.environ[simulated.LIBRARY_VARIABLE] = library
    simulated.install()
    return work(**keywords)


def on_cpu(tensors):
    return {key: each.detach().cpu() for key, each in tensors.items()}


def follow_capacity(order=Path("capacity")):
    """As another process on the GPU would take its memory."""
    while size := eventually(lambda: order.exists() and order.read_text()):
        gauges.capacity = size
        order.unlink()


def train(device="toy:0", stop_at=None, fail_at=None, gpu_model=None, **attach):
    torch.toy.model = gpu_model or torch.toy.model
    torch.manual_seed(0)
    model = wrapped = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(), nn.Linear(WIDTH, 1)).to(device)
    if dist.is_initialized():
        wrapped = nn.parallel.DistributedDataParallel(model)
        torch.manual_seed(dist.get_rank())
    optimizer = torch.optim.Adam(model.parameters())
    total, first_row = torch.zeros((), device=device), model[0].weight.detach()[0]
    in_background(follow_capacity)
    with busrun.attach(**attach) as run:
        for _ in run.batches(range(10)):
            loss = wrapped(torch.randn(8, WIDTH, device=device)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total = total + loss.detach()
            run.log(loss=loss)
            gauges.has_failed = run.step + 1 == fail_at
            if run.step + 1 == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)
    places = {str(each.device) for each in (total, *model.parameters(), optimizer.state[model[0].weight]["exp_avg"])}
    assert places == {device}
    return on_cpu({**model.state_dict(), "total": total, "view": first_row})


def log_while_busy(bus):
    """Returns how often the loop and the link have waited for the device, and how many events were destroyed."""
    counter = torch.zeros((), device="toy")
    with busrun.attach(state={}, bus=bus, checkpoint_every=None) as run:
        for _ in run.batches(range(50)):
            if run.step == 1:
                gauges.is_busy, gauges.waits = True, 0
            counter += 1
            run.log(counter=counter)
            if run.step == 40:
                print("busy", flush=True)
                eventually(Path("go-on").exists)
                waits, gauges.is_busy = gauges.waits, False
    return waits, gauges.events_destroyed


def trainer_class():
    whole = make(metrics=["accuracy"])
    whole.run(2)
    expected, device = on_cpu(whole.weights()), whole.device.type
    whole.terminate()
    pieces = make(metrics=["accuracy"])
    while pieces.outcome is None:
        pieces.run(2, steps=3)
    moved = make(metrics=["accuracy"], device="cpu")
    moved.load_state_bytes(pieces.state_bytes())
    weights = on_cpu(pieces.weights())
    pieces.terminate()
    moments = [each for state in pieces.optimizer.state.values() for each in state.values()]
    is_given_back = all(each.is_cpu for each in (*pieces.model.parameters(), *moments))
    return device, expected, weights, moved.model.state_dict(), is_given_back
