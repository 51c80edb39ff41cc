"""Signals and kills, to real processes."""

import os
import random
import signal
import time

import psutil
import pytest
import torch

from busrun.protocol.settings import DUPLICATE_SECONDS
from tests.support import Processes, assert_identical, eventually, is_gone


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unbroken")
    with Processes(directory) as processes:
        processes.script("trainer.py", out=directory / "final.pt").ends()
    return torch.load(directory / "final.pt")


def exit_code(number):
    # Python ends an uncaught KeyboardInterrupt by the signal itself.
    return -number if number == signal.SIGINT else 128 + number


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["process", "group"])
def test_each_signal_gives_a_checkpoint_and_a_clean_exit(live, unbroken, tmp_path, send):
    evaluator = live.evaluator()
    for step, number in zip(
        (3, 10, 11, 24), (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1), strict=True
    ):
        process = live.trainer(num_workers=2, block_in=step)
        process.says("blocked")
        loader_workers = psutil.Process(process.pid).children()
        send(process.pid, number)
        (tmp_path / "unblock").touch()
        assert "after the block" not in process.ends(exit_code(number))
        (tmp_path / "unblock").unlink()
        [stopped] = live.client.status("trainer")
        assert (stopped.state, stopped.step, number.name in stopped.reason) == ("preempted", step, True)
        assert stopped.checkpoint.endswith(f"-step-{step}")
        assert len(loader_workers) == 2
        assert all(is_gone(each.pid) for each in loader_workers)
    live.joined(evaluator, "evaluator", "waiting")
    assert "continuing from step 24 (epoch 2, batch 4)" in live.trainer().ends()
    assert_identical(torch.load("final.pt"), unbroken)
    assert live.steps() == list(range(1, 31))
    assert "scoring 30" in evaluator.ends()


def test_a_held_worker_is_preempted_and_the_users_handler_runs(live):
    process = live.held_trainer(own_handler=True)
    live.client.step("trainer", 4)
    process.terminate()
    assert process.ends(143).count("own handler ran") == 1
    assert live.client.status()[0].checkpoint.endswith("-step-4")


def test_which_signals_preempt_is_configurable(live, tmp_path):
    chosen = {"signals": ["SIGQUIT"]}
    process = live.trainer(attach=chosen, num_workers=1, block_in=3)
    process.says("blocked")
    os.killpg(process.pid, signal.SIGQUIT)
    (tmp_path / "unblock").touch()
    assert "killed by signal" not in process.ends(128 + signal.SIGQUIT)
    process = live.held_trainer(attach=chosen)
    process.terminate()
    process.ends(-signal.SIGTERM)


def test_a_second_ctrl_c_exits_at_once_and_a_duplicate_does_not(live):
    process = live.trainer(block_in=3)
    process.says("blocked")
    process.send_signal(signal.SIGINT)
    process.send_signal(signal.SIGINT)
    # The gap is what is being tested: it is what tells a person from a launcher.
    time.sleep(3 * DUPLICATE_SECONDS)
    assert process.poll() is None
    process.send_signal(signal.SIGINT)
    process.ends(-signal.SIGINT)
    [stopped] = live.client.status()
    assert (stopped.state, stopped.checkpoint.endswith("-step-0")) == ("preempted", True)


def test_no_loader_worker_outlives_a_kill(live):
    process = live.held_trainer(num_workers=2)
    live.client.step("trainer")
    children = psutil.Process(process.pid).children()
    process.kill()
    assert len(children) == 2
    eventually(lambda: all(is_gone(child.pid) for child in children))


def test_kills_in_the_middle_of_saves(live, unbroken):
    moments, store = random.Random(0), live.path / "checkpoints" / "trainer"
    options = {"attach": {"checkpoint_every": 1}, "ballast": 3_000_000}
    for step in (2, 9, 16, 21):
        process = live.trainer(**options, block_in=28)
        eventually(lambda step=step: any(int(each.name.split("-")[-1]) >= step for each in store.glob("*-step-*")))
        time.sleep(moments.uniform(0, 0.03))
        process.kill()
        process.wait()
    assert "damaged" not in live.trainer(**options).ends()
    assert_identical(torch.load("final.pt") | {"ballast": torch.zeros(0)}, unbroken)
    assert [record.values.keys() >= {"loss"} for record in live.client.metrics()] == [True] * 30
    assert [each.name.split("-")[-1] for each in sorted(store.glob("*-step-*"))] == ["29", "30", "30"]


def test_a_set_survives_a_kill_and_takes_effect_at_the_same_step(live, processes):
    def run_with_set(name, kill):
        options = {"attach": {"name": name, "checkpoint_every": 5}, "out": f"{name}.pt"}
        process = live.held_trainer(**options)
        live.client.step(name, 7)
        live.client.set(name, {"lr": 0.5, "weight": 2})
        live.client.step(name, 1)
        if kill:
            eventually(lambda: live.client.status(name)[0].checkpoint.endswith("-step-5"))
            process.kill()
            process = live.held_trainer(**options)
            assert live.client.status(name)[0].step == 5
        live.client.resume(name)
        process.ends()
        return torch.load(f"{name}.pt")

    assert_identical(run_with_set("killed", kill=True), run_with_set("unbroken", kill=False))
    assert live.steps("killed") == list(range(1, 31))
    assert live.steps("killed", abandoned=True) == [6, 7, 8]


def test_a_restart_does_not_bring_aborted_steps_back(live, unbroken):
    process = live.held_trainer(attach={"checkpoint_every": 4, "keep": 10})
    live.client.step("trainer", 5)
    live.client.set("trainer", {"weight": 100})
    live.client.step("trainer", 12)
    live.client.abort("trainer", to=4)
    process.kill()
    assert "continuing from step 4 " in live.trainer().ends()
    assert_identical(torch.load("final.pt"), unbroken)
    assert any((live.path / "checkpoints" / "trainer" / "discarded").glob("*-step-17"))
