"""A preemption gets its checkpoint, and a child is none of busrun's business."""

import os
import signal
from pathlib import Path

import psutil
import pytest

import busrun
from tests.faults import jobs
from tests.faults.conftest import checkpoint_steps, paused
from tests.support import SCRIPTS


@pytest.mark.parametrize("size", [0, 2])
def test_a_signal_ends_a_replay_at_once(workers, size):
    options = {"source": jobs.Stream(), "checkpoint_dir": "own", "steps": 9}
    assert set(workers.start(size, events={5: ("kill", "SIGTERM")}, **options).exit_codes()) == {143}
    # Several ranks may agree on the step after.
    step = checkpoint_steps("own")[-1]
    Path("slow").touch()
    again = workers.start(size, **options)
    for rank in range(size or 1):
        paused(f"replay-{rank}")
    for rank in range(size or 1):
        again.signal(rank, signal.SIGUSR1)
    assert set(again.exit_codes()) == {138}, again.output()
    assert {(each.state, each.step, each.signal) for each in workers.bus.status()} == {("preempted", step, 10)}
    Path("slow").unlink()
    workers.start(size, **options).results()
    assert sorted(set(workers.live.steps())) == list(range(1, 10))


def test_a_handler_from_the_same_step_runs_after_the_checkpoint_and_gets_a_frame(ranks):
    worker = ranks.alone(jobs.train, events={4: ("install_exiting_handler_and_get_its_signal",)}, checkpoint_dir="own")
    assert worker.exit_codes() == [7], worker.output()
    assert (checkpoint_steps("own"), Path("handled").read_text()) == ([0, 4], "kill")


def test_a_handler_from_the_block_is_in_place_after_it():
    seen, before = [], signal.getsignal(signal.SIGUSR1)
    try:
        with busrun.attach(state={}):
            signal.signal(signal.SIGUSR1, lambda *_: seen.append("own"))
        signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert seen == ["own"]


@pytest.mark.parametrize(
    ("start_method", "to_everyone", "order"),
    [("fork", False, "loader"), ("fork", True, "seeded"), ("spawn", False, "loader")],
)
def test_other_loaders_do_not_cost_the_checkpoint(ranks, start_method, to_everyone, order):
    worker = ranks.alone(jobs.train_with_early_loader, start_method=start_method, order=order)
    go_on, pid = paused("signal"), worker.processes[0].pid
    children = psutil.Process(pid).children()
    os.killpg(pid, signal.SIGTERM)
    if to_everyone:
        for child in children:
            child.terminate()
    go_on()
    assert (worker.exit_codes(), checkpoint_steps("checkpoints")) == ([143], [0, 3]), worker.output()


def test_a_child_can_be_terminated_from_its_first_moment(ranks):
    assert ranks.alone(jobs.train, steps=2, events={1: ("end_new_children",)}).results() == [2]


@pytest.mark.parametrize("size", [0, 2])
def test_a_child_that_leaves_the_block_says_nothing(workers, size):
    worker = workers.start(size, steps=6, events={3: ("fork_and_exit",)})
    assert (worker.results()[0], worker.output()) == (6, "")
    assert {each.state for each in workers.bus.status()} == {"completed"}


def test_a_script_that_catches_an_interrupt_in_a_save_still_gets_that_save(workers):
    bus, worker = workers.bus, workers.held(job=jobs.train_and_catch_interrupts)
    bus.step("trainer", 2)
    with pytest.raises(busrun.BusrunError, match="cut short by KeyboardInterrupt"):
        bus.checkpoint("trainer")
    bus.terminate("trainer")
    worker.results()
    assert checkpoint_steps(workers.live.path / "checkpoints" / "trainer") == [0, 2]


@pytest.mark.long
def test_loader_workers_of_a_fork_server_outlast_a_signal_to_the_whole_job(processes):
    assert "1 loader worker is alive" in processes.start(SCRIPTS / "fork_server.py").ends(143)
    assert checkpoint_steps("own")[-1] == 4


def test_a_spawned_worker_that_is_still_starting_does_not_cost_the_checkpoint(ranks):
    worker = ranks.alone(jobs.train_with_late_loader)
    go_on = paused("signal")
    os.killpg(worker.processes[0].pid, signal.SIGTERM)
    go_on()
    assert (worker.exit_codes(), checkpoint_steps("checkpoints")) == ([143], [0, 3]), worker.output()
