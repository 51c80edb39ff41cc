import json
import math

import numpy as np
import pytest
import torch

import busrun
from busrun.inspection import tensors
from busrun.inspection.secrets import Secrets
from tests.support import cli


def test_variables_are_listed_with_what_is_saved_and_with_no_secret(live, slow):
    bus = live.client
    slow("interrupted", PRIVATE="for nobody")
    bus.step("trainer", 3)
    [found] = bus.inspect("trainer")
    saved = {name: found[name]["saved"] for name in ("model", "meter.total", "retries", "log", "wire", "loss")}
    assert saved == {"model": True, "meter.total": True, "retries": False, "log": False, "wire": False, "loss": False}
    assert (found["retries"]["value"], found["args.lr"]["value"], found["model"]["parameters"]) == (3, 0.01, 49)
    summary = [found["spoilt"][key] for key in ("shape", "dtype", "device", "min", "max", "nan")]
    assert summary == [[3], "float64", "cpu", 1, 3, 1]
    [weight] = bus.inspect("trainer", "model[-1].weight")
    assert weight["value"] == bus.weights("trainer")["2.weight"].tolist() and "model.2.weight.grad" in weight["parts"]

    names = [*found, "environment['PRIVATE']", "os.environ"]
    everything = json.dumps([found, *(bus.inspect("trainer", each) for each in names[:-1])])
    everything += cli("inspect", "trainer", "--bus", live.path).stdout + cli("commands", "--bus", live.path).stdout
    assert "meter.total" in everything
    assert not [each for each in ("sk-abc", "hunter22", "for nobody", "BUSRUN_BUS") if each in everything]
    for name, why in {
        "os.environ": "no variable",
        "metre": "Did you mean 'meter'",
        "meter.mean": "no part",
        "model.eval()": "no part",
        "model[0].weight * 2": "an expression",
    }.items():
        with pytest.raises(busrun.BusrunError, match=why):
            bus.inspect("trainer", name)
    assert bus.step("trainer")[0].step == 4


def test_an_evaluator_has_variables_and_saves_none(live):
    live.held_trainer()
    live.joined(live.evaluator(), "evaluator", "waiting")
    [found] = live.client.inspect("evaluator")
    assert "parameters" in found["model"] and not any(each["saved"] for each in found.values())


@pytest.mark.parametrize("make", [torch.tensor, np.array, lambda rows: torch.tensor(rows).bfloat16().t().t()])
def test_the_range_is_that_of_the_finite_values_in_all_pieces(make, monkeypatch):
    monkeypatch.setattr(tensors, "_PIECE", 2)
    summary = tensors.summarize_array(make([[1, math.nan, math.nan], [-math.inf, -2, 4]]), 100, 0)
    assert [summary[key] for key in ("min", "max", "nan", "infinite")] == [-2, 4, 2, 1]


@pytest.mark.parametrize(
    "value",
    [torch.ones(2, 2).to_sparse(), torch.ones(2, device="meta"), torch.ones(2) * 1j, np.array(["a"]), torch.ones(0)],
)
def test_an_array_with_no_range_has_its_shape(value):
    summary = tensors.summarize_array(value, 100, 100)
    assert summary["shape"] == list(value.shape) and "min" not in summary and "value" not in summary


def test_a_secret_is_hidden_wherever_it_was_copied_to():
    secrets = Secrets({"HF_TOKEN": "hf_abc", "HOME": "/home/someone", "MODE": "fast"}, [("password", "tiger")])
    texts = ["hf_abc", "--token hf_abc", "me tiger", "fast", "faster", "/home/someone", "/home/someone/data"]
    masked = ["***", "--token ***", "me ***", "***", "faster", "***", "/home/someone/data"]
    assert [secrets.masked(each, as_a_whole=True) for each in texts] == masked
    assert secrets.hides("api_key", 1234) and not secrets.hides("key", torch.nn.Linear(1, 1))
