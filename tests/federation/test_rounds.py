"""Federations in which nothing goes wrong, against the same computation in one process."""

import signal

import pytest
import torch

import busrun
from busrun.federation import Strategy
from tests.federation import jobs
from tests.support import PATIENCE, assert_identical, cli, in_background, json_lines, write_examples

BOTH = (0, 1)


def test_a_loop_and_a_trainer_equal_the_plain_computation_and_hold_with_it(federation):
    federation.site(0), federation.site(1, jobs.trainer_site)
    snapshots = federation.bus.federate("site-*", rounds=3, steps=4)
    assert [(each.worker, each.state, each.step) for each in snapshots] == [
        ("site-0", "interrupted", 12),
        ("site-1", "interrupted", 12),
    ]
    expected = jobs.plainly([BOTH] * 3, steps=4)
    federation.assert_model(expected)
    for name in ("site-0", "site-1"):
        assert_identical(federation.bus.weights(name), expected)
    assert federation.column("samples") == [14 + 14, 14 + 14, 12 + 14]
    assert federation.column("sites") == [2, 2, 2]
    assert min(federation.column("bytes") + federation.column("seconds")) > 0

    # Another federation goes on from there, and a site that is resumed afterwards trains by itself.
    federation.bus.federate("site-*", rounds=1, steps=4)
    federation.assert_model(jobs.plainly([BOTH] * 4, steps=4))
    federation.bus.resume("site-0")
    federation.bus.wait("site-0", state="completed")

    # Ending it once more does not undo what a former site has learnt since.
    federation.bus.step("site-1", 2)
    own = federation.bus.weights("site-1")
    federation.bus.federate("site-*", rounds=0)
    assert_identical(federation.bus.weights("site-1"), own)

    # Nor does ending one that has enlisted the site, and has never had weights.
    unstarted = federation.in_a_process(rounds=1, steps=4, min_sites=3)
    federation.until("site-1", state="waiting")
    unstarted.signal(0, signal.SIGTERM), unstarted.exit_codes()
    assert [each.state for each in federation.bus.federate("site-1", rounds=0)] == ["interrupted"]
    assert_identical(federation.bus.weights("site-1"), own)


def test_the_command_with_epochs_private_weights_and_fresh_optimizers(federation):
    federation.site(0), federation.site(1)
    options = ["--rounds", 2, "--epochs", 1, "--private", "3.*", "--reset-optimizer", "--json"]
    done = cli("federate", "site-*", *options, "--bus", federation.live.path)
    assert [each["step"] for each in json_lines(done.stdout)] == [6, 8], done.stderr
    expected = jobs.plainly([BOTH] * 2, steps=None, private="3.", reset_optimizer=True)
    federation.assert_model(expected)
    assert_identical(federation.bus.weights("site-1"), expected)


def test_fedprox_equals_the_penalty_in_the_loss(federation):
    federation.site(0), federation.site(1, jobs.trainer_site)
    federation.bus.federate("site-*", 2, 4, strategy="fedprox", settings={"mu": 2.0})
    torch.testing.assert_close(federation.model(), jobs.plainly([BOTH] * 2, 4, mu=2.0))
    assert not torch.allclose(federation.model()["3.weight"], jobs.plainly([BOTH] * 2, 4)["3.weight"], atol=1e-3)


def test_a_site_of_two_ranks_counts_the_samples_of_both_and_both_get_the_average(federation):
    federation.site(0)
    pair = federation.site(1, size=2)
    assert len(federation.bus.federate("site-*", 2, 4)) == 3
    assert federation.column("samples") == [14 + 2 * 14] * 2
    federation.bus.terminate("site-1")
    for result in pair.results():
        federation.assert_model(result["weights"])


def test_samples_are_declared_or_refused_and_never_guessed(federation):
    federation.site(0, listed=True), federation.site(1, listed=True, declares=5)
    with pytest.raises(busrun.BusrunError, match=r"site-0: its samples cannot be counted.*samples_per_step"):
        federation.bus.federate("site-*", 1, 4, min_sites=2)
    federation.bus.federate("site-*", 1, 4, min_sites=2, samples_per_step={"site-0": 1})
    federation.assert_model(jobs.plainly([BOTH], 4, weights=[4, 20]))


def test_samples_that_are_declared_for_no_site_so_far_are_pointed_out(federation):
    federation.site(0)
    rounds = federation.in_a_process(rounds=1, steps=1, samples_per_step={"site-0": 1, "site-l": 2})
    rounds.results()
    assert "samples_per_step has site-l, but the sites so far are site-0." in rounds.output()


def test_a_share_of_the_sites_makes_each_round_and_all_get_the_last_average(federation):
    seen = []

    class Watching(Strategy):
        def aggregate(self, parameters, updates):
            assert set(parameters) == {f"{layer}.{kind}" for layer in "013" for kind in ("weight", "bias")}
            seen.append([int(each.site[-1]) for each in updates])
            return {}

    for index in range(3):
        federation.site(index)
    federation.bus.federate("site-*", 4, 2, share=0.6, strategy=Watching())
    assert [len(each) for each in seen] == [2] * 4
    assert len(set(map(tuple, seen))) > 1
    for index in range(3):
        assert_identical(federation.bus.weights(f"site-{index}"), jobs.plainly(seen, 2))


def test_a_site_that_runs_out_of_epochs_leaves(federation):
    short, _ = federation.site(0, epochs=2), federation.site(1)
    assert [each.worker for each in federation.bus.federate("site-*", 3, 4)] == ["site-0", "site-1"]
    [result] = short.results()
    assert (result["outcome"], result["step"]) == ("completed", 6)
    assert federation.column("samples") == [28, 6 + 14, 14]


def test_local_scores_with_fine_tuning_leave_no_trace(federation):
    federation.site(0, jobs.trainer_site), federation.site(1, jobs.trainer_site)
    federation.bus.federate("site-*", 2, 4, evaluate="val", fine_tune=5)
    federation.assert_model(jobs.plainly([BOTH] * 2, 4))
    own = [
        [r.values["global_loss"] for r in federation.bus.metrics(f"site-{i}") if "global_loss" in r.values]
        for i in BOTH
    ]
    assert federation.column("val_loss") == pytest.approx([(10 * a + 14 * b) / 24 for a, b in zip(*own, strict=True)])


def test_scores_are_weighted_by_the_samples_scored_or_else_by_those_trained_on(federation):
    federation.site(0, size=2, scores=[{"error": 1.0, "samples": 1}, {"error": 0.0, "samples": 3}])
    federation.site(1, scores=[{"error": 0.5, "own": 7.0}])
    federation.site(2, scores=[{"error": float("nan"), "samples": 0}])
    federation.site(3, scores=[{"error": 9.0, "samples": -1}])
    federation.site(4, jobs.trainer_site, size=2, functions={"score": jobs.perfect_score})
    rounds = federation.in_a_process(rounds=1, steps=4, evaluate="score")
    rounds.results()
    [record] = federation.bus.metrics("federation")
    scores = {key: each for key, each in record.values.items() if key.startswith("score_")}
    assert scores == pytest.approx({"score_error": (1 + 14 * 0.5) / (4 + 14 + 2 * 2), "score_own": 7.0})
    assert "is without site-3: it claims to have scored -1 samples" in rounds.output()


def test_a_split_that_each_rank_of_a_trainer_scores_counts_once(federation):
    federation.site(1, jobs.trainer_site, size=2)
    federation.bus.federate("site-*", 1, 2, evaluate="val", fine_tune=1)
    records = federation.bus.metrics("site-1")
    assert [each.values["global_samples"] for each in records if "global_samples" in each.values] == [14]


@pytest.mark.long
def test_running_out_of_sites_fails_the_run_and_the_same_command_again(processes, tmp_path):
    write_examples(tmp_path)
    script = tmp_path / "hospital.py"
    script.write_text(script.read_text().replace("range(100)", "range(1)"))
    for _ in range(2):
        output = processes.busrun("run", "federated.toml", "--set", "workers.hospital.count=1").ends(1)
        assert "made 2 of the 5 rounds: round 3 found too few sites left" in output


def test_a_site_that_cannot_take_part_stops_the_start_and_all_are_let_go(federation):
    federation.site(0)
    for options, cause in (
        ({"private": ["head.*"]}, "matches none of its weights"),
        ({"evaluate": "val"}, "no function 'val'. It has: score"),
        ({"evaluate": "score", "fine_tune": 2}, "takes a busrun.Trainer"),
    ):
        with pytest.raises(busrun.BusrunError, match=cause):
            federation.bus.federate("site-*", 1, 4, **options)
    with pytest.raises(busrun.BusrunError, match="no trainer at work matches sight"):
        federation.bus.federate("sight*", 1, 4)
    assert federation.bus.step("site-0", 2)[0].step == 2


def test_an_evaluator_follows_the_global_model_and_ends_the_rounds(federation, ranks):
    federation.site(0), federation.site(1)
    evaluator = ranks.alone(jobs.evaluator, bus=federation.live.path, scores=[1, 3, 2, 2, 9, 9])
    federation.until("evaluator", state="waiting")
    rule = {"metric": "score", "mode": "max", "patience": 2, "evaluator": "evaluator"}
    in_background(federation.bus.federate, "site-*", 6, 4, early_stopping=rule).result(PATIENCE)
    evaluator.results()
    federation.assert_model(jobs.plainly([BOTH] * 4, 4))
    biases = [record.values["bias"] for record in federation.bus.metrics("evaluator")]
    assert biases == [jobs.plainly([BOTH] * count, 4)["3.bias"][0].item() for count in (1, 2, 3, 4)]
    assert federation.bus.status("federation")[0].best.step == 2
