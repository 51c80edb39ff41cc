"""Lightning's own file, and what is particular to one framework."""

import subprocess
import sys
from pathlib import Path

import torch

from tests.support import assert_identical


def test_lightning_continues_from_the_snapshots_checkpoint_with_or_without_busrun(jobs, live):
    job = jobs.held("lightning")
    live.client.step("trainer", 2)
    earlier = live.client.checkpoint("trainer")[0].checkpoint
    live.client.step("trainer", 4)
    weights, [snapshot] = live.client.weights("trainer"), live.client.terminate("trainer")
    job.results()
    assert_identical(torch.load(snapshot.checkpoint, weights_only=True)["state_dict"], weights)
    assert jobs.start("train", framework="lightning", ckpt_path=snapshot.checkpoint).results()[0]["steps"] == 12
    job = jobs.start("train", framework="lightning", attach={"bus": live.path, "resume": "always"}, ckpt_path=earlier)
    assert_identical(job.results()[0]["weights"], jobs.bare("lightning")["weights"])
    assert "continuing from step 2" in job.output() and live.steps() == list(range(1, 13))


def test_a_completed_lightning_run_has_what_its_closing_hooks_did_once(jobs):
    for _ in range(2):
        [result] = jobs.alone("lightning", kind="Staged").results()
        assert_identical(result["weights"], jobs.bare("lightning", kind="Staged")["weights"])


def test_an_epoch_that_is_added_to_a_lightning_run_is_opened_once(jobs):
    jobs.alone("lightning", epochs=1, kind="Staged").results()
    [result] = jobs.alone("lightning", kind="Staged").results()
    assert_identical(result["weights"], jobs.bare("lightning", kind="Staged")["weights"])


def test_a_damaged_lightning_checkpoint_gives_way_to_the_one_before(jobs):
    assert jobs.alone("lightning", {"checkpoint_every": 5}, events={6: "SIGTERM"}).exit_codes() == [143]
    [newest] = jobs.directory.glob("*-step-6/lightning.ckpt")
    newest.write_bytes(newest.read_bytes()[:-1])
    job = jobs.alone("lightning")
    assert_identical(job.results()[0]["weights"], jobs.bare("lightning")["weights"])
    assert "continuing from step 5" in job.output()


def test_lightnings_load_hooks_get_ordinary_hyperparameters_and_no_code_runs_from_its_file(jobs):
    assert jobs.alone("lightning", events={2: "SIGINT"}, toucher_from=6).exit_codes() == [130]
    job = jobs.alone("lightning", events={6: "SIGTERM"}, toucher_from=6)
    assert job.exit_codes() == [143], job.output()
    assert "continuing from step 2" in job.output() and "the hook gets Settings" in job.output()
    job = jobs.alone("lightning", toucher_from=6)
    assert_identical(job.results()[0]["weights"], jobs.bare("lightning")["weights"])
    assert "lightning.ckpt names posix.system" in job.output() and "add_safe_globals" in job.output()
    assert not Path("ran").exists()


def test_a_transformers_run_is_not_edited_silently(jobs):
    assert jobs.alone("transformers", events={2: "SIGTERM"}).exit_codes() == [143]
    job = jobs.alone("transformers", seed=1)
    assert job.exit_codes() == [1] and "seed: was 42, is 1" in job.output()
    [result] = jobs.alone("transformers", {"resume": "never"}).results()
    assert_identical(result["weights"], jobs.bare("transformers")["weights"])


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
