"""One small job in each framework: 3 epochs of 7 batches, which make 4 steps, with shuffling, dropout and validation.

This module is loaded by the fork server alone. The tests name its jobs through `conftest`, and so import no framework.
"""

import os
import runpy
import sys
import types
from pathlib import Path
from unittest import mock

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import busrun.adapters.ignite
import busrun.adapters.lightning
import busrun.adapters.transformers
from tests.adapters.ignite_jobs import evaluate, ignite_job, monai_job  # noqa: F401
from tests.adapters.lightning_jobs import Module, lightning_job, train_drawing  # noqa: F401
from tests.adapters.parts import Points, network
from tests.adapters.transformers_jobs import (  # noqa: F401
    export_prompt,
    export_pruned,
    export_resized,
    merge_into_base,
    peft_files,
    run_lora_example,
    save_pretrained,
    tiny_gpt,
    train_base_layer_and_freeze,
    train_with_trl,
    transformers_job,
    unfreeze_base_layer,
)


def train(framework, attach=None, folder=".", **keywords):
    Path(folder).mkdir(exist_ok=True)
    os.chdir(folder)
    model, seen, steps, worker, kept, extra = globals()[f"{framework}_job"](attach, **keywords)
    weights = {key: getattr(each, "full_tensor", each.clone)().cpu() for key, each in model.state_dict().items()}
    has_let_go = all(each is None for each in kept)
    return {
        "weights": weights,
        "events": seen,
        "steps": steps,
        "outcome": worker and worker.outcome,
        "let_go": has_let_go,
        "extra": extra,
    }


def train_probed(framework, probe):
    os.environ["BUSRUN_LAUNCH"] = probe
    return train(framework, attach={"keep": 100}, epochs=9)


def train_folds(events, second=None, **keywords):
    """The second goes on with the first one's random numbers."""
    first = train(events=events.get(1), **keywords)
    keywords |= second or {}
    draw = torch.rand(1).item()
    with mock.patch("torch.manual_seed", lambda _: torch.default_generator.manual_seed(int(draw * 1e6))):
        return [first, train(events=events.get(2), **keywords)]


def train_missing_folds(events, **keywords):
    """It passes over those whose result is on disk."""
    for fold in (1, 2, 3):
        if not Path(f"fold{fold}").exists():
            with mock.patch("torch.manual_seed", lambda _, seed=fold: torch.default_generator.manual_seed(seed)):
                torch.save(train(events=events.get(fold), **keywords)["weights"], f"fold{fold}")
    return [torch.load(Path(f"fold{fold}")) for fold in (1, 2, 3)]


def run_example(script, bus):
    """With the module `job`, which stands for the reader's own model and data."""
    os.environ["BUSRUN_BUS"], model = str(bus), network()
    tokens = torch.randint(16, (16, 8))
    sys.modules["job"] = types.SimpleNamespace(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        loss=cross_entropy,
        loader=DataLoader(Points(8), 4, shuffle=True),
        Classifier=type(
            "Classifier", (Module,), {"configure_optimizers": lambda self: torch.optim.SGD(self.parameters())}
        ),
        gpt=tiny_gpt(),
        texts=[{"input_ids": each, "labels": each} for each in tokens],
    )
    runpy.run_path(script)


def follow(framework, bus, **keywords):
    model = {"lightning": Module, "transformers": tiny_gpt}.get(framework, network)(**keywords)
    with busrun.attach(role="evaluator", follows="trainer", score="all", state={"model": model}, bus=bus) as run:
        return list(run.evaluations()), model.state_dict()
