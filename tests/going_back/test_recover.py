"""`recover`, and what shows without it."""

import math
import socket
from pathlib import Path

import pytest
import torch

import busrun
from busrun.checkpoint.manifest import entries_in, read_manifest
from busrun.protocol.settings import Recover
from busrun.worker.features.soundness import MOST_OVERFLOWS, Watch
from tests.going_back import jobs
from tests.support import PATIENCE, assert_identical, cli, json_lines


def recoveries(live):
    given = json_lines(cli("commands", "--json", "--bus", live.path).stdout)
    return [(each["args"]["step"], each["args"]["action"]) for each in given if each["command"] == "recover"]


@pytest.mark.parametrize(
    ("size", "harms", "recover", "drop", "done"),
    [
        (0, {7: "nan", 8: "nan", 24: "nan"}, True, {7, 8, 24}, [(7, "skip"), (7, "skip"), (22, "skip")]),
        (0, {1: "gradient", 13: "once"}, True, {1}, [(1, "skip"), (12, "repeat")]),
        (0, {17: "spike"}, {"spike": 6, "skip": 2}, {17, 18}, [(17, "skip")]),
        (2, {9: "nan", 15: "once"}, True, {9}, [(9, "skip"), (14, "repeat")]),
    ],
)
def test_it_ends_as_if_the_bad_batches_had_been_left_out_by_hand(live, ranks, size, harms, recover, drop, done):
    by_hand = ranks(size, jobs.three_lines, drop=drop, bus=False)
    started = ranks(size, jobs.three_lines, harms=harms, recover=recover, bus=live.path)
    for result, expected in zip(started.results(), by_hand.results(), strict=True):
        assert_identical(result, expected)
    assert recoveries(live) == done
    assert cli("history", "--bus", live.path).stdout.count("trainer: recover: at step") == len(done)
    losses = [each.values["loss"] for each in live.client.metrics()]
    assert len(losses) == (jobs.STEPS - len(drop)) * (size or 1) and max(losses) < 100
    if "once" in harms.values():
        assert f"a passing fault on {socket.gethostname()}{' (rank 1)' * bool(size)}" in started.output(0)


def test_after_its_tries_it_holds_with_a_sound_checkpoint(live, ranks):
    harms = dict.fromkeys(range(8, 11), "nan")
    started = ranks.alone(jobs.three_lines, harms=harms, recover={"tries": 2}, keep=1, bus=live.path)
    [held] = live.client.wait("trainer", state="interrupted", timeout=PATIENCE)
    assert held.step == 7 and "at step 8, loss was nan; skipping 2 time(s) has not helped" in held.reason
    assert read_manifest(entries_in(live.path / "checkpoints" / "trainer")[-1].path).finite
    live.client.resume("trainer")
    by_hand = ranks.alone(jobs.three_lines, drop=set(harms), bus=False)
    assert_identical(started.results()[0], by_hand.results()[0])
    assert recoveries(live) == [(8, "skip"), (8, "skip"), (8, "hold"), (8, "skip")]


def test_with_no_bus_a_loop_that_draws_its_own_batches_recovers(ranks):
    [plain] = ranks.alone(jobs.draws_its_own, bus=False).results()
    [drawn] = ranks.alone(
        jobs.draws_its_own, bad=plain[3][1], recover=True, bus=False, checkpoint_dir="saved"
    ).results()
    assert len(drawn) == 6 and drawn[:3] == plain[:3] and drawn[3] != plain[3]


@pytest.mark.parametrize("scales", [False, True])
def test_weights_and_buffers_that_are_spoilt_unseen_are_found_too(live, ranks, scales):
    by_hand = ranks.alone(jobs.spoils_unseen, scales=scales, drop=9, bus=False)
    started = ranks.alone(jobs.spoils_unseen, scales=scales, bad=9, recover=True, bus=live.path)
    assert_identical(started.results()[0], by_hand.results()[0])
    assert recoveries(live) == [(10, "skip")]


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("convert", [lambda each: each.to(torch.float8_e4m3fn), torch.Tensor.to_sparse_csr])
def test_it_can_look_at_weights_of_eight_bits_and_at_sparse_ones(convert):
    model = torch.nn.ParameterList([torch.nn.Parameter(convert(torch.eye(2)), requires_grad=False)])
    with busrun.attach(state={"model": model}, recover=True, bus=False, checkpoint_dir="saved") as run:
        for _ in run.batches(range(2)):
            run.log(loss=1.0)
    assert run.outcome == "completed"


def test_a_scalers_overflows_do_not_count(live, ranks):
    assert ranks.alone(jobs.with_scaler, recover={"metric": "norm"}, bus=live.path).results() == [jobs.STEPS]
    assert not math.isfinite(live.client.metrics()[0].values["norm"]) and recoveries(live) == []


def test_without_it_status_shows_the_command_that_goes_back(live, start):
    start(jobs.three_lines, harms={8: "nan"}, keep=1)
    assert live.client.step("trainer", 8)[0].not_finite is None
    live.client.step("trainer", 9)
    shown = cli("status", "--bus", live.path).stdout
    assert "loss has not been finite since step 8" in shown and "busrun rollback trainer" in shown
    [back] = live.client.rollback("trainer")
    assert (back.step, back.not_finite) == (5, None)


@pytest.mark.parametrize(
    ("values", "has_scaler", "bad"),
    [
        ([1.0, 1.2] * 20 + [1.5, 5.0, math.nan], False, 42),
        ([1.0, 50.0, 1.0], False, None),
        ([1.0] * 30 + [0.001], False, None),
        ([1.0, math.inf, 1.0], False, 2),
        ([math.inf] * 15 + [1.0, math.nan, 1.0], True, None),
        ([1.0] + [math.nan] * MOST_OVERFLOWS, True, 2),
    ],
)
def test_the_first_bad_step_is_the_same_however_the_rows_come(values, has_scaler, bad):
    rows = [(step, 0.0, {"loss": value}) for step, value in enumerate(values, 1)]
    for cut in range(len(rows)):
        first, second = Watch(Recover(spike=6)), Watch(Recover(spike=6))
        first.has_scaler = second.has_scaler = has_scaler
        first.note(rows[:cut])
        second.restore(first.capture())
        second.note(rows[max(cut - 1, 0) :])
        assert (second.bad and second.bad.step) == bad


def test_a_misspelt_key_is_named():
    with pytest.raises(busrun.BusrunError, match="The nearest is 'tries'"):
        busrun.attach(recover={"trys": 1})


def test_it_goes_back_past_a_damaged_checkpoint(live, ranks):
    started = ranks.alone(jobs.three_lines, harms={13: "once"}, recover=True, start_interrupted=True, bus=live.path)
    live.client.wait("trainer", state="interrupted", timeout=PATIENCE)
    live.client.step("trainer", 11)
    Path(live.client.checkpoint("trainer")[0].checkpoint, "state.pt").write_bytes(b"")
    live.client.resume("trainer")
    assert_identical(started.results()[0], ranks.alone(jobs.three_lines, bus=False).results()[0])
    assert recoveries(live) == [(13, "repeat")] and "An earlier one is tried" in started.output()
