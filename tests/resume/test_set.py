import pytest
import torch
from torch.optim import lr_scheduler

import busrun
from tests.support import PATIENCE, eventually, in_background

SCHEDULES = {
    "none": lambda optimizer: None,
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1)),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [1.0, 0.1], total_steps=20),
    "by hand": lambda optimizer: None,
}


def train(schedule, rates, **attach):
    """Fills `rates` with what each step's update saw."""
    groups = [{"params": [torch.zeros(1, requires_grad=True)], "lr": lr} for lr in (1.0, 0.1)]
    optimizer = torch.optim.SGD(groups, momentum=0.9)
    scheduler = SCHEDULES[schedule](optimizer)
    optimizer.register_step_pre_hook(lambda *_: rates.append([group["lr"] for group in optimizer.param_groups]))
    with busrun.attach(state={"optimizer": optimizer, "scheduler": scheduler}, **attach) as run:
        for step in run.batches(range(10)):
            if schedule == "by hand":
                optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = 1 / (step + 1), 0.1 / (step + 1)
            optimizer.step()
            if scheduler:
                scheduler.step()


def held(live, *arguments, **keywords):
    worker = in_background(*arguments, bus=live.path, start_interrupted=True, **keywords)
    eventually(lambda: [each for each in live.client.status() if each.state == "interrupted"])
    return worker


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_rate_is_a_factor_over_any_schedule_and_survives_a_restart(live, schedule):
    plain, rates = [], []
    train(schedule, plain)
    worker = held(live, train, schedule, rates)
    [before] = live.client.step("trainer", 3)
    assert live.client.set("trainer", {"lr": 0.003})[0].params == {"lr": 0.003}
    live.client.step("trainer", 3)
    live.client.terminate("trainer")
    worker.result(PATIENCE)
    train(schedule, rates, bus=live.path, resume="always")

    factor = 0.003 / before.params["lr"]
    assert rates[:3] == plain[:3]
    assert rates[3:] == [pytest.approx([rate * factor for rate in step], rel=1e-12) for step in plain[3:]]
    assert schedule == "by hand" or rates[3][0] == 0.003


def test_what_cannot_be_set_is_refused_whole(live):
    def loop(**attach):
        optimizers = {
            key: torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=lr) for key, lr in (("g", 1), ("d", 0))
        }
        with busrun.attach(state=optimizers, params={"noise": 0.5, "mode": "a", "count": 1}, **attach) as run:
            return [dict(run.params) for _ in run.batches(range(1))]

    worker = held(live, loop)
    refused = [{"lr": 1}, {"nosie": 1}, {"noise": "high"}, {"noise": True}, {"count": 1.5}, {"g.lr": -1}, {"g.lr": "x"}]
    settable = r"What can be set: count \(int\), d\.dampening \(float\), d\.lr .* noise \(float\)"
    for values in refused:
        with pytest.raises(busrun.BusrunError, match=settable):
            live.client.set("trainer", {"mode": "changed", **values})
    with pytest.raises(busrun.BusrunError, match="rate is 0 at this step"):
        live.client.set("trainer", {"d.lr": 1})
    [changed] = live.client.set("trainer", {"noise": 2, "g.lr": 0.5})
    assert changed.params == {"noise": 2.0, "mode": "a", "count": 1, "g.lr": 0.5, "d.lr": 0.0}
    assert changed.checkpoint.endswith("000001-step-0")
    live.client.resume("trainer")
    assert repr(worker.result(PATIENCE)) == "[{'noise': 2.0, 'mode': 'a', 'count': 1}]"


def test_a_set_after_an_abort_stays(live):
    live.held_trainer()
    live.client.step("trainer", 15)
    with pytest.raises(busrun.BusrunError, match="no checkpoint at step 7; there are ones at: 0"):
        live.client.abort("trainer", to=7)
    live.client.abort("trainer")
    live.client.set("trainer", {"lr": 0.5, "weight": 3})
    assert live.client.step("trainer")[0].params == {"lr": 0.5, "weight": 3.0}
