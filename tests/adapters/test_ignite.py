import pytest
import torch
from torch import nn

import busrun
from tests.support import assert_identical, eventually

each_framework = pytest.mark.parametrize("framework", ["ignite", "monai"])


def test_a_handler_that_swallows_exceptions_does_not_swallow_a_preemption_or_a_refusal(jobs):
    assert jobs.alone("ignite", events={6: "SIGTERM"}, swallows=True).exit_codes() == [143]
    shorter = jobs.alone("ignite", epochs=1, swallows=True)
    assert shorter.exit_codes() == [1]
    assert "cannot end at 1" in shorter.output()


def test_a_site_whose_update_is_spoilt_can_be_given_the_last_average(jobs, live):
    bus = live.client
    jobs.held("ignite")
    bus.federate("trainer", 1, 1)
    average = bus.weights("trainer")
    bus.set("trainer", {"lr": 1e38})
    with pytest.raises(busrun.BusrunError, match=r"NaN.*If it takes no abort, end the federation with --rounds 0"):
        bus.federate("trainer", 1, 8)
    bus.set("trainer", {"lr": 0.01})
    bus.federate("trainer", 0)
    assert_identical(bus.weights("trainer"), average)
    assert bus.federate("trainer", 1, 1, reset_optimizer=True)[0].step == 10


@each_framework
def test_an_evaluator_is_interrupted_aborted_and_terminated(jobs, live, framework):
    bus = live.client
    jobs.held("ignite")
    evaluator = jobs.held(framework, {"follows": "trainer"}, job="evaluate")

    def hold_in_the_next_evaluation():
        bus.step("trainer", 4)
        [snapshot] = bus.step("evaluator", 2)
        assert (snapshot.state, snapshot.batch, snapshot.epoch_length) == ("interrupted", 2, 4)

    hold_in_the_next_evaluation()
    bus.abort("evaluator")
    hold_in_the_next_evaluation()
    bus.resume("evaluator")
    [score] = eventually(lambda: bus.metrics("evaluator"))
    model, points = (
        nn.Sequential(nn.Linear(3, 8), nn.Identity(), nn.Linear(8, 2)),
        torch.randn(8, 3, generator=torch.Generator().manual_seed(8)),
    )
    model.load_state_dict(bus.weights("trainer"))
    assert (score.step, score.values) == (8, {"accuracy": (model(points).argmax(1) == (points.sum(1) > 0)).sum() / 8})

    bus.interrupt("evaluator")
    hold_in_the_next_evaluation()
    bus.terminate("evaluator")
    [result] = evaluator.results()
    assert (result["outcome"], result["let_go"]) == ("terminated", True)
    assert [result["events"].count(each) for each in ("STARTED", "ITERATION_COMPLETED", "COMPLETED")] == [3, 8, 1]


def test_an_evaluator_that_follows_nobody_scores_its_own_weights_once(jobs, live):
    [result] = jobs.start("evaluate", framework="monai", attach={"bus": live.path}).results()
    assert result["outcome"] == "completed"
    assert [list(each.values) for each in live.client.metrics("evaluator")] == [["accuracy"]]
