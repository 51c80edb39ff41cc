"""Runs a script's text in this process: unbroken, and again from each of its checkpoints or with aborts on the way."""

import contextlib
import json
import linecache
import os
import random
import shutil
import sys
import tempfile
import textwrap
import types
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from busrun import loops
from busrun.checkpoint.manifest import entries_in, labels_of
from busrun.protocol.settings import LAUNCH_VARIABLE
from busrun.worker import blockless
from busrun.worker.features.checkpoints.feature import Checkpoints
from tests.support import PATIENCE, in_background

PRELUDE = """\
import collections, copy, dataclasses, enum, functools, itertools, math, os, random, time
import numpy as np, torch, busrun
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, TensorDataset
X, Y = torch.randn(12, 3), torch.randn(12, 1)
loader = DataLoader(TensorDataset(X, Y), 4, shuffle=True)
model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.2), nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
class Noisy(Dataset):
    def __len__(self): return 14
    def __getitem__(self, i): return X[i % 12] + torch.rand(3) * random.random() * np.random.rand(), Y[i % 12]
def step(x=X, y=Y, scale=1.0):
    optimizer.zero_grad()
    loss = (model(x) - y).square().mean() * scale
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    return loss.item()
"""


def plain(value):
    if isinstance(value, torch.nn.Module):
        value = value.state_dict()
    if isinstance(value, dict):
        return [(plain(key), plain(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return repr(value.tolist() if hasattr(value, "tolist") else value)


def run_script(source, prelude=PRELUDE, seed=0, **settings):
    """Returns the model's weights and the variable `result`, if the script has them."""
    source = prelude + textwrap.dedent(source)
    linecache.cache["script.py"] = len(source), None, source.splitlines(True), "script.py"
    module = types.ModuleType("script")
    module.__file__ = "script.py"
    torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
    with (
        mock.patch.dict(os.environ, {LAUNCH_VARIABLE: json.dumps({"settings": settings})}),
        mock.patch.object(sys, "excepthook", sys.excepthook),
        contextlib.ExitStack() as stack,
    ):
        sys.modules["script"] = module
        stack.callback(sys.modules.pop, "script")
        stack.enter_context(_as_a_script())
        exec(compile(source, "script.py", "exec"), vars(module))
    outcome = plain([vars(module).get("model"), vars(module).get("result")])
    # Its functions and its globals refer to each other, and would keep loader workers alive.
    vars(module).clear()
    return outcome


@contextlib.contextmanager
def _as_a_script():
    """A run with no block ends with its script."""
    ends, error = [], None
    with mock.patch.object(blockless, "at_script_end", ends.append), mock.patch.dict(loops._keywords):
        try:
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            for end in ends:
                end(error)


def assert_resumes(source, every=1, again=True, **keywords):
    """From every so many of its checkpoints, which are after each step and each epoch. And `again` from a later one."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(Checkpoints, "note_epoch_end", Checkpoints.want_one),
    ):

        def start(name, checkpoint=None):
            directory = Path(folder, name)
            earlier = entries_in(checkpoint.path.parent) if checkpoint else ()
            for each in (each for each in earlier if each == checkpoint or (each < checkpoint and labels_of(each))):
                shutil.copytree(each.path, directory / each.path.name)
            outcome = run_script(source, checkpoint_dir=str(directory), checkpoint_every=1, keep=1000, **keywords)
            return outcome, entries_in(directory)

        expected, checkpoints = start("unbroken")
        assert run_script(source, **keywords) == expected, "checkpoints have changed the run"
        for checkpoint in [*checkpoints[:-1:every], checkpoints[-1]]:
            outcome, later = start(f"from-{checkpoint.serial}", checkpoint)
            assert outcome == expected, f"from {checkpoint.path.name}"
            if again and len(later) > 1 and checkpoint.serial in (3, 4):
                assert start(f"again-{checkpoint.serial}", later[1])[0] == expected, f"again, {later[1].path.name}"
    return expected


def assert_goes_back(live, source, moves, **keywords):
    """Each move is a number of steps to make, and the step to abort to."""
    expected, bus = run_script(source, **keywords), live.client
    with mock.patch.dict(os.environ, BUSRUN_BUS=str(live.path)):
        worker = in_background(run_script, source, start_interrupted=True, checkpoint_every=1, keep=1000, **keywords)
        bus.wait("trainer", state="interrupted", timeout=PATIENCE)
        for steps, back_to in moves:
            bus.step("trainer", steps)
            assert bus.abort("trainer", to=back_to)[0].step == back_to
        bus.resume("trainer")
        assert worker.result(PATIENCE) == expected
