"""One training script as a function, so that a test can stop it and start it again many times in a second."""

import collections
import contextlib
import random
import signal
from dataclasses import dataclass, field

import numpy as np
import torch

import busrun
from tests.resume.loaders import LOADERS

EPOCHS = 3
UNTIL_STEP = 13


class Crash(Exception):
    pass


@dataclass
class Experiment:
    loader: str = "shuffled"
    accumulate: int = 1
    by_steps: bool = False
    batches: dict = field(default_factory=dict)
    """By epoch and batch. A batch that is loaded again must be the same."""

    def start(self, workers=0, stop=None, epochs=EPOCHS, **attach):
        """`stop` is a kind, a step, and whether to wait for closing code. Returns the state if the run completes."""
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        model = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.LayerNorm(8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1)
        )
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
        noise, totals = np.random.default_rng(1), {"losses": collections.deque(maxlen=3), "opened": 0}
        loader = self.built = LOADERS[self.loader](workers)
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "noise": noise, "totals": totals}

        def maybe_stop(run, step, closing):
            if stop and step >= stop[1] and closing == (stop[2] and not self.by_steps):
                if stop[0] == "crash":
                    raise Crash
                run.terminate("stopping") if stop[0] == "terminate" else signal.raise_signal(signal.SIGUSR1)

        def train(run, batches, shift):
            for inputs, indices in batches:
                seen = indices.tolist(), inputs.tolist()
                assert self.batches.setdefault((run.epoch, run.batch), seen) == seen
                loss = (model(inputs.float()) - shift - noise.random() - np.random.randn() - random.random()).square()
                (loss.mean() * run.params["weight"]).backward()
                totals["losses"].append(np.float64(loss.mean().item()))
                run.log(loss=loss.mean())
                if run.ends_step:
                    optimizer.step()
                    optimizer.zero_grad()
                    maybe_stop(run, run.step + 1, closing=False)

        with (
            contextlib.suppress(Crash, SystemExit),
            busrun.attach(state=state, params={"weight": 1.0}, **attach) as run,
        ):
            if self.by_steps:
                for until in (UNTIL_STEP // 2, UNTIL_STEP):
                    train(run, run.batches(loader, self.accumulate, until_step=until), 0)
                    scheduler.step()
            else:
                for epoch in run.epochs(epochs):
                    if self.loader == "distributed":
                        loader.sampler.set_epoch(epoch)
                    totals["opened"] += 1
                    train(run, run.batches(loader, self.accumulate), torch.rand(()) + noise.random())
                    scheduler.step()
                    run.log(validation=torch.rand(()))
                    maybe_stop(run, run.step, closing=True)
            torch.rand(())
        if run.outcome != "completed":
            return None
        return {**model.state_dict(), "totals": torch.tensor([*totals["losses"], totals["opened"], run.step])}
