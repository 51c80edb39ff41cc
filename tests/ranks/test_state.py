"""Checkpoints, weights and scores of a worker that has several ranks."""

import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

from busrun.checkpoint.manifest import entries_in, read_manifest
from tests.ranks import jobs
from tests.ranks.test_fence import at_one_step, held
from tests.support import PATIENCE, assert_identical, cli, eventually, every_other, long


def model_of(result):
    return {key: value for key, value in result["weights"].items() if key != "losses"}


@pytest.mark.parametrize(("wrap", "accumulate"), [("ddp", 1), long("views", 2), long("fsdp", 1), ("evaluated fsdp", 1)])
def test_three_ranks_resume_bit_identically_after_signals_to_one_and_a_kill(ranks, wrap, accumulate):
    keywords = {"wrap": wrap, "accumulate": accumulate}
    expected = ranks(3, jobs.train, **keywords).results()
    keywords |= {"checkpoint_dir": "saved", "checkpoint_every": 3}
    for rank, step, name in ((2, 1, "SIGTERM"), (0, 4, "SIGUSR1"), (1, 8, "SIGKILL"), (1, 10, "SIGHUP")):
        codes = ranks(3, jobs.train, events=[(rank, step, name)], **keywords).exit_codes()
        assert codes == ([1, -9, 1] if name == "SIGKILL" else [128 + signal.Signals[name]] * 3)
    for result, unbroken in zip(ranks(3, jobs.train, **keywords).results(), expected, strict=True):
        assert_identical(result["weights"], unbroken["weights"])


def test_replicated_state_is_written_once_and_a_checkpoint_needs_every_part(ranks):
    expected = ranks(3, jobs.train, checkpoint_dir="saved", checkpoint_every=5).results()
    head = entries_in(Path("saved"))[-1].path
    assert (read_manifest(head).ranks, sorted(read_manifest(head).parts)) == (3, ["rank-1.pt", "rank-2.pt"])
    weights = torch.load(head / "rank-1.pt")["state"]["model"]["saved"]["weights"]
    assert weights["3.weight"] == {"__busrun__": "shared"}
    assert (head / "rank-1.pt").stat().st_size < (head / "state.pt").stat().st_size - 3 * 67 * 67 * 4
    (head / "rank-2.pt").unlink()
    again = ranks(3, jobs.train, checkpoint_dir="saved")
    assert_identical(again.results()[2]["weights"], expected[2]["weights"])
    assert "rank-2.pt cannot be read" in again.output(0) and "continuing from step 10" in again.output(0)


def test_frozen_weights_are_written_once_for_all_ranks_and_checkpoints(ranks):
    expected = ranks(2, jobs.fine_tune, steps=4).results()
    for steps in (2, 4):
        results = ranks(2, jobs.fine_tune, steps=steps, checkpoint_dir="saved", checkpoint_every=1).results()
    assert_identical(results[1], expected[1])
    assert len({each.stat().st_ino for each in Path("saved").glob("*/*") if each.stat().st_size > 10**6}) == 1


@pytest.mark.parametrize(
    ("before", "after"), every_other([((2, "fsdp"), (3, "fsdp")), ((3, "fsdp"), (1, "ddp")), ((2, "ddp"), (3, "fsdp"))])
)
def test_another_number_of_ranks_loads_the_state_and_goes_on_in_the_epoch(live, ranks, before, after):
    bus = live.client
    first = held(live, ranks, before[0], wrap=before[1], samples=72)
    old_length, new_length = 24 // before[0], 24 // after[0]
    bus.step("trainer", stop := old_length * 3 // 2)
    weights = bus.weights("trainer")
    first.signal(0, signal.SIGTERM)
    first.exit_codes()
    second = ranks(after[0], jobs.train, wrap=after[1], samples=72, bus=live.path, start_interrupted=True)
    second.says("this resume is not exact")
    snapshots = bus.wait("trainer", state="interrupted", timeout=PATIENCE)
    assert (at_one_step(snapshots, after[0]), snapshots[0].epoch, snapshots[0].batch) == (stop, 1, new_length // 2)
    assert_identical(bus.weights("trainer"), weights)
    bus.resume("trainer")
    assert second.results()[0]["step"] == (last := stop + new_length * 3 // 2)
    steps = [each.step for each in bus.metrics("trainer")]
    assert steps == [step for step in range(1, last + 1) for _ in range(before[0] if step <= stop else after[0])]


def test_a_directory_that_not_all_ranks_see_is_refused_at_the_start(ranks):
    for rank in range(2):
        Path(f"host-{rank}").mkdir()
    started = ranks(2, jobs.in_own_directory, checkpoint_dir="saved")
    assert started.exit_codes() == [1, 1]
    assert all("on rank 1, " in started.output(rank) and "all ranks share" in started.output(rank) for rank in range(2))


def test_evaluators_export_and_load_see_whole_weights_of_a_sharded_trainer(live, ranks):
    bus = live.client
    evaluator = ranks(2, jobs.evaluate, bus=live.path, follows="trainer", score="all")
    bus.wait("evaluator", state="waiting", timeout=PATIENCE)
    trainer = held(live, ranks, 3, wrap="fsdp")
    ones = {key: torch.ones_like(value) for key, value in jobs.new_model().state_dict().items()}
    bus.load_weights("trainer", ones)
    assert_identical(bus.weights("trainer"), ones)
    assert [each.metrics["bias"] for each in bus.evaluate("evaluator")] == [1.0, 1.0]
    bus.abort("trainer")
    bus.resume("trainer")
    final = model_of(trainer.results()[0])
    assert evaluator.results() == ["completed"] * 2
    scores = bus.metrics("evaluator")
    assert [(each.step, each.rank, each.values["samples"]) for each in scores] == [(step, 0, 21) for step in (4, 8, 12)]
    assert scores[-1].values["bias"] == final["4.bias"][0]
    assert cli("export", live.path / "checkpoints" / "trainer", "model.safetensors").returncode == 0
    assert_identical(dict(sorted(load_file("model.safetensors").items())), dict(sorted(final.items())))


@pytest.mark.parametrize("size", [1, 2, 4])
def test_21_samples_give_one_score_on_any_number_of_ranks(live, ranks, size):
    bus, (points, labels) = live.client, jobs.samples().tensors
    expected = cross_entropy(jobs.new_model().eval()(points).double(), labels).item()
    started = ranks(size, jobs.evaluate, bus=live.path, blocks=True)
    bus.wait("evaluator", state="waiting", timeout=PATIENCE)
    bus.evaluate("evaluator")
    [record] = bus.metrics("evaluator")
    assert (record.values["samples"], record.values["loss"]) == (21, pytest.approx(expected, rel=1e-6))
    assert [each.metrics for each in bus.terminate("evaluator")] == [record.values] * size
    started.results()
    for count in (21, 3):
        for together, alone in ranks(size, jobs.evaluator_class, count=count).results():
            assert together == pytest.approx(alone, rel=1e-6)


@pytest.mark.long
def test_an_evaluator_with_shares_of_different_lengths_is_interrupted_and_aborted_anywhere(live, ranks):
    bus = live.client
    trainer = ranks(1, jobs.train, bus=live.path, epochs=10**6, jitter=0.005)
    evaluator = ranks(4, jobs.evaluate, bus=live.path, follows="trainer", every=1, blocks=True)
    eventually(lambda: any(each.worker == "evaluator" and each.epoch for each in bus.status()))
    for number in range(60):
        assert {each.state for each in bus.interrupt("evaluator")} == {"interrupted"}
        if number % 5 == 0:
            assert len(bus.abort("evaluator")) == 4
        bus.step("evaluator", 1 + number % 3)
        bus.resume("evaluator")
    bus.terminate("trainer")
    assert (trainer.exit_codes(), evaluator.results()) == ([0], ["completed"] * 4)
    assert {each.values["samples"] for each in bus.metrics("evaluator")} == {21}


def test_a_trainer_class_replicates_itself_and_resumes_exactly(ranks):
    expected = ranks(3, jobs.trainer_class).results()
    assert expected[0]["synced"] == [False, True] * 3 * jobs.STEPS
    assert expected[0]["alone"] == pytest.approx(
        {key[4:]: value for key, value in expected[0]["metrics"].items() if key.startswith("val_")}
    )
    assert ranks(3, jobs.trainer_class, stop=5, checkpoint_dir="saved").exit_codes() == [143] * 3
    resumed = ranks(3, jobs.trainer_class, checkpoint_dir="saved").results()
    interrupted = ranks(3, jobs.trainer_class, interrupts=True).results()
    assert len({each["returns"] for each in interrupted}) == 1 and interrupted[0]["returns"] > 5
    for result in (*expected, *resumed, *interrupted):
        assert_identical(result["weights"], expected[0]["weights"])
        assert result["metrics"] == expected[0]["metrics"]


@pytest.mark.parametrize(
    "kind", ["static_graph", "hooks on gradients", "communication hook", "ZeroRedundancyOptimizer"]
)
def test_what_cannot_resume_exactly_is_said_at_the_start(ranks, kind):
    started = ranks(3, jobs.doubtful, kind=kind)
    if kind == "ZeroRedundancyOptimizer":
        assert started.exit_codes() == [1] * 3
    else:
        assert started.results() == [True] * 3
    assert any(
        kind in line and ("may not be exact" in line or "cannot save" in line)
        for line in started.output(0).splitlines()
    )
