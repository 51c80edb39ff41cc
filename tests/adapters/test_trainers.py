"""What all adapters promise alike."""

import signal
from pathlib import Path

import pytest
import torch

from tests.support import assert_identical, eventually

each_framework = pytest.mark.parametrize("framework", ["ignite", "monai", "lightning", "transformers"])


@each_framework
def test_a_steered_run_equals_the_bare_one_in_weights_and_events(jobs, live, framework):
    bus, job = live.client, jobs.held(framework)
    follower = jobs.start("follow", framework=framework, bus=live.path)
    bus.wait("evaluator", state="waiting")
    [snapshot] = bus.step("trainer", 3)
    assert (snapshot.step, snapshot.epoch, snapshot.batch, snapshot.epoch_length) == (3, 0, 6, 7)
    assert "loss" in bus.metrics("trainer")[2].values
    assert Path(bus.checkpoint("trainer")[0].checkpoint).exists()
    bus.load_weights("trainer", bus.weights("trainer"))
    [snapshot] = bus.step("trainer", 1)
    assert (snapshot.step, snapshot.epoch, snapshot.batch) == (4, 1, 0)
    bus.resume("trainer")

    [result], bare = job.results(), jobs.bare(framework)
    assert_identical(result["weights"], bare["weights"])
    assert (result["events"], result["outcome"]) == (bare["events"], "completed")
    assert [each.step for each in bus.metrics("trainer") if "loss" in each.values] == list(range(1, 13))
    [(scored, last)] = follower.results()
    assert scored == [4, 8, 12]
    assert_identical(last, bare["weights"])
    assert "not be exact" not in job.output()


@each_framework
def test_a_completed_run_stays_so_until_it_has_more_epochs(jobs, framework):
    assert jobs.alone(framework, events={9: "SIGUSR1"}).exit_codes() == [138]
    job = jobs.alone(framework)
    assert_identical(job.results()[0]["weights"], jobs.bare(framework)["weights"])
    assert "continuing from step 9 (epoch 2, batch 2)" in job.output()
    again = jobs.alone(framework)
    assert_identical(again.results()[0]["weights"], jobs.bare(framework)["weights"])
    assert "this run completed at step 12" in again.output()
    assert jobs.alone(framework, epochs=4).results()[0]["steps"] == 16


@each_framework
@pytest.mark.parametrize("steps", [0, 2])
def test_terminate_is_at_once_and_keeps_weights_that_were_set_and_loaded(jobs, live, framework, steps):
    bus, job = live.client, jobs.held(framework)
    weights = bus.weights("trainer")
    if steps:
        assert bus.set("trainer", {"lr": 0.0})[0].params["lr"] == 0
        bus.step("trainer", steps)
        assert_identical(bus.weights("trainer"), weights)
        bus.checkpoint("trainer")
    weights = {key: torch.full_like(each, 0.5) for key, each in weights.items()}
    bus.load_weights("trainer", weights)
    [snapshot] = bus.terminate("trainer")
    assert (snapshot.state, snapshot.step) == ("terminated", steps)
    for [result] in (job.results(), jobs.start("train", framework=framework, attach={"bus": live.path}).results()):
        assert (result["outcome"], result["steps"], result["let_go"]) == ("terminated", steps, True)
        assert_identical(result["weights"], weights)


@each_framework
def test_two_ranks_hold_at_one_step_and_continue_after_one_is_preempted(jobs, live, framework):
    bus, job = live.client, jobs.held(framework, size=2, events={6: "SIGTERM"})
    bus.step("trainer", 1)
    bus.resume("trainer")
    assert job.exit_codes() == [128 + signal.SIGTERM] * 2, job.output()
    [step] = {each.step for each in bus.status("trainer")}
    job = jobs.held(framework, size=2)
    assert [each.step for each in bus.step("trainer", 2)] == [step + 2] * 2
    bus.checkpoint("trainer")
    bus.resume("trainer")
    for result in job.results():
        assert_identical(result["weights"], jobs.bare(framework, size=2)["weights"])
    assert "exact" not in job.output()


@pytest.mark.parametrize("framework", ["ignite", "lightning", "transformers"])
def test_an_exception_fails_the_worker(jobs, live, framework):
    job = jobs.start("train", framework=framework, attach={"bus": live.path}, events={2: "fail"})
    assert job.exit_codes() == [1]
    [snapshot] = eventually(lambda: live.client.status("trainer"))
    assert (snapshot.state, snapshot.step, snapshot.reason) == ("failed", 1, "ValueError: the job's own fault")


@pytest.mark.parametrize("framework", ["ignite", "lightning", "transformers"])
def test_a_job_with_no_bus_continues_in_its_own(jobs, framework):
    assert jobs.start("train", framework=framework, attach={}, own_bus=True, events={3: "SIGTERM"}).exit_codes() == [
        143
    ]
    job = jobs.start("train", framework=framework, attach={}, own_bus=True)
    assert_identical(job.results()[0]["weights"], jobs.bare(framework)["weights"])
    assert "continuing from step 3" in job.output() and len(list(Path("runs").iterdir())) == 1
