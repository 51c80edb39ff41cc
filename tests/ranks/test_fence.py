"""Every command, signal and wish lands on one step on all ranks."""

import random
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest

import busrun
from busrun.console.text import status_table
from tests.ranks import jobs
from tests.support import PATIENCE, assert_identical, cli, eventually, in_background, is_gone, json_lines, long


def at_one_step(snapshots, size, state=None):
    assert [(each.rank, each.world_size) for each in snapshots] == [(rank, size) for rank in range(size)]
    assert len({each.pid for each in snapshots}) == size
    assert len({(each.step, each.epoch, each.batch, each.state) for each in snapshots}) == 1
    assert state in (None, snapshots[0].state)
    return snapshots[0].step


def held(live, ranks, size, **keywords):
    started = ranks(size, jobs.train, bus=live.path, start_interrupted=True, **keywords)
    at_one_step(live.client.wait("trainer", state="interrupted", timeout=PATIENCE), size)
    return started


@pytest.mark.parametrize(
    ("size", "wrap", "commands"), [(2, "ddp", 150), long(3, "ddp", 150), (2, "evaluated fsdp", 30)]
)
def test_hundreds_of_randomly_timed_commands_each_land_on_one_step_and_change_nothing(
    live, ranks, size, wrap, commands
):
    bus, dice = live.client, random.Random(size)
    started = held(live, ranks, size, wrap=wrap, epochs=10**6, jitter=0.001, checkpoint_every="0.3s")

    def pester():
        while not done.wait(0.03):
            at_one_step(bus.set("trainer", {"weight": 1.0}), size)

    done = threading.Event()
    pestering = in_background(pester)
    for _ in range(commands):
        time.sleep(dice.random() * 0.01)
        command = dice.choice(["interrupt"] * 8 + ["resume"] * 8 + ["step"] * 3 + ["checkpoint", "abort", "call"])
        if command == "call":
            assert bus.call("trainer", "total") == [size * (size + 1) / 2] * size
        elif command == "step":
            before = at_one_step(bus.interrupt("trainer"), size, "interrupted")
            assert at_one_step(bus.step("trainer", 3), size, "interrupted") == before + 3
        else:
            at_one_step(getattr(bus, command)("trainer"), size)
    done.set()
    pestering.result(PATIENCE)
    last = at_one_step(bus.terminate("trainer"), size, "terminated")
    unbroken = ranks(
        size, jobs.train, wrap=wrap, epochs=10**6, events=[(rank, last, "terminate") for rank in range(size)]
    )
    for result, expected in zip(started.results(), unbroken.results(), strict=True):
        assert result["step"] == expected["step"] == last
        assert_identical(result["weights"], expected["weights"])
    records = bus.metrics("trainer")
    assert [(each.step, each.rank) for each in records] == [
        (step, rank) for step in range(1, last + 1) for rank in range(size)
    ]


def test_commands_at_the_edges_of_the_run_and_a_pause_longer_than_the_groups_time_out(live, ranks):
    bus = live.client
    started = held(live, ranks, 2, group_timeout=3)
    assert at_one_step(bus.step("trainer", jobs.STEPS), 2) == jobs.STEPS
    time.sleep(4)
    with pytest.raises(busrun.BusrunError, match="On trainer rank 0, trainer rank 1: refused: there is no 'wieght'"):
        bus.set("trainer", {"wieght": 2.0})
    assert at_one_step(bus.step("trainer", 2 * jobs.STEPS), 2, "interrupted") == 3 * jobs.STEPS
    with pytest.raises(busrun.BusrunError, match="made 0 of the 1 steps, and then ended as completed"):
        bus.step("trainer")
    assert [each["outcome"] for each in started.results()] == ["completed"] * 2
    at_one_step(bus.terminate("trainer"), 2, "completed")
    assert_identical(
        bus.weights("trainer"), {k: v for k, v in started.results()[0]["weights"].items() if k != "losses"}
    )

    def lines(*command):
        return [line for line in cli(*command, "--bus", live.path).stdout.splitlines() if "trainer" in line]

    [line] = lines("status")
    assert "trainer (2 ranks)" in line and "rank=0.5" in line
    assert [line.split()[:3] for line in lines("status", "--ranks")] == [["trainer", "rank", rank] for rank in "01"]
    assert (len(lines("history")), len(lines("history", "--ranks"))) == (12, 24)
    for flags, expected in (((), ["rank=0.5"] * 12), (("--ranks",), ["rank=0"] * 12 + ["rank=1"] * 12)):
        monitor = live.processes.busrun("monitor", "--bus", live.path, *flags)
        eventually(lambda monitor=monitor, flags=flags: monitor.output.count("completed at step 12") == 1 + len(flags))
        assert sorted(word for word in monitor.output.split() if word.startswith("rank=")) == expected


def test_a_command_is_applied_once_when_the_coordinator_dies_in_its_middle_and_not_at_all_when_withdrawn(live, ranks):
    bus = live.client
    started = held(live, ranks, 3, events=[(2, 2, "block")])
    stepping = in_background(bus.step, "trainer", 5, timeout=PATIENCE)
    started.says("blocked")
    with pytest.raises(TimeoutError, match="On trainer rank 0, trainer rank 1, trainer rank 2: withdrawn"):
        bus.terminate("trainer", timeout=0.2)
    live.kill_coordinator()
    Path("unblock").touch()
    live.start_coordinator()
    assert at_one_step(stepping.result(PATIENCE), 3, "interrupted") == 5
    assert at_one_step(bus.status("trainer"), 3, "interrupted") == 5


@pytest.mark.parametrize("step", [1, jobs.STEPS, 3 * jobs.STEPS])
def test_terminate_on_one_rank_ends_all_at_one_step_with_no_bus(ranks, step):
    results = ranks(3, jobs.train, events=[(1, step, "terminate")]).results()
    assert {(each["outcome"], each["step"]) for each in results} in ({("terminated", step)}, {("terminated", step + 1)})


def test_early_stopping_on_one_ranks_metric_ends_all_and_all_get_the_best(ranks):
    rule = {"metric": "score", "mode": "min", "patience": 1}
    results = ranks(
        2, jobs.train, wrap="fsdp", epochs=9, scores=[2, 1, 3], early_stopping=rule, checkpoint_dir="saved"
    ).results()
    expected = ranks(2, jobs.train, wrap="fsdp", epochs=2).results()[0]["weights"]
    del expected["losses"]
    for result in results:
        assert (result["outcome"], result["step"]) == ("terminated", 3 * jobs.STEPS)
        assert_identical(dict(sorted(result["best"].items())), dict(sorted(expected.items())))


@pytest.mark.parametrize(
    ("keywords", "steps", "steps_with_exchanges", "notice"),
    [
        ({"lengths": [7, 5, 6]}, 10, 1, "[7, 5, 6] batches, so an epoch ends after 5, and 3 are dropped"),
        ({"lengths": [7, 5, 6], "until_step": 12}, 12, 2, "an epoch ends after 5"),
        ({"lengths": [7, 5, 6], "known": False}, 10, 9, "rank 1 has run out of batches"),
        ({"lengths": [70, 50, 60], "known": False, "until_step": 40}, 40, 0, ""),
    ],
)
def test_shards_of_unequal_length_stop_at_the_shortest_and_steps_get_no_exchange(
    ranks, keywords, steps, steps_with_exchanges, notice
):
    started = ranks(3, jobs.uneven, **keywords)
    assert started.results() == [(steps, steps_with_exchanges)] * 3
    assert notice in started.output(0)


def test_ranks_that_begin_their_epochs_at_different_steps_still_hold_at_one(live, ranks):
    started = ranks(3, jobs.uneven, lengths=[2, 3, 5], known=False, until_step=10**9, bus=live.path)
    live.client.wait("trainer", timeout=PATIENCE)
    for _ in range(30):
        assert len({each.step for each in live.client.interrupt("trainer")}) == 1
        live.client.resume("trainer")
    live.client.terminate("trainer")
    assert len({step for step, _ in started.results()}) == 1


@pytest.mark.parametrize(("what", "state"), [("fail", "failed"), ("SIGKILL", "lost")])
@pytest.mark.parametrize("culprit", [0, 2])
def test_a_rank_that_dies_is_named_first_and_the_others_end(live, ranks, what, state, culprit):
    started = ranks(3, jobs.train, bus=live.path, events=[(culprit, 6, what)])
    assert None not in started.exit_codes()
    eventually(lambda: all(each.state in ("lost", "failed") for each in live.client.status()))
    snapshots = live.client.status()
    assert [each.blames for each in snapshots] == [None if rank == culprit else culprit for rank in range(3)]
    _, line, note, *rest = status_table(snapshots).splitlines()
    assert state in line and note.startswith(f"trainer: rank {culprit} ")
    assert ("ArithmeticError: the loss exploded" in rest) == (what == "fail")


def test_a_rank_that_dies_during_a_hold_ends_the_others_and_leaves_no_loader_worker(live, ranks):
    started = held(live, ranks, 3, num_workers=1)
    live.client.step("trainer")
    workers = [child.pid for each in started.processes for child in psutil.Process(each.pid).children()]
    assert len(workers) == 3
    started.signal(1, signal.SIGKILL)
    assert started.exit_codes() == [1, -9, 1]
    assert "rank 1 has died" in started.output(2)
    eventually(lambda: all(map(is_gone, workers)))
    with pytest.raises(busrun.BusrunError, match="rank 1"):
        live.client.resume("trainer")


def test_a_stuck_rank_is_shown_with_its_stack_and_ended_by_force(live, ranks):
    bus = live.client
    started = ranks(3, jobs.train, bus=live.path, events=[(1, 3, "block")], num_workers=1)
    started.says("blocked")
    workers = [child.pid for each in started.processes for child in psutil.Process(each.pid).children()]
    eventually(lambda: "rank 1 is behind the others, and has not moved for" in status_table(bus.status()))
    assert [each.behind_seconds is not None for each in bus.status()] == [False, True, False]
    assert ["in wait_for" in each for each in bus.stack("trainer")] == [False, True, False]
    started.signal(2, signal.SIGSTOP)
    stacks = json_lines(cli("stack", "--json", "--timeout", 0.5, "--bus", live.path).stdout)
    assert [each["stack"] is None for each in stacks] == [False, False, True]
    started.signal(2, signal.SIGCONT)
    bus.wait("trainer", state="running", timeout=PATIENCE)
    assert at_one_step(bus.terminate("trainer", force=True), 3, "terminated") == 2
    assert started.exit_codes() == [137] * 3
    eventually(lambda: all(map(is_gone, workers)))
    again = ranks(3, jobs.train, bus=live.path)
    assert {(each["outcome"], each["step"]) for each in again.results()} == {("terminated", 0)}


def test_an_empty_shard_is_an_error_and_no_completed_run(ranks):
    started = ranks(2, jobs.uneven, lengths=[3, 0])
    assert started.exit_codes() == [1, 1]
    assert "rank 1 has no batch" in started.output(0)


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_rank_that_is_waited_for_is_given_up_only_if_it_is_silent(live, ranks, is_stopped):
    started = ranks(2, jobs.slow_closing, bus=live.path)
    started.says("blocked")
    if is_stopped:
        started.signal(0, signal.SIGSTOP)
        started.says("rank 0 has been silent", rank=1)
        return
    while not live.client.status()[1].reason:
        with pytest.raises(TimeoutError):
            live.client.interrupt("trainer", timeout=0.05)
    assert live.client.status()[1].reason == "it waits for the other ranks"
    Path("unblock").touch()
    assert started.results() == ["completed"] * 2
