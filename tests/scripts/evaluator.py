"""An evaluator whose scores show which weights it had. Tests shape it through $SETTINGS."""

import json
import os
import time
from pathlib import Path

import torch

import busrun

settings = json.loads(os.environ.get("SETTINGS", "{}"))
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
model.register_buffer("steps", torch.tensor(0))
model.register_buffer("ballast", torch.zeros(0))
samples = torch.arange(21.0).split(4)

attach = {"follows": "trainer", **settings.get("attach", {})}
with busrun.attach(role="evaluator", state={settings.get("key", "model"): model}, **attach) as run:
    for step in run.evaluations():
        print(f"scoring {step}", flush=True)
        for batch in run.batches(samples):
            while Path("block-evaluator").exists():
                time.sleep(0.01)
            run.mean("sample", batch.sum(), len(batch))
        run.log(steps_in_weights=model.steps, bias=model[2].bias)
print(f"after the block: {run.outcome}")
