"""`rollback`, `skip`, and what `set` takes besides params and the rate."""

import functools
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import busrun
from busrun.checkpoint.manifest import entries_in
from tests.going_back import jobs
from tests.support import PATIENCE, assert_identical, cli, eventually, every_other, in_background

STOPPING = {"early_stopping": {"metric": "score", "mode": "min", "patience": 9}}


@pytest.mark.parametrize(
    ("job", "size", "keywords"),
    every_other(
        [(jobs.three_lines, 0, STOPPING), (jobs.three_lines, 2, {}), (jobs.block, 0, {}), (jobs.trainer_class, 0, {})]
    ),
)
def test_a_run_that_is_rolled_back_across_epochs_and_a_kill_never_made_the_later_steps(
    live, start, history, job, size, keywords
):
    bus = live.client
    started = {name: start(job, size, name, **keywords) for name in ("trainer", "unharmed")}
    bus.step("*", 6)
    bus.set("*", {"lr": 0.02})
    bus.step("*", 1)
    bus.skip("*")
    bus.step("*", 1)
    bus.set("trainer", {"lr": 0.001})
    bus.step("trainer", 2)
    bus.skip("trainer", 2)
    bus.step("trainer", 7)
    started["trainer"].signal(0, signal.SIGKILL)
    started["trainer"].exit_codes()
    again = start(job, size, **keywords)
    snapshots = bus.rollback("trainer", to=8)
    assert {(each.state, each.step, each.epoch, each.batch) for each in snapshots} == {("interrupted", 8, 1, 3)}
    assert "does not match" not in snapshots[0].reason
    assert_identical(bus.weights("trainer"), bus.weights("unharmed"))
    assert history() == history("unharmed")
    bus.resume("*")
    for result, expected in zip(again.results(), started["unharmed"].results(), strict=True):
        assert_identical(result, expected)
    assert history() == history("unharmed")


def test_what_was_discarded_is_had_back_with_its_commands_history_and_best_weights(live, start, history):
    bus, started = live.client, start(jobs.three_lines, **STOPPING)
    bus.step("trainer", 7)
    bus.set("trainer", {"lr": 0.02})
    bus.step("trainer", 6)
    bus.pin("trainer", "late")
    at_13 = bus.weights("trainer")
    bus.step("trainer", 4)
    at_17 = bus.weights("trainer")
    bus.step("trainer", 3)
    # A score is the best once its weights are written, which happens in the background.
    [before] = eventually(lambda: [each for each in bus.status() if each.best and each.best.step == 18])
    weights, records = bus.weights("trainer"), history()
    assert bus.rollback("trainer", 3)[0].best is None
    assert "discarded" in cli("checkpoints", "--bus", live.path).stdout
    [after] = bus.rollback("trainer", 20)
    assert (after.params, after.best, history()) == (before.params, before.best, records)
    assert_identical(bus.weights("trainer"), weights)
    bus.rollback("trainer", 0)
    bus.rollback("trainer", 17)
    assert_identical(bus.weights("trainer"), at_17)
    bus.rollback("trainer", 2)
    bus.abort("trainer", "late")
    assert_identical(bus.weights("trainer"), at_13)
    bus.resume("trainer")
    started.results()


def test_it_shows_its_way_can_be_withdrawn_and_survives_a_kill(live, start, history, ranks):
    bus, harms = live.client, {7: "wait", 12: "kill"}
    unbroken, started = ranks.alone(jobs.three_lines, bus=False), start(jobs.three_lines, harms=harms)
    bus.step("trainer", 16)
    weights, records = bus.weights("trainer"), history()
    Path("wait").touch()
    asked = in_background(bus.rollback, "trainer", 9, timeout=1)
    eventually(lambda: "from 5 to 9 again" in (bus.status()[0].reason or ""))
    with pytest.raises(TimeoutError):
        asked.result(PATIENCE)
    Path("wait").unlink()
    eventually(lambda: "withdrawn" in cli("commands", "--bus", live.path).stdout)
    assert [(each.state, each.step) for each in bus.status()] == [("interrupted", 16)] and history() == records
    assert_identical(bus.weights("trainer"), weights)
    bus.set("trainer", {"lr": 5})
    bus.step("trainer", 5)
    Path("kill").touch()
    with pytest.raises(busrun.BusrunError):
        bus.rollback("trainer", 14)
    assert started.exit_codes() == [-9]
    assert_identical(ranks.alone(jobs.three_lines, bus=live.path, harms=harms).results()[0], unbroken.results()[0])


@pytest.mark.parametrize("command", ["abort", "rollback"])
def test_a_step_command_that_is_cut_short_counts_the_steps_that_it_had_made(live, command):
    bus = live.client
    live.held_trainer(epochs=10**6)
    bus.step("trainer", 3)
    stepping = in_background(bus.step, "trainer", 10**9)
    bus.wait("trainer", step=5, timeout=PATIENCE)
    assert getattr(bus, command)("trainer", 0)[0].step == 0
    with pytest.raises(busrun.BusrunError, match=rf"it made [1-9]\d* of the \d+ steps, and then came {command}"):
        stepping.result(PATIENCE)


def test_a_step_that_does_not_repeat_is_named(live, start):
    bus, started = live.client, start(jobs.three_lines, harms={8: "entropy"})
    bus.step("trainer", 12)
    assert "step 8 does not match its record: loss was" in bus.rollback("trainer", 9)[0].reason
    assert "step 8 does not match its record" in started.output()


def test_refusals_change_nothing_and_loads_are_kept(live, start):
    bus, saved = live.client, live.path / "checkpoints" / "trainer"
    start(jobs.three_lines, keep=2, checkpoint_every=4)
    zeros = {key: torch.zeros_like(each) for key, each in bus.weights("trainer").items()}
    bus.step("trainer", 13)
    weights = {}
    for step in (14, 15, 16):
        bus.load_weights("trainer", zeros)
        bus.step("trainer")
        weights[step] = bus.weights("trainer")
    before = eventually(lambda: (kept := entries_in(saved))[0].step == 12 and kept)
    for place, why in (
        (3, "oldest checkpoint that is kept is of step 12"),
        (99, "only to step 16"),
        ("x", "no pins"),
        (14, "cannot be made again"),
    ):
        with pytest.raises(busrun.BusrunError, match=why):
            bus.rollback("trainer", place)
    assert entries_in(saved) == before and bus.status()[0].step == 16
    bus.rollback("trainer", 15)
    assert_identical(bus.weights("trainer"), weights[15])


def test_keep_every_and_labels_for_export_and_load(live, start):
    bus, on_bus = live.client, ("--bus", live.path)
    started = start(jobs.three_lines, keep=1, keep_every=8)
    bus.step("trainer", 3)
    bus.pin("trainer", "early")
    early = dict(sorted(bus.weights("trainer").items()))
    bus.step("trainer", 18)
    for arguments in (["trainer", "out.safetensors", "--at", "early"], ["early", "out.safetensors"]):
        assert cli("export", *arguments, *on_bus).returncode == 0
        assert_identical(dict(sorted(load_file("out.safetensors").items())), early)
    assert [each.step for each in entries_in(live.path / "checkpoints" / "trainer")] == [0, 3, 8, 16, 20]
    assert cli("load", "trainer", "late", *on_bus).returncode == 2
    assert cli("load", "trainer", "early", *on_bus).returncode == 0
    assert_identical(dict(sorted(bus.weights("trainer").items())), early)
    bus.resume("trainer")
    started.results()


def retune(optimizer):
    optimizer.param_groups[0]["weight_decay"] = 0.3
    for group in optimizer.param_groups:
        group["betas"], group["lr"] = (0.5, 0.9), group["lr"] / 4


def test_skips_and_an_optimizers_numbers_are_as_by_hand_also_after_a_kill(live, start, ranks):
    by_hand = ranks.alone(jobs.three_lines, drop={3, 6, 7, 8}, settings={4: retune}, bus=False)
    bus, started = live.client, start(jobs.three_lines, checkpoint_every=None)
    bus.step("trainer", 2)
    assert [(each.state, each.step, each.batch) for each in bus.skip("trainer")] == [("interrupted", 2, 3)]
    bus.step("trainer", 2)
    assert [(each.step, each.epoch, each.batch) for each in bus.skip("trainer", 3)] == [(4, 1, 2)]
    for wrong in ({"betas": 0.5}, {"betas": [0.5, 1]}, {"weight_decay": -1}, {"lr": 1, "lr_factor": 1}):
        with pytest.raises(busrun.BusrunError, match=r"takes a|one of them"):
            bus.set("trainer", wrong)
    bus.set("trainer", {"weight_decay": 0, "lr_factor": 3})
    [snapshot] = bus.set("trainer", {"weight_decay": 0.3, "betas": [0.5, 0.9], "lr_factor": 0.25})
    assert snapshot.params == {"lr": 0.00125, "lr_factor": 0.25, "weight_decay": 0.3, "betas": [0.5, 0.9]}
    started.signal(0, signal.SIGKILL)
    started.exit_codes()
    assert_identical(ranks.alone(jobs.three_lines, bus=live.path).results()[0], by_hand.results()[0])


def test_what_a_skip_has_passed_over_is_not_left_for_the_next(live, start):
    bus, _ = live.client, start(jobs.three_lines)
    bus.step("trainer", 3)
    assert bus.skip("trainer", 2)[0].total_steps == 22
    with pytest.raises(busrun.BusrunError, match="only the batches of 19 step"):
        bus.skip("trainer", 20)


def test_a_skip_that_cannot_be_or_that_fails_the_script_leaves_nothing(live, start, ranks):
    bus, started = live.client, start(jobs.three_lines)
    bus.step("trainer", 3)
    with pytest.raises(busrun.BusrunError, match="only the batches of 21 step"):
        bus.skip("trainer", 22)
    with pytest.raises(busrun.BusrunError):
        bus.skip("trainer", 10)
    assert started.exit_codes() == [1] and "is taken back" in started.output()
    unbroken = ranks.alone(jobs.three_lines, bus=False)
    assert_identical(ranks.alone(jobs.three_lines, bus=live.path).results()[0], unbroken.results()[0])


def test_a_skip_advances_the_iterator_that_a_loop_of_steps_takes_its_batches_from(live, start):
    started = start(jobs.advances_an_iterator)
    live.client.step("trainer", 2)
    live.client.skip("trainer", 4)
    live.client.resume("trainer")
    assert started.results() == [[0, 1, 1, 2, 3, 4]]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_loop_that_draws_its_own_batches_gets_other_numbers_and_makes_all_its_steps(live, start, ranks, accumulate):
    job = functools.partial(jobs.draws_its_own, accumulate=accumulate)
    [plain], started = ranks.alone(job, bus=False).results(), start(job)
    live.client.step("trainer", 2)
    live.client.skip("trainer")
    live.client.resume("trainer")
    [drawn], cut = started.results(), 2 * accumulate
    assert [each[0] for each in drawn] == [each[0] for each in plain] and drawn[:cut] == plain[:cut]
    assert not {number for each in drawn[cut:] for number in each[1:]} & {x for each in plain for x in each[1:]}
