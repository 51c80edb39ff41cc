"""Evaluators that score every due step, and early stopping."""

import signal
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import busrun
from busrun.notices import BusrunWarning
from tests.support import PATIENCE, eventually, in_background

SCORES = {1: 5.0, 2: 3.0, 3: 4.0, 4: 2.0, 5: float("nan"), 6: 2.0, 7: 9.0}
RULE = {"metric": "score", "mode": "min", "patience": 3}
BY_JUDGE = {**RULE, "evaluator": "judge"}


def counter():
    model = torch.nn.Module()
    model.register_buffer("steps", torch.tensor(0))
    return model


def train(epochs=5, scores=None, stop_at=None, **keywords):
    """Epochs of four steps. The weights count them."""
    model = counter()
    with busrun.attach(state={"model": model}, **keywords) as run:
        for _ in run.epochs(epochs):
            for _ in run.batches(range(4)):
                model.steps += 1
                if scores:
                    run.log(score=scores.get(run.step + 1, 9.0))
                if run.step + 1 == stop_at:
                    signal.raise_signal(signal.SIGINT)
    return run


class Judge:
    """An evaluator on a thread, which makes one evaluation for each permit."""

    def __init__(self, live, name="judge", scores=SCORES, permits=0, **keywords):
        self.permits, self.seen = threading.Semaphore(permits), []
        keywords = {"role": "evaluator", "name": name, "bus": live.path, "follows": "trainer", "every": 1, **keywords}
        self.done = in_background(self._score, scores, keywords)
        eventually(
            lambda: any(each.worker == name and each.state in ("waiting", "running") for each in live.client.status())
        )

    def _score(self, scores, keywords):
        model = counter()
        with busrun.attach(state={"model": model}, **keywords) as run:
            for step in run.evaluations():
                assert self.permits.acquire(timeout=PATIENCE)
                assert model.steps == step
                self.seen.append(step)
                run.log(score=scores.get(step, 9.0))

    def finish(self):
        self.permits.release(10**4)
        self.done.result(PATIENCE)


def best_on_disk(directory):
    return load_file(Path(directory, "best", "model.safetensors"))["steps"].item()


@pytest.mark.parametrize("directory", [None, "saved"])
def test_a_loop_stops_on_its_own_metric_and_keeps_the_best_weights(directory):
    run = train(scores=SCORES, early_stopping=RULE, checkpoint_dir=directory, checkpoint_every=1, keep=1)
    assert (run.outcome, run.step, run.best.step, run.best.value) == ("terminated", 7, 4, 2.0)
    assert run.best_weights()["steps"] == 4
    if directory:
        assert best_on_disk(directory) == 4


@pytest.mark.parametrize("stop_at", [2, 4, 6])
def test_the_patience_count_survives_a_restart_and_a_stopped_run_stays_stopped(stop_at, capsys):
    keywords = {"scores": SCORES, "early_stopping": RULE, "checkpoint_dir": "saved"}
    with pytest.raises(KeyboardInterrupt):
        train(stop_at=stop_at, **keywords)
    for _ in range(2):
        run = train(**keywords)
        assert (run.outcome, run.step, run.best_weights()["steps"]) == ("terminated", 7, 4)
    assert "early stopping: score did not improve in the 3 scores up to step 7" in capsys.readouterr().err
    assert (train(resume="always", **keywords).step, best_on_disk("saved")) == (10, 4)
    assert train(resume="never", **keywords | {"scores": {1: 1.0}}).best.step == 1
    assert best_on_disk(next(Path("saved/earlier-runs").iterdir())) == 4


def test_a_misspelt_metric_or_key_is_an_error_that_loses_nothing():
    with pytest.raises(ValueError, match="nearest is 'score'"):
        train(scores=SCORES, early_stopping={**RULE, "metric": "scor"}, checkpoint_dir="saved")
    assert train(scores=SCORES, early_stopping=RULE, checkpoint_dir="saved").best.step == 6
    with (
        pytest.raises(ValueError, match="valid ones are: score"),
        pytest.warns(BusrunWarning, match="These have: score"),
    ):
        train(scores=SCORES, early_stopping={**RULE, "metric": "accuracy"})
    with pytest.raises(ValueError, match="nearest is 'patience'"):
        train(early_stopping={**RULE, "patiense": 1})
    with pytest.raises(ValueError, match="mode"):
        train(early_stopping={"metric": "score"})


def test_scores_that_come_long_after_their_steps_still_find_the_best(live):
    judge = Judge(live)
    done = in_background(train, bus=live.path, early_stopping=BY_JUDGE, checkpoint_every=1, keep=1)
    [snapshot] = live.client.wait("trainer", state="waiting", timeout=PATIENCE)
    assert (snapshot.step, "judge's last scores" in snapshot.reason) == (20, True)
    judge.finish()
    assert done.result(PATIENCE).best_weights()["steps"] == 4
    [snapshot] = live.client.status("trainer")
    assert (snapshot.state, snapshot.best.step, "up to step 7" in snapshot.reason) == ("terminated", 4, True)
    assert judge.seen == list(range(1, 21))
    assert not list(live.path.glob("checkpoints/trainer/waiting/step-*"))


def test_the_scores_of_aborted_steps_do_not_count(live):
    scores, bus = dict(SCORES), live.client
    judge = Judge(live, scores=scores, permits=4)
    done = in_background(train, bus=live.path, early_stopping=BY_JUDGE, start_interrupted=True)
    bus.wait("trainer", state="interrupted", timeout=PATIENCE)
    bus.step("trainer", 3)
    bus.checkpoint("trainer")
    bus.step("trainer", 3)
    eventually(
        lambda: (best := bus.status("trainer")[0].best) and best.step == 4 and bus.status("judge")[0].weights_step == 5
    )
    [snapshot] = bus.abort("trainer")
    assert (snapshot.best.step, best_on_disk(live.path / "checkpoints" / "trainer")) == (2, 2)
    scores.update({4: 8.0, 5: 0.0})
    # The evaluation of the abandoned step 5 is under way, and gets a splendid score.
    judge.permits.release()
    eventually(lambda: len(judge.seen) == 5)
    scores[5] = 8.0
    bus.resume("trainer")
    judge.finish()
    assert (done.result(PATIENCE).best.step, judge.seen[:8]) == (2, [1, 2, 3, 4, 5, 4, 5, 6])
    assert "up to step 5" in bus.status("trainer")[0].reason


def test_scores_that_came_after_the_trainers_end_count_when_it_starts_again(live):
    judge = Judge(live, permits=1)
    done = in_background(train, bus=live.path, early_stopping=BY_JUDGE)
    live.client.wait("trainer", state="waiting", timeout=PATIENCE)
    live.client.terminate("trainer")
    done.result(PATIENCE)
    judge.finish()
    assert train(bus=live.path, early_stopping=BY_JUDGE).best_weights()["steps"] == 4


def test_an_evaluators_misspelt_metric_fails_the_trainer(live):
    Judge(live, permits=100)
    with pytest.raises(ValueError, match=r"judge: unknown metric 'acc'.*valid ones are: score"):
        train(bus=live.path, early_stopping={**BY_JUDGE, "metric": "acc"})
    live.client.terminate("judge")


def test_past_the_backlog_the_trainer_waits_and_several_evaluators_each_get_their_steps(live):
    slow, sparse = Judge(live, "slow", score="all"), Judge(live, "sparse", score="all", every=None, permits=99)
    skipping = Judge(live, "skipping")
    done = in_background(train, bus=live.path, max_backlog="1KB")
    # Six of these models come to more than that.
    [snapshot] = live.client.wait("trainer", step=6, state="waiting", timeout=PATIENCE)
    assert snapshot.step == 6
    assert "waits for slow to catch up" in snapshot.reason
    assert "max_backlog, which is 1.0 kB" in snapshot.reason
    slow.permits.release(2)
    assert live.client.wait("trainer", step=8, state="waiting")[0].step == 8
    for judge in (slow, sparse, skipping):
        judge.finish()
    done.result(PATIENCE)
    assert (slow.seen, sparse.seen) == (list(range(1, 21)), [4, 8, 12, 16, 20])
    assert len(skipping.seen) < 20 == skipping.seen[-1]
    eventually(lambda: len(list((live.path / "weights").iterdir())) == 1, "all but the final weights to be deleted")


def test_a_terminated_evaluator_is_not_waited_for(live):
    judge = Judge(live, score="all", permits=99)
    live.client.interrupt("judge")
    done = in_background(train, bus=live.path, max_backlog=1)
    live.client.wait("trainer", state="waiting", timeout=PATIENCE)
    live.client.terminate("judge")
    assert (done.result(PATIENCE).outcome, judge.seen) == ("completed", [])


def test_every_due_step_is_scored_once_through_kills_of_each_process(live):
    bus, attach = live.client, {"every": 2, "score": "all"}
    evaluator = live.evaluator(attach=attach)
    live.joined(evaluator, "evaluator", "waiting")
    trainer = live.held_trainer(attach={"checkpoint_every": None})
    bus.step("trainer", 4)
    eventually(lambda: live.steps("evaluator") == [2, 4])
    Path("block-evaluator").touch()
    bus.step("trainer", 4)
    evaluator.says("scoring 6")
    evaluator.kill()
    bus.step("trainer", 4)
    bus.checkpoint("trainer")
    bus.step("trainer", 4)
    trainer.kill()
    live.kill_coordinator()
    # With nobody there to tell it of its evaluator.
    trainer = live.trainer(block_in=25)
    trainer.says("blocked")
    live.start_coordinator()
    trainer.says("joined the bus")
    Path("unblock").touch()
    trainer.ends()
    Path("block-evaluator").unlink()
    assert live.evaluator(attach=attach).ends().split()[1:26:2] == [str(step) for step in range(6, 31, 2)]
    assert not list(live.path.glob("checkpoints/trainer/waiting/step-*"))
    scores = [(each.step, each.values["steps_in_weights"]) for each in bus.metrics("evaluator")]
    assert scores == [(step, step) for step in range(2, 31, 2)]
    assert bus.metrics("evaluator", abandoned=True) == []
