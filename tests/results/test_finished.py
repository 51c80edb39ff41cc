"""A run with no coordinator opens for all that only reads."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import busrun
from benchmarks import swarm
from tests.support import PATIENCE, assert_identical, cli, json_lines


def test_status_history_and_weights_of_a_copy(studied):
    [snapshot] = json_lines(cli("status", "--bus", "runs/study", "--json").stdout)
    assert (snapshot["state"], snapshot["step"]) == ("completed", 12)
    assert Path(snapshot["checkpoint"]).is_relative_to(Path.cwd())
    with busrun.connect("runs/study") as bus:
        history, scores = bus.history(), bus.history("trainer", "val_*", first_step=5)
        assert [each.values["loss"] for each in bus.metrics()] == history["loss"].tolist()
        assert_identical(bus.weights("trainer"), torch.load("final-0.1.pt"))
        shutil.rmtree("runs/study/weights")
        assert_identical(bus.weights("trainer"), torch.load("final-0.1.pt"))
        with pytest.warns(match="The metrics are: loss, val_acc"):
            assert [len(each) for each in bus.history(metrics=["accuracy"]).values()] == [0] * 4
        with pytest.raises(busrun.BusrunError, match="Did you mean 'trainer'"):
            bus.history("trainee")
        with pytest.raises(busrun.BusrunError, match="no coordinator"):
            bus.resume("trainer", timeout=0)
    assert list(history) == ["worker", "rank", "step", "time", "loss", "val_acc"]
    assert history["step"].tolist() == list(range(1, 13)) and set(history["worker"]) == {"trainer"}
    assert np.isnan(history["val_acc"]).sum() == 9
    assert (scores["step"].tolist(), scores["val_acc"].tolist()) == ([8, 12], [0.9, 0.7])
    some = cli("history", "--bus", "runs/study", "--from", 3, "--to", 4, "--json").stdout
    assert [each["step"] for each in json_lines(some)] == [3, 4]


def test_monitor_prints_all_and_ends(studied):
    done = cli("monitor", "--bus", "runs/study", "--json")
    assert done.returncode == 0 and json_lines(done.stdout)[-1]["state"] == "completed"


@pytest.mark.parametrize("left_out", [(), ("*-shm",)], ids=["whole", "without SQLite's index"])
def test_a_read_only_copy_of_a_run_that_was_killed(live, left_out):
    trainer = live.held_trainer()
    live.client.step("trainer", 3)
    assert live.steps() == [1, 2, 3]
    live.kill_coordinator()
    trainer.kill()
    trainer.wait()
    copy = shutil.copytree(live.path, Path("runs/copy"), ignore=shutil.ignore_patterns(*left_out))
    files = {each: each.read_bytes() for each in copy.rglob("*") if each.is_file()}
    for each in (copy, *copy.rglob("*")):
        each.chmod(0o555)
    # Root too is then held to the permissions.
    plainly = ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []
    code = (
        "import busrun; bus = busrun.connect('runs/copy'); print(bus.status(timeout=0)[0].state, bus.history()['step'])"
    )
    done = subprocess.run([*plainly, sys.executable, "-c", code], capture_output=True, text=True, timeout=PATIENCE)
    assert done.stdout == "lost [1 2 3]\n", done.stderr
    assert files == {each: each.read_bytes() for each in copy.rglob("*") if each.is_file()}
    for each in (copy, *copy.rglob("*")):
        each.chmod(0o755)


def test_a_run_that_ends_without_its_coordinator_shows_as_completed(live):
    trainer = live.trainer(block_in=5)
    trainer.says("blocked")
    live.client.wait("trainer", step=4)
    live.kill_coordinator()
    assert cli("status", "--bus", live.path, "--timeout", 0).returncode == 3
    Path("unblock").touch()
    trainer.ends()
    assert [(each.state, each.step) for each in live.client.status()] == [("completed", 30)]
    live.start_coordinator()
    assert live.client.wait("trainer", state="completed", timeout=PATIENCE)[0].step == 30


def test_best_weights_are_exported_from_a_copy(live):
    evaluator = live.evaluator(attach={"score": "all"})
    live.joined(evaluator, "evaluator", "waiting")
    live.trainer(
        attach={
            "early_stopping": {"metric": "steps_in_weights", "mode": "min", "patience": 9, "evaluator": "evaluator"}
        }
    ).ends()
    evaluator.ends()
    live.kill_coordinator()
    copy = shutil.copytree(live.path, Path("copy"), symlinks=False)
    shutil.rmtree(live.path)
    [snapshot] = busrun.connect(copy).status("trainer")
    assert Path(snapshot.best.path) == copy.absolute() / "checkpoints/trainer/best"
    assert cli("export", "trainer", "best.safetensors", "--at", "best", "--bus", copy).returncode == 0
    assert load_file("best.safetensors")["steps"] == snapshot.best.step == 10


def test_a_long_history_is_the_same_from_a_coordinator_and_from_its_directory(live):
    [worker], count = swarm.join(live.path, 1), 150_000
    worker.deliver(swarm.batches(count, 1000))
    followed = live.client.metrics(follow=True)
    served = live.client.history(metrics="loss")
    worker.deliver(swarm.batches(2))
    assert [next(followed).step for _ in range(count + 2)][-4:] == [count - 1, count, 1, 2]
    live.coordinator.terminate()
    live.coordinator.wait()
    assert (live.path / "journal.sqlite").stat().st_size < 10 * count
    np.testing.assert_equal(busrun.connect(live.path).history(), served)
    np.testing.assert_array_equal(served["loss"], 1 / np.arange(1, count + 1))
