"""Small jobs for the faults to meet."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import busrun
from tests.support import eventually


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def pause(name):
    Path(f"{name}.waits").touch()
    eventually(Path(f"{name}.goes").exists, name)


class Fickle:
    """Its `state_dict` fails as often as the file `failures` says."""

    def state_dict(self):
        if (path := Path(f"failures-{rank()}")).exists() and (left := int(path.read_text())):
            path.write_text(str(left - 1))
            raise RuntimeError("not now")
        return {}

    def load_state_dict(self, _):
        pass


class Stream:
    def __iter__(self):
        for number in range(1000):
            if Path("slow").exists():
                pause(f"replay-{rank()}")
            yield number


def train(steps=1000, events=None, source=None, is_lazy=False, wide=0, **attach):
    """`events` name a function of this module for a step, which is called in it."""
    torch.manual_seed(0)
    model = torch.nn.LazyLinear(1) if is_lazy else torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    scheduler, notes = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), []

    def note(text, fails_on=None):
        notes.append(text)
        model.bias.data += 1
        if rank() == fails_on:
            raise ValueError("half done")

    def grow():
        if rank() == 1:
            model.extra = torch.nn.Linear(1, 1)
            raise ValueError("half grown")

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "notes": notes, "fickle": Fickle()}
    functions = {"note": note, "grow": grow, "look": lambda: [notes, model.bias.item()]}
    functions["builtin"] = torch.is_grad_enabled
    with busrun.attach(
        state=state, params={"a": 0, "b": 0}, functions=functions, ignore="model.extra", **attach
    ) as run:
        for _ in run.batches(source or range(1000), until_step=steps):
            if event := (events or {}).get(run.step + 1):
                globals()[event[0]](*event[1:])
            optimizer.zero_grad()
            model(torch.rand(2)).sum().backward()
            optimizer.step()
            scheduler.step()
            run.log({f"{number:0200}": 1.0 for number in range(wide)}, a=run.params["a"], b=run.params["b"])
    return run.step


def evaluate(**attach):
    model = torch.nn.Linear(2, 1)
    functions = {"look": lambda: model.bias.item()}
    state = {"model": model, "odd": [print], "probe": torch.optim.LBFGS(model.parameters())}
    with busrun.attach(role="evaluator", state=state, params={"a": 0}, functions=functions, **attach) as run:
        for _ in run.evaluations():
            run.log(bias=model.bias)


def kill(name):
    os.kill(os.getpid(), signal.Signals[name])


def fail_saves(count, on_rank=0):
    Path(f"failures-{on_rank}").write_text(str(count))


def install_exiting_handler_and_get_its_signal():
    def handle(_number, frame):
        Path("handled").write_text(frame.f_code.co_name)
        sys.exit(7)

    assert signal.signal(signal.SIGTERM, handle) == signal.SIG_DFL
    assert signal.getsignal(signal.SIGTERM) is handle
    kill("SIGTERM")


def end_new_children():
    for _ in range(25):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        child.start()
        child.terminate()
        child.join(30)
        child.kill()
        assert child.exitcode == -signal.SIGTERM


def fork_and_exit():
    if rank() == 0:
        if not (child := os.fork()):
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0


def train_with_early_loader(start_method, order):
    os.setpgid(0, 0)
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True, multiprocessing_context=start_method)
    if start_method == "fork":
        next(iter(loader))
    with busrun.attach(state={"model": torch.nn.Linear(1, 1)}, checkpoint_dir="checkpoints", order=order) as run:
        for step in run.batches(range(9)):
            assert len(list(loader)) == 4
            if step == 2:
                pause("signal")
                assert len(list(loader)) == 4


def train_with_late_loader():
    """The signal comes while its spawned worker is starting."""
    os.setpgid(0, 0)
    with busrun.attach(state={"model": torch.nn.Linear(1, 1)}, checkpoint_dir="checkpoints") as run:
        for step in run.batches(range(9)):
            if step == 2:
                batches = iter(DataLoader(range(4), num_workers=1, multiprocessing_context="spawn"))
                pause("signal")
                assert len(list(batches)) == 4


class Interrupting:
    """Ctrl-C lands in its `state_dict`, once."""

    is_armed = False

    def state_dict(self):
        if self.is_armed:
            self.is_armed = False
            raise KeyboardInterrupt
        return {}

    def load_state_dict(self, _):
        pass


def train_and_catch_interrupts(**attach):
    trap = Interrupting()
    state = {"model": torch.nn.Linear(1, 1), "trap": trap}
    with busrun.attach(state=state, **attach) as run:
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                for _ in run.batches(range(9), until_step=10**9):
                    trap.is_armed = run.step == 1
