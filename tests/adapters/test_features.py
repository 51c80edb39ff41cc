"""Features that know nothing of frameworks work under them."""

import contextlib
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import busrun
from tests import nursery
from tests.adapters.test_restarts import BEST
from tests.disks import Disk
from tests.faults.conftest import checkpoint_steps
from tests.support import PATIENCE, assert_identical, cli, json_lines, long

FRAMEWORKS = ["ignite", "lightning", "transformers"]
each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)
on_one_and_two_ranks = pytest.mark.parametrize("size", [0, 2])


@each_framework
@on_one_and_two_ranks
def test_abort_and_rollback_take_steps_and_sets_back(jobs, live, framework, size):
    bus, job = live.client, jobs.held(framework, {"checkpoint_every": 3, "keep": 2}, size=size)
    bus.step("trainer", 2)
    [pinned, *_] = bus.pin("trainer", "warm")
    weights = bus.weights("trainer")
    bus.set("trainer", {"lr_factor": 3})
    bus.step("trainer", 8)
    assert {(each.step, each.epoch, each.batch) for each in bus.abort("trainer")} == {(9, 2, 2)}
    assert {each.step for each in bus.rollback("trainer", 7)} == {7}
    assert {each.step for each in bus.rollback("trainer", "warm")} == {2}
    assert_identical(bus.weights("trainer"), weights)
    bus.resume("trainer")
    for result in job.results():
        assert_identical(result["weights"], jobs.bare(framework, size=size)["weights"])
    assert sorted({each.step for each in bus.metrics("trainer") if "loss" in each.values}) == list(range(1, 13))
    assert checkpoint_steps(live.path / "checkpoints" / "trainer")[0] == 2 and "exact" not in job.output()
    assert cli("export", pinned.checkpoint.removesuffix("/lightning.ckpt"), "warm.safetensors").returncode == 0
    assert_identical({key: load_file("warm.safetensors")[key] for key in weights}, weights)


@pytest.mark.parametrize("framework", ["monai", "lightning", "transformers"])
@pytest.mark.parametrize("size", [0, long(2)])
def test_a_skip_moves_the_batch_and_not_the_step_and_survives_a_kill(jobs, live, framework, size):
    bus, job = live.client, jobs.held(framework, size=size)
    bus.step("trainer", 1)
    assert {(each.step, each.epoch, each.batch) for each in bus.skip("trainer")} == {(1, 0, 4)}
    bus.step("trainer", 1)
    # Over the epoch's end.
    assert {(each.step, each.epoch, each.batch) for each in bus.skip("trainer", 2)} == {(2, 1, 2)}
    bus.step("trainer", 4)
    weights = bus.weights("trainer")
    for process in job.processes:
        process.kill()
    job.exit_codes()
    job = jobs.held(framework, size=size)
    bus.step("trainer", 6)
    assert_identical(bus.weights("trainer"), weights)
    bus.resume("trainer")
    assert {each["steps"] for each in job.results()} == {9}


@each_framework
@pytest.mark.parametrize("size", [0, long(2)])
def test_recover_makes_a_bad_step_again(jobs, framework, size):
    job = jobs.alone(framework, {"recover": True}, size=size, events={6: "nan"})
    assert_identical(job.results()[0]["weights"], jobs.bare(framework, size=size)["weights"])
    assert "recover: at step 6" in job.output() and "a passing fault" in job.output()


@pytest.mark.parametrize("framework", ["ignite", "monai", "lightning", "transformers"])
def test_trainers_are_sites(jobs, live, framework):
    for name in ("site-0", "site-1"):
        jobs.held(framework, {"name": name})
    snapshots = live.client.federate("site-*", 3, 3)
    assert [(each.step, each.state) for each in snapshots] == [(9, "interrupted")] * 2
    # An epoch's steps have 4, 4, 4 and 1 samples.
    assert [each.values["samples"] for each in live.client.metrics("federation")] == [24, 18, 18]
    # Two sites that are alike average to themselves.
    jobs.held(framework)
    live.client.step("trainer", 9)
    assert_identical(live.client.weights("site-0"), live.client.weights("trainer"))


@pytest.mark.parametrize("framework", [long("ignite"), "lightning", long("transformers")])
def test_an_empty_machine_continues_from_the_mirror(jobs, tmp_path, framework):
    mirror = {"mirror": f"file://{tmp_path}/bucket"}
    assert jobs.alone(framework, mirror, events={6: "SIGTERM"}).exit_codes() == [143]
    job = jobs.alone(framework, {**mirror, "checkpoint_dir": tmp_path / "elsewhere"})
    assert_identical(job.results()[0]["weights"], jobs.bare(framework)["weights"])
    assert "continuing from step 6" in job.output()


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_a_full_disk_holds_the_job(jobs, live, tmp_path, framework):
    with Disk(tmp_path / "disk", size="16m") as disk:
        if not disk.is_mounted:
            pytest.skip("a full disk needs the right to mount a tmpfs")
        bus, job = live.client, jobs.held(framework, {"checkpoint_dir": disk.path / "saved", "checkpoint_every": 2})
        bus.checkpoint("trainer")
        with disk.full():
            bus.resume("trainer")
            [held] = bus.wait("trainer", state="interrupted", timeout=PATIENCE)
            assert "No space left" in held.reason
        bus.resume("trainer")
        assert_identical(job.results()[0]["weights"], jobs.bare(framework)["weights"])


@pytest.mark.parametrize(
    ("framework", "options"),
    [
        ("lightning", {"saves": "output"}),
        ("transformers", {**BEST, "greater_is_better": True}),
        ("ignite", {"keeps_best": True}),
    ],
    ids=str,
)
def test_the_frameworks_best_checkpoint_comes_back_with_busruns(jobs, framework, options):
    # It is that of the first epoch.
    options |= {"worsens": True} if framework == "lightning" else {}
    assert jobs.alone(framework, events={10: "SIGTERM"}, **options).exit_codes() == [143]
    shutil.rmtree("output")
    [result], bare = jobs.alone(framework, **options).results(), jobs.bare(framework, **options)
    assert_identical(result["weights"], bare["weights"])
    assert result["extra"][:2] == bare["extra"][:2]


@each_framework
def test_another_number_of_ranks_begins_the_epoch_again(jobs, framework):
    assert jobs.alone(framework, size=2, events={6: "SIGTERM"}).exit_codes() == [143] * 2
    job = jobs.alone(framework)
    assert job.results()[0]["steps"] >= 12 and "epoch 1 starts from its beginning" in job.output()


@pytest.mark.parametrize(
    "lora", [{}, long({"use_dora": True, "modules_to_save": ["ln_f"], "target_modules": ["c_attn", "wpe"]})], ids=str
)
def test_with_lora_only_what_trains_is_saved_sent_and_exported(jobs, live, lora):
    bus, job = live.client, jobs.held("transformers", lora=lora, events={7: "SIGTERM"})
    follower = jobs.start("follow", framework="transformers", bus=live.path, lora=lora)
    bus.wait("evaluator", state="waiting")
    bus.step("trainer", 5)
    weights, [snapshot] = bus.weights("trainer"), bus.checkpoint("trainer")
    assert all("lora_" in key or "modules_to_save" in key for key in weights)
    saved = torch.load(Path(snapshot.checkpoint, "state.pt"), weights_only=True)
    assert sum(each.nbytes for each in saved["found"]["stored"] if torch.is_tensor(each)) < 10_000
    assert cli("export", "trainer", "live", "--bus", live.path).returncode == 0
    assert cli("export", snapshot.checkpoint, "saved").returncode == 0
    [loaded] = jobs.start("peft_files", lora=lora, folder="peft", export="live").results()
    assert_identical({key: loaded[key] for key in weights}, weights)
    files = [load_file(f"{folder}/adapter_model.safetensors") for folder in ("live", "saved", "peft")]
    assert_identical(files[0], files[1])
    assert_identical(files[0], files[2])
    bus.step("trainer", 1)
    assert cli("load", "trainer", "peft", "--bus", live.path).returncode == 0
    assert_identical(bus.weights("trainer"), weights)
    bus.rollback("trainer", 4)
    bus.resume("trainer")
    assert job.exit_codes() == [143]
    job = jobs.start("train", framework="transformers", attach={"bus": live.path}, lora=lora)
    assert_identical(job.results()[0]["weights"], jobs.bare("transformers", lora=lora)["weights"])
    assert_identical(follower.results()[0][1], jobs.bare("transformers", lora=lora)["weights"])
    assert "exact" not in job.output() and "otherwise" not in job.output()


def test_a_layer_of_the_base_that_has_trained_is_exported_when_it_is_frozen_again(jobs):
    [(trained, exported, restarted)] = jobs.start("train_base_layer_and_freeze").results()
    assert_identical(exported, trained)
    assert [key for key in restarted if "lora_" not in key] == ["base_model.model.transformer.ln_f.bias"]


@pytest.mark.parametrize(("layer", "is_in_checkpoints"), [("ln_f", True), ("wte", False)])
def test_a_rollback_to_before_the_base_was_unfrozen_is_exact_or_refused(jobs, live, layer, is_in_checkpoints):
    job = jobs.held("transformers", job="unfreeze_base_layer", layer=layer)
    live.client.step("trainer", 3)
    refusal = pytest.raises(busrun.BusrunError, match=r"model\.\S*wte\.weight has changed.*`busrun fork --at`")
    with contextlib.nullcontext() if is_in_checkpoints else refusal:
        live.client.rollback("trainer", 1)
    live.client.resume("trainer")
    unbroken = jobs.start("unfreeze_base_layer", framework=None, attach={"bus": False}, layer=layer)
    assert_identical(job.results()[0], unbroken.results()[0])


def test_a_layer_of_the_base_that_a_merge_has_changed_is_among_the_weights(jobs, live):
    job = jobs.held("transformers", job="merge_into_base")
    live.client.step("trainer", 2)
    given = live.client.weights("trainer")
    live.client.resume("trainer")
    [key] = [each for each in given if "lora_" not in each]
    assert key.endswith("c_attn.base_layer.weight") and given[key].equal(job.results()[0][key])


def test_sites_with_lora_average_their_adapters(jobs, live):
    for number in range(2):
        jobs.held("transformers", {"name": f"site-{number}"}, lora={}, seed=number)
    live.client.federate("site-*", 2, 3)
    assert_identical(live.client.weights("site-0"), live.client.weights("site-1"))
    assert all("lora_" in key for key in live.client.weights("federation"))


def test_a_best_file_that_discarded_steps_have_written_over_comes_back(jobs, live):
    bus, job = live.client, jobs.held("lightning", saves="output", filename="best")
    bus.step("trainer", 5)
    bus.checkpoint("trainer")
    content = Path("output/best.ckpt").read_bytes()
    bus.step("trainer", 1)
    Path("output/best.ckpt").write_bytes(b"of a later epoch")
    bus.rollback("trainer", 5)
    assert Path("output/best.ckpt").read_bytes() == content
    bus.resume("trainer")
    job.results()


def test_with_lora_a_random_head_is_kept_and_another_base_is_refused(jobs):
    head, inner = "transformer.ln_f.weight", "transformer.wpe.weight"
    assert jobs.alone("transformers", lora={}, drawn=(head, 1), events={6: "SIGTERM"}).exit_codes() == [143]
    refused = jobs.alone("transformers", lora={}, drawn=(inner, 1))
    assert refused.exit_codes() != [0] and "trained on another frozen base" in refused.output()
    [result] = jobs.alone("transformers", lora={}, drawn=(head, 2)).results()
    assert_identical(result["weights"], jobs.bare("transformers", lora={}, drawn=(head, 1))["weights"])


def test_an_export_with_pruned_ranks_loads(jobs):
    [(trained, exported)] = jobs.start("export_pruned").results()
    assert exported.equal(trained)


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_a_tuned_prompt_is_all_of_the_weights_and_its_export_loads_with_peft(jobs, kind):
    [(keys, trained, exported)] = jobs.start("export_prompt", kind=kind).results()
    assert keys == ["prompt_encoder.default.embedding.weight"]
    assert exported.equal(trained)


def test_embeddings_that_were_resized_are_exported_as_peft_does(jobs):
    [(ours, pefts)] = jobs.start("export_resized", folder="base").results()
    assert ours == pefts and any("wte" in key for key in ours)


@each_framework
def test_a_job_is_profiled_and_inspected_and_ends_with_the_same_bits(jobs, live, processes, framework):
    bus, job = live.client, jobs.held(framework, events={2: "block"})
    assert any(each["saved"] and each.get("parameters") for each in bus.inspect("trainer")[0].values())
    bus.resume("trainer")
    job.says("blocked")
    asking = processes.busrun("profile", "trainer", "-n", 6, "--json", "--bus", live.path, imported=nursery.COMMANDS)
    asking.says("waiting for trainer")
    Path("unblock").touch()
    [profile] = json_lines(asking.ends().splitlines()[-1])
    assert [part for part, seconds in profile["seconds"].items() if not seconds] == ["communication"]
    assert_identical(job.results()[0]["weights"], jobs.bare(framework, size=0)["weights"])


def test_a_key_of_lightnings_for_both_step_and_epoch_has_the_steps_values(jobs, live):
    job = jobs.start("train", framework="lightning", attach={"bus": live.path}, kind="Carrying")
    job.results()
    values = [each.values for each in live.client.metrics("trainer") if "accuracy_step" in each.values]
    assert any(each.get("accuracy_epoch", each["accuracy"]) != each["accuracy"] for each in values)
    assert all(each["accuracy"] == each["accuracy_step"] for each in values)
