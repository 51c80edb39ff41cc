"""Lightning's and Transformers' own checkpoints, and what busrun says where a restart cannot be exact."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import assert_identical


def test_lightning_continues_from_the_snapshots_checkpoint_with_or_without_busrun(jobs, live):
    job = jobs.held("lightning")
    live.client.step("trainer", 6)
    weights, [snapshot] = live.client.weights("trainer"), live.client.terminate("trainer")
    job.results()
    assert_identical(torch.load(snapshot.checkpoint, weights_only=True)["state_dict"], weights)
    assert jobs.start("train", framework="lightning", ckpt_path=snapshot.checkpoint).results()[0]["steps"] == 12
    attach = {"bus": live.path, "resume": "always"}
    [result] = jobs.start("train", framework="lightning", attach=attach, ckpt_path=snapshot.checkpoint).results()
    assert_identical(result["weights"], jobs.bare("lightning")["weights"])
    assert live.steps() == list(range(1, 13))


def test_lightning_makes_the_validations_within_an_epoch(jobs):
    for step in (2, 3, 8):
        assert jobs.alone("lightning", events={step: "SIGTERM"}, val_check_interval=4).exit_codes() == [143]
    [result] = jobs.alone("lightning", val_check_interval=4).results()
    assert_identical(result["weights"], jobs.bare("lightning", val_check_interval=4)["weights"])


def test_lightning_opens_the_epoch_again_and_keeps_what_was_unfrozen(jobs):
    for step in (6, 8):
        job = jobs.alone("lightning", events={step: "SIGTERM"}, is_staged=True)
        assert job.exit_codes() == [143], job.output()
    # The second finds the run completed, with what on_train_end has done to the weights.
    for _ in range(2):
        [result] = jobs.alone("lightning", is_staged=True).results()
        assert_identical(result["weights"], jobs.bare("lightning", is_staged=True)["weights"])


def test_an_epoch_that_is_added_to_a_lightning_run_is_opened_once(jobs):
    jobs.alone("lightning", epochs=1, is_staged=True).results()
    [result] = jobs.alone("lightning", is_staged=True).results()
    assert_identical(result["weights"], jobs.bare("lightning", is_staged=True)["weights"])


def test_a_damaged_lightning_checkpoint_gives_way_to_the_one_before(jobs):
    assert jobs.alone("lightning", {"checkpoint_every": 5}, events={6: "SIGTERM"}).exit_codes() == [143]
    [newest] = jobs.directory.glob("*-step-6/lightning.ckpt")
    newest.write_bytes(newest.read_bytes()[:-1])
    job = jobs.alone("lightning")
    assert_identical(job.results()[0]["weights"], jobs.bare("lightning")["weights"])
    assert "continuing from step 5" in job.output()


@pytest.mark.parametrize("own_io", [False, True])
def test_lightning_resumes_with_ordinary_hyperparameters_and_runs_no_code_from_its_file(jobs, own_io):
    assert jobs.alone("lightning", events={2: "SIGINT"}, toucher_from=6, own_io=own_io).exit_codes() == [130]
    job = jobs.alone("lightning", events={6: "SIGTERM"}, toucher_from=6, own_io=own_io)
    assert job.exit_codes() == [143], job.output()
    assert "continuing from step 2" in job.output() and ("the plugin loads" in job.output()) == own_io
    assert "a restart will refuse Lightning's checkpoint as the script stands: it names posix.system" in job.output()

    before = sorted(jobs.directory.rglob("*"))
    job = jobs.alone("lightning", toucher_from=6, own_io=own_io)
    assert job.exit_codes() == [1]
    assert "it names posix.system" in job.output() and "add_safe_globals" in job.output()
    assert sorted(jobs.directory.rglob("*")) == before and not Path("ran").exists()


def test_a_value_that_lightning_could_not_load_again_is_refused_before_the_first_step(jobs):
    job = jobs.alone("lightning", size=2, toucher_from=0)
    assert job.exit_codes() == [1, 1]
    assert all("could not be opened again safely: it names posix.system" in job.output(rank) for rank in range(2))
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("framework", "options", "cause"),
    [
        ("lightning", {"wraps": False}, "wrapped in busrun.adapters.resumable()"),
        ("transformers", {"masks": True}, "the collator draws random numbers"),
        ("transformers", {"ignore_data_skip": True}, "with ignore_data_skip"),
        ("transformers", {"streams": True, "max_steps": 12}, "has no length and has run out"),
    ],
)
def test_what_cannot_be_exact_is_said_beforehand_and_continues_all_the_same(jobs, framework, options, cause):
    job = jobs.alone(framework, events={6: "SIGTERM"}, **options)
    assert job.exit_codes() == [143]
    assert cause in job.output()
    job = jobs.alone(framework, **options)
    assert job.results()[0]["steps"] == 12
    assert "continuing from step 6" in job.output()


def test_a_transformers_run_is_neither_begun_again_nor_edited_silently(jobs):
    assert jobs.alone("transformers", events={2: "SIGTERM"}).exit_codes() == [143]
    for options, cause in (({"continues": False}, "=callback.checkpoint"), ({"seed": 1}, "seed: was 42, is 1")):
        job = jobs.alone("transformers", **options)
        assert job.exit_codes() == [1]
        assert cause in job.output()
    [result] = jobs.alone("transformers", {"resume": "never"}).results()
    assert_identical(result["weights"], jobs.bare("transformers")["weights"])


def test_only_the_transformers_checkpoints_that_busrun_asked_for_are_pruned(jobs, live):
    bus, job = live.client, jobs.held("transformers", {"keep": 1}, save_strategy="steps", save_steps=3)
    for _ in range(5):
        bus.step("trainer", 1)
        [snapshot] = bus.checkpoint("trainer")
    assert sorted(each.name for each in Path(snapshot.checkpoint).parent.iterdir()) == ["checkpoint-3", "checkpoint-5"]
    saved, weights = load_file(Path(snapshot.checkpoint, "model.safetensors")), bus.weights("trainer")
    assert_identical(saved, {key: weights[key] for key in saved})
    bus.resume("trainer")
    assert_identical(job.results()[0]["weights"], jobs.bare("transformers")["weights"])


def test_transformers_saves_when_asked_although_it_keeps_only_the_best(jobs):
    options = {"save_strategy": "best", "metric_for_best_model": "eval_loss", "greater_is_better": True}
    assert jobs.alone("transformers", events={8: "SIGTERM"}, **options).exit_codes() == [143]
    job = jobs.alone("transformers", **options)
    assert_identical(job.results()[0]["weights"], jobs.bare("transformers")["weights"])
    assert "continuing from step 8" in job.output()


def test_an_adapter_without_its_framework_names_the_extra():
    script = """
import sys, busrun
sys.modules.update(dict.fromkeys(["ignite", "lightning", "transformers"]))
for name in ("ignite", "lightning", "transformers"):
    try:
        getattr(busrun.adapters, name)
    except ImportError as error:
        print(str(error).split()[-1])
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["'busrun[ignite]'", "'busrun[lightning]'", "'busrun[transformers]'"]


def test_lightning_is_exact_after_the_last_batch_of_a_loader_that_keeps_its_position(jobs):
    [unbroken] = jobs.start("train_drawing", checkpoint_dir="a").results()
    assert jobs.start("train_drawing", checkpoint_dir="b", events={4: "SIGTERM"}).exit_codes() == [143]
    assert_identical(jobs.start("train_drawing", checkpoint_dir="b").results()[0], unbroken)
