import pytest
import torch
from torch import nn

import busrun
from tests.support import assert_identical, eventually

each_framework = pytest.mark.parametrize("framework", ["ignite", "monai"])


@pytest.mark.parametrize("options", [{"data": "workers"}, {"data": "resumable"}, {"cuts_epoch_at": 4}], ids=str)
def test_other_loaders_and_epochs_that_are_cut_short_resume_exactly(jobs, options):
    for step in (3, 4, 6):
        assert jobs.alone("ignite", events={step: "SIGTERM"}, **options).exit_codes() == [143]
    assert_identical(jobs.alone("ignite", **options).results()[0]["weights"], jobs.bare("ignite", **options)["weights"])


def test_a_handler_that_swallows_exceptions_does_not_swallow_a_preemption_or_a_refusal(jobs):
    assert jobs.alone("ignite", events={6: "SIGTERM"}, swallows=True).exit_codes() == [143]
    shorter = jobs.alone("ignite", epochs=1, swallows=True)
    assert shorter.exit_codes() == [1]
    assert "cannot end at 1" in shorter.output()


@each_framework
def test_trainers_are_sites(jobs, live, framework):
    for name in ("site-0", "site-1"):
        jobs.held(framework, {"name": name})
    snapshots = live.client.federate("site-*", 3, 3)
    assert [(each.step, each.state) for each in snapshots] == [(9, "interrupted")] * 2
    # An epoch's steps have 4, 4, 4 and 1 samples.
    assert [each.values["samples"] for each in live.client.metrics("federation")] == [24, 18, 18]
    # Two sites that are alike average to themselves.
    jobs.held(framework)
    live.client.step("trainer", 9)
    assert_identical(live.client.weights("site-0"), live.client.weights("trainer"))


def test_a_site_whose_update_is_spoilt_has_a_way_out_with_no_abort(jobs, live):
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


def test_a_second_call_in_one_process_is_told_that_it_is_the_same_run(jobs):
    job = jobs.start("train_twice", framework="ignite", attach={"checkpoint_dir": jobs.directory})
    job.results()
    assert job.output().count("give the adapter another name=") == 1


def test_a_deterministic_engine_finds_its_own_place(jobs):
    job = jobs.alone("ignite", events={4: "SIGTERM"}, kind="DeterministicEngine")
    assert job.exit_codes() == [143]
    assert "a DeterministicEngine seeds itself" in job.output()
    [result] = jobs.alone("ignite", kind="DeterministicEngine").results()
    assert_identical(result["weights"], jobs.bare("ignite", kind="DeterministicEngine")["weights"])


def test_monais_loader_thread_draws_the_same_after_a_restart(jobs):
    assert jobs.alone("monai", events={5: "SIGTERM"}, is_threaded=True).exit_codes() == [143]
    [result] = jobs.alone("monai", is_threaded=True).results()
    assert_identical(result["weights"], jobs.bare("monai", is_threaded=True)["weights"])
