"""With the one line and the job's own loader, a restart ends with the bits of the job without busrun."""

import collections
import shutil
from pathlib import Path

import pytest
import torch

from tests.support import assert_identical, long

BEST = {"save_strategy": "epoch", "load_best_model_at_end": True, "metric_for_best_model": "loss"}
CASES = [
    ("ignite", {"data": "persistent", "saves": True}),
    ("ignite", {"data": "stream"}),
    ("ignite", {"data": "longer", "epoch_length": 7}),
    ("ignite", {"data": "changing"}),
    ("ignite", {"cuts_epoch_at": 4, "data": "workers", "names_state": True}),
    long("ignite", {"data": "resumable"}),
    long("ignite", {"scales": True}),
    long("ignite", {"data": "endless", "epoch_length": 7}),
    long("ignite", {"kind": "DeterministicEngine"}),
    long("monai", {"is_threaded": True}),
    ("lightning", {"kind": "Carrying", "data": "several", "saves": True, "averages": "ema"}),
    ("lightning", {"kind": "Staged", "data": "persistent"}),
    ("lightning", {"data": "stream", "val_check_interval": 4}),
    ("lightning", {"data": "rival", "limit_train_batches": 10}),
    ("lightning", {"data": "resumable"}),
    long("lightning", {"kind": "Carrying", "data": "workers", "averages": "swa", "epochs": 4}),
    ("lightning", {"averages": "pruning", "epochs": 4}),
    long("lightning", {"kind": "Adversarial"}),
    long("lightning", {"scales": True}),
    long("lightning", {"kind": "Reloading", "data": "own", "reload_dataloaders_every_n_epochs": 1}),
    long("lightning", {"kind": "Reloading", "data": "own", "reload_dataloaders_every_n_epochs": 2}),
    long("lightning", {"kind": "Growing", "data": "own", "reload_dataloaders_every_n_epochs": 1}),
    ("lightning", {"kind": "Growing", "data": "own", "reload_dataloaders_every_n_epochs": 2, "epochs": 4}),
    long("lightning", {"patience": 3, "epochs": 9, "min_epochs": 1}),
    ("transformers", {"dataloader_num_workers": 2, "dataloader_persistent_workers": True, "logging_steps": 5}),
    ("transformers", {"streams": True, "max_steps": 12}),
    ("transformers", {"streams": "buffered", "max_steps": 12}),
    ("transformers", {**BEST, "greater_is_better": True, "save_total_limit": 1, "patience": 3, "epochs": 9}),
    long("transformers", {"dataloader_num_workers": 1, "save_only_model": True, "ignore_data_skip": True}),
    long("transformers", {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss"}),
]


def assert_as_bare(job, bare):
    [result] = job.results()
    assert_identical(result["weights"], bare["weights"])
    assert (result["steps"], result["extra"]) == (bare["steps"], bare["extra"])
    assert "exact" not in job.output() and "otherwise" not in job.output(), job.output()


@pytest.mark.parametrize(("framework", "options"), CASES, ids=str)
def test_preemptions_and_a_kill_change_nothing(jobs, framework, options):
    for step, event, code in ((2, "SIGTERM", 143), (4, "SIGTERM", 143), (9, "SIGKILL", -9)):
        job = jobs.alone(framework, {"checkpoint_every": 7}, events={step: event}, **options)
        assert job.exit_codes() == [code], job.output()
        assert "exact" not in job.output(), job.output()
    job = jobs.alone(framework, **options)
    assert_as_bare(job, jobs.bare(framework, **options))
    assert "continuing from step" in job.output()


@pytest.mark.parametrize(("framework", "options"), [long(*getattr(each, "values", each)) for each in CASES], ids=str)
def test_nor_does_going_back(jobs, live, framework, options):
    bus, job = live.client, jobs.held(framework, {"checkpoint_every": 3, "keep": 9}, **options)
    for steps, to in ((7, 3), (2, 0), (10, 6), (3, 4)):
        bus.step("trainer", steps)
        assert "does not match" not in bus.rollback("trainer", to)[0].reason
    bus.resume("trainer")
    [result], bare = job.results(), jobs.bare(framework, **options)
    assert_identical(result["weights"], bare["weights"])
    assert result["extra"] == bare["extra"] and "exact" not in job.output()


@pytest.mark.parametrize(
    ("framework", "options"),
    [
        ("ignite", {"data": "workers"}),
        ("lightning", {"data": "workers"}),
        ("transformers", {}),
    ],
    ids=str,
)
def test_consumed_samples_are_not_loaded_again(jobs, framework, options):
    options = {**options, "log": "loads", "epochs": 1}
    assert jobs.alone(framework, events={2: "SIGTERM"}, **options).exit_codes() == [143]
    Path("loads").unlink()
    jobs.alone(framework, **options).results()
    loads = collections.Counter(Path("loads").read_text().split())
    # Accelerate has one batch in hand.
    assert set(loads.values()) == {1} and len(loads) == 13 - 8 - 2 * (framework == "transformers")


@pytest.mark.parametrize(
    ("framework", "options"),
    [
        ("lightning", {"saves": "own", "ckpt_path": "last"}),
        ("transformers", {"save_strategy": "steps", "save_steps": 3, "resumes": "last"}),
    ],
    ids=str,
)
def test_a_script_that_resumes_from_its_frameworks_later_checkpoint_gets_busruns(jobs, framework, options):
    assert jobs.alone(framework, events={7: "SIGKILL"}, **options).exit_codes() == [-9]
    job = jobs.alone(framework, **options)
    [result] = job.results()
    assert "this run's own checkpoint takes its place" in job.output()
    bare = jobs.bare(framework, **options)
    assert_identical(result["weights"], bare["weights"])
    assert result["extra"] == bare["extra"]


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_a_run_that_begins_at_its_frameworks_checkpoint_goes_on_as_it_would_without_busrun(jobs, framework):
    if framework == "lightning":
        jobs.start("train", framework=framework, saves="own", epochs=1).results()
        options = {"ckpt_path": "own/last.ckpt"}
    else:
        jobs.start("train", framework=framework, save_strategy="steps", save_steps=5, output="own").results()
        options = {"resumes": "own/checkpoint-5"}
    for step, event, code in ((6, "SIGKILL", -9), (6, "SIGTERM", 143)):
        job = jobs.alone(framework, events={step: event}, **options)
        assert job.exit_codes() == [code], job.output()
    assert_as_bare(jobs.alone(framework, **options), jobs.start("train", framework=framework, **options).results()[0])


@pytest.mark.parametrize("framework", ["ignite", "lightning", "transformers"])
@pytest.mark.parametrize("has_own_bus", [False, long(True)])
def test_each_fold_is_trained_and_a_restart_finds_the_right_one(jobs, framework, has_own_bus):
    def folds(attach, **events):
        events = {int(key[-1]): each for key, each in events.items()}
        return jobs.start("train_folds", framework=framework, attach=attach, events=events, own_bus=has_own_bus)

    attach = {} if has_own_bus else {"checkpoint_dir": jobs.directory}
    assert folds(attach, fold1={6: "SIGTERM"}).exit_codes() == [143]
    assert folds(attach, fold2={3: "SIGTERM"}).exit_codes() == [143]
    job, [bare] = folds(attach), folds(None).results()
    for result, unbroken in zip(job.results()[0], bare, strict=True):
        assert_identical(result["weights"], unbroken["weights"])
    assert "this stage had ended at step 12" in job.output() and "continuing from step 3" in job.output()
    if has_own_bus:
        assert sorted(each.name for each in Path("runs").glob("*/checkpoints/*")) == ["trainer", "trainer-stage2"]


@pytest.mark.parametrize("has_own_bus", [False, long(True)])
def test_a_script_that_passes_over_finished_folds_goes_on_in_the_right_one(jobs, has_own_bus):
    def folds(attach, events):
        return jobs.start("train_missing_folds", framework="ignite", attach=attach, events=events, own_bus=has_own_bus)

    [bare] = folds(None, {}).results()
    for each in Path().glob("fold?"):
        each.unlink()
    attach = {} if has_own_bus else {"checkpoint_dir": jobs.directory}
    assert folds(attach, {2: {3: "SIGTERM"}}).exit_codes() == [143]
    job = folds(attach, {3: {5: "SIGTERM"}})
    assert job.exit_codes() == [143] and "continuing from step 3" in job.output()
    job = folds(attach, {})
    for weights, unbroken in zip(job.results()[0], bare, strict=True):
        assert_identical(weights, unbroken)
    assert "continuing from step 5" in job.output()


def test_a_later_stage_starts_over_with_the_one_before_it(jobs):
    def folds(events, **attach):
        attach = {"checkpoint_dir": jobs.directory, **attach}
        return jobs.start("train_folds", framework="ignite", attach=attach, events=events)

    folds({}).results()
    assert folds({1: {3: "SIGTERM"}}, resume="never").exit_codes() == [143]
    job = folds({})
    job.results()
    assert "starting over" in job.output() and "had ended" not in job.output()


@pytest.mark.parametrize(
    "options",
    [{"save_strategy": "epoch", "resumes": "last", "second": {"output": "second"}}, BEST],
    ids=["each resumes by itself", "one folder for their best"],
)
def test_folds_with_the_trainers_own_checkpoints_end_as_they_would_have(jobs, options):
    def folds(attach, events):
        return jobs.start("train_folds", framework="transformers", attach=attach, events=events, **options)

    [bare] = folds(None, {}).results()
    for folder in ("output", "second"):
        shutil.rmtree(folder, ignore_errors=True)
    assert folds({"checkpoint_dir": jobs.directory}, {2: {10: "SIGTERM"}}).exit_codes() == [143]
    for result, unbroken in zip(folds({"checkpoint_dir": jobs.directory}, {}).results()[0], bare, strict=True):
        assert_identical(result["weights"], unbroken["weights"])
        # Of the file that the script is told is the best.
        assert result["extra"][-1] == unbroken["extra"][-1]


def test_a_scheduler_that_a_callback_has_made_late_is_made_again(jobs):
    options = {"averages": "swa", "epochs": 4}
    assert jobs.alone("lightning", events={14: "SIGTERM"}, **options).exit_codes() == [143]
    assert_as_bare(jobs.alone("lightning", **options), jobs.bare("lightning", **options))


def test_a_stream_that_transformers_replays_on_two_ranks_has_its_buffer(jobs):
    options = {"streams": "buffered", "max_steps": 12, "size": 2}
    assert jobs.alone("transformers", events={7: "SIGTERM"}, **options).exit_codes() == [143, 143]
    bare = jobs.bare("transformers", **options)
    for result in jobs.alone("transformers", **options).results():
        assert_identical(result["weights"], bare["weights"])


@pytest.mark.parametrize(
    ("framework", "options"), [long("ignite", {"shards": True}), long("lightning", {"kind": "Sharded"})], ids=str
)
def test_a_model_that_is_sharded_over_two_ranks_resumes(jobs, framework, options):
    assert jobs.alone(framework, events={7: "SIGTERM"}, size=2, **options).exit_codes() == [143, 143]
    job, bare = jobs.alone(framework, size=2, **options), jobs.bare(framework, size=2, **options)
    for result in job.results():
        assert_identical(result["weights"], bare["weights"])
    assert "continuing from step" in job.output() and list(jobs.directory.glob("*/shards"))


@pytest.mark.parametrize("is_taken", [False, True])
def test_lightning_takes_the_names_of_discarded_steps_files_again_and_not_another_jobs(jobs, is_taken):
    Path("best").mkdir()
    if is_taken:
        Path("best/best.ckpt").write_text("another job's")
    options = {"saves": "best", "filename": "best"}
    assert jobs.alone("lightning", events={10: "SIGKILL"}, **options).exit_codes() == [-9]
    jobs.alone("lightning", **options).results()
    steps = {each.name: torch.load(each)["global_step"] for each in Path("best").iterdir() if each.stat().st_size > 99}
    assert steps.keys() == {"last.ckpt", "best-v1.ckpt" if is_taken else "best.ckpt"} and steps["last.ckpt"] == 12
    assert not is_taken or Path("best/best.ckpt").read_text() == "another job's"


def test_ignites_saver_still_refuses_another_runs_files(jobs):
    Path("saved").mkdir()
    Path("saved/model_1.pt").touch()
    for _ in range(2):
        job = jobs.alone("ignite", saves=True)
        assert job.exit_codes() == [1] and "already present" in job.output()
