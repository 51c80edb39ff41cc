import collections
import json
import math
import re

import numpy as np
import pytest
import torch

import busrun
from busrun.found.state import FoundState
from busrun.inspection import tensors
from busrun.inspection.entries import Entries
from busrun.inspection.secrets import Secrets
from busrun.inspection.variables import Variables
from tests.support import PATIENCE, cli, in_background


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
    secrets = Secrets({"HF_TOKEN": "hf_abc", "HOME": "/home/someone", "MODE": "fast"}, ["tiger"])
    texts = ["hf_abc", "--token hf_abc", "me tiger", "fast", "faster", "/home/someone", "/home/someone/data"]
    masked = ["***", "--token ***", "me ***", "***", "faster", "***", "/home/someone/data"]
    assert [secrets.masked(each, as_a_whole=True) for each in texts] == masked
    assert secrets.hides("api_key", 1234) and not secrets.hides("key", torch.nn.Linear(1, 1))


def entries_of(**roots):
    return Entries(Variables(FoundState((), lambda: roots), None)).of_all()


def test_a_secret_is_hidden_in_any_shape():
    login, secrets = collections.namedtuple("Login", "user password")("me", "one-1"), {"wandb": "two-2"}
    found = entries_of(
        login=login,
        secrets=secrets,
        url="https://x/?k=two-2",
        pairs=[("api_key", "three-3")],
        command="curl --token four-4",
        PGPASSWORD="five-5",
        db_pwd="six-6",
        mytoken2="seven-7",
    )
    assert found["login"]["value"] == ["me", "***"] and not re.findall(r"[a-z]+-\d", json.dumps(found))


def test_values_are_shown_as_they_are_or_not_at_all(monkeypatch):
    monkeypatch.setenv("DEVICE", "cpu")
    norm = torch.nn.BatchNorm1d(2)
    norm.running_mean[0] = math.nan
    found = entries_of(rates={0.5: "a"}, twins={1: 1, "1": 2}, span=range(5), huge=10**30, device="cpu", norm=norm)
    values = [found[name].get("value") for name in ("rates", "twins", "span", "huge", "device")]
    assert values == [{"0.5": "a"}, None, "range(0, 5)", str(10**30), "cpu"] and found["norm"]["nan"] == 1


def test_a_trainer_has_its_attributes_and_those_of_its_class(live):
    class Counting(busrun.Trainer):
        ends, best = 0, 1.0

        def on_batch_end(self):
            Counting.ends += 1
            self.best /= 2

    def look():
        live.client.wait("trainer", state="interrupted", timeout=PATIENCE)
        live.client.step("trainer", 2)
        try:
            return live.client.inspect("trainer")[0], live.client.inspect("trainer", "self.model.bias")[0]
        finally:
            live.client.terminate("trainer")

    answer, model = in_background(look), torch.nn.Linear(1, 1)
    parts = {"optimizer": torch.optim.SGD(model.parameters()), "loss": torch.nn.functional.mse_loss}
    data = [(torch.ones(1, 1), torch.ones(1, 1))] * 4
    Counting(model=model, data=data, **parts, bus=live.path, start_interrupted=True, progress=False).run(1)
    found, bias = answer.result(PATIENCE)
    values = {
        name.rpartition(".")[2]: each["value"] for name, each in found.items() if "value" in each and each["saved"]
    }
    assert (values["ends"], found["self.best"]["value"]) == (2, 0.25)
    assert found["model"]["saved"] and bias["saved"] and not found["self.loss"]["saved"]
