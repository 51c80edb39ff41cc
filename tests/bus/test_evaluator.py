import shutil
import threading

import pytest
import torch

import busrun
from tests.support import PATIENCE, eventually, in_background


def waiting_evaluator(live, **settings):
    process = live.evaluator(**settings)
    live.joined(process, settings.get("attach", {}).get("name", "evaluator"), "waiting")
    return process


def scored(live, *steps, name="evaluator"):
    eventually(lambda: live.steps(name) == list(steps), f"scores at {steps}")
    assert [each.values["steps_in_weights"] for each in live.client.metrics(name)] == list(steps)


def test_scores_are_filed_under_the_step_of_the_weights(live):
    trainer = live.held_trainer()
    stepwise = waiting_evaluator(live, attach={"every": 12})
    by_epoch = waiting_evaluator(live, attach={"name": "by-epoch"})
    live.client.step("trainer", 12)
    scored(live, 12)
    scored(live, 10, name="by-epoch")
    live.client.step("trainer", 12)
    scored(live, 12, 24)
    scored(live, 10, 20, name="by-epoch")
    live.client.resume("trainer")
    trainer.ends()

    assert "after the block: completed" in stepwise.ends()
    assert by_epoch.ends().count("scoring 30") == 1
    scored(live, 12, 24, 30)
    final = live.client.metrics("evaluator")[-1]
    assert (final.rank, final.values["sample"], final.values["bias"]) == (
        0,
        10.0,
        torch.load("final.pt")["2.bias"].item(),
    )
    eventually(lambda: len(list((live.path / "weights").iterdir())) == 1, "all but the final weights to be deleted")


def test_one_that_falls_behind_skips_ahead_and_training_does_not_wait(live, tmp_path):
    trainer = live.held_trainer()
    evaluator = waiting_evaluator(live, attach={"every": 2})
    (tmp_path / "block-evaluator").touch()
    live.client.step("trainer", 2)
    evaluator.says("scoring 2")
    live.client.resume("trainer")
    trainer.ends()
    assert live.steps("evaluator") == []
    (tmp_path / "block-evaluator").unlink()
    evaluator.ends()
    scored(live, 2, 30)


def test_the_final_weights_wait_for_an_evaluator_with_no_shared_disk(live, processes, tmp_path):
    connection = shutil.copy(live.path / "bus.json", tmp_path / "copied.json")
    processes.script("trainer.py", connection).ends()
    assert str(tmp_path / "runs") in live.client.status("trainer")[0].checkpoint
    live.kill_coordinator()
    live.start_coordinator()
    assert live.client.weights("trainer", timeout=PATIENCE)["steps"] == 30
    live.evaluator().ends()
    scored(live, 30)
    assert "scoring" not in live.evaluator().ends()


def test_evaluate_scores_the_present_weights(live):
    live.held_trainer()
    waiting_evaluator(live, attach={"every": 1000})
    live.client.step("trainer", 7)
    [done] = live.client.evaluate("evaluator")
    assert (done.weights_step, done.metrics["steps_in_weights"], live.steps("evaluator")) == (7, 7, [7])
    with pytest.raises(busrun.BusrunError, match="does not take 'evaluate'"):
        live.client.evaluate("trainer")
    with pytest.raises(busrun.BusrunError, match="does not take 'checkpoint'"):
        live.client.checkpoint("evaluator")


def test_an_evaluator_is_interrupted_stepped_aborted_and_terminated(live):
    bus = live.client
    live.held_trainer()
    process = waiting_evaluator(live, attach={"every": 5})
    assert bus.interrupt("evaluator")[0].state == "interrupted"
    assert bus.abort("evaluator")[0].state == "interrupted"
    assert bus.resume("evaluator")[0].state == "waiting"
    bus.interrupt("evaluator")

    bus.step("trainer", 5)
    [held] = bus.step("evaluator", 2)
    assert (held.state, held.weights_step, held.batch, held.epoch_length) == ("interrupted", 5, 2, 6)
    assert bus.abort("evaluator")[0].state == "interrupted"

    bus.step("trainer", 5)
    bus.step("evaluator", 3)
    bus.resume("evaluator")
    scored(live, 10)
    assert bus.metrics("evaluator")[0].values["sample"] == 10.0

    bus.interrupt("evaluator")
    asked = in_background(bus.evaluate, "evaluator")
    bus.step("evaluator", 1)
    bus.abort("evaluator")
    with pytest.raises(busrun.BusrunError, match="aborted"):
        asked.result(PATIENCE)

    bus.step("trainer", 5)
    bus.step("evaluator", 1)
    assert bus.terminate("evaluator")[0].state == "terminated"
    assert "after the block: terminated" in process.ends()
    assert live.steps("evaluator") == [10]


def test_a_killed_evaluator_gets_its_weights_again(live, tmp_path):
    live.held_trainer()
    first = waiting_evaluator(live, attach={"every": 5})
    (tmp_path / "block-evaluator").touch()
    live.client.step("trainer", 6)
    first.says("scoring 5")
    first.kill()
    (tmp_path / "block-evaluator").unlink()
    live.evaluator(attach={"every": 5})
    scored(live, 5)


def test_scores_of_aborted_steps_leave_the_history(live):
    live.held_trainer(attach={"checkpoint_every": 5})
    waiting_evaluator(live, attach={"every": 5})
    for steps in ((5,), (5, 10)):
        live.client.step("trainer", 5)
        scored(live, *steps)
    live.client.abort("trainer", to=5)
    assert (live.steps("evaluator"), live.steps("evaluator", abandoned=True)) == ([5], [10])
    live.client.step("trainer", 5)
    scored(live, 5, 10)


def test_an_evaluator_never_guesses_which_module_is_meant(live):
    live.trainer().ends()
    assert "modules (ema) match none of trainer's (model)" in live.evaluator(key="ema").ends(1)


def test_an_evaluator_alone_scores_its_own_weights_once(processes):
    assert processes.script("evaluator.py").ends().count("scoring 0") == 1


def test_an_abort_after_the_last_safe_point_still_keeps_the_score_back(live):
    closing, go_on = threading.Event(), threading.Event()

    def evaluator():
        with busrun.attach(role="evaluator", state={}, bus=live.path) as run:
            for _ in run.evaluations():
                run.log(score=1)
                closing.set()
                go_on.wait(PATIENCE)

    worker = in_background(evaluator)
    live.client.wait("evaluator", state="waiting")
    asked = in_background(live.client.evaluate, "evaluator")
    closing.wait(PATIENCE)
    abort = live.processes.busrun("abort", "evaluator", "--bus", live.path)
    abort.says("waiting for evaluator to apply abort")
    go_on.set()
    abort.ends()
    with pytest.raises(busrun.BusrunError, match="aborted"):
        asked.result(PATIENCE)
    assert live.steps("evaluator") == []
    assert live.client.evaluate("evaluator")[0].metrics == {"score": 1}
    live.client.terminate("evaluator")
    worker.result(PATIENCE)
