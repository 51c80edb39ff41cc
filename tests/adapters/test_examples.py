import pytest
from safetensors.torch import load_file

import busrun
from tests.support import assert_identical, cli, write_examples


@pytest.mark.parametrize("framework", ["ignite", "monai", "lightning", "transformers"])
def test_the_manuals_diff_puts_the_job_on_the_bus(jobs, live, tmp_path, framework):
    write_examples(tmp_path)
    jobs.start("run_example", script=f"with_{framework}.py", bus=live.path).results()
    assert [(each.state, each.step) for each in live.client.status()] == [("completed", 6)]
    assert [each.step for each in live.client.metrics() if "loss" in each.values] == [1, 2, 3, 4, 5, 6]
    if framework == "ignite":
        jobs.start("run_example", script="score_with_ignite.py", bus=live.path).results()
        assert [(each.step, list(each.values)) for each in live.client.metrics("evaluator")] == [(6, ["accuracy"])]


@pytest.mark.long
def test_the_lora_example_is_paused_retuned_rolled_back_killed_and_finished(jobs, live):
    jobs.start("save_pretrained", folder="base").results()
    unbroken = jobs.start("run_lora_example", bus=live.path, worker="unbroken")
    bus, job = live.client, jobs.start("run_lora_example", bus=live.path, worker="trainer")
    bus.wait("trainer", step=2)
    [held] = bus.interrupt("trainer")
    bus.set("trainer", {"lr": 0.5})
    bus.step("trainer", 5)
    bus.rollback("trainer", held.step - 1)
    bus.step("trainer", 3)
    bus.checkpoint("trainer")
    job.processes[0].kill()
    job.exit_codes()
    job = jobs.start("run_lora_example", bus=live.path, worker="trainer")
    job.results(), unbroken.results()
    assert f"continuing from step {held.step + 2}" in job.output() and "exact" not in job.output()
    for name in ("trainer", "unbroken"):
        assert cli("export", name, name, "--bus", live.path).returncode == 0
    assert_identical(*(load_file(f"{name}/adapter_model.safetensors") for name in ("trainer", "unbroken")))


@pytest.mark.long
@pytest.mark.parametrize("trainer", ["DPO", "GRPO"])
def test_trls_other_trainers_resume_exactly_and_refuse_a_skip_that_would_do_nothing(jobs, live, trainer):
    jobs.start("save_pretrained", folder="base").results()
    [expected] = jobs.start("train_with_trl", framework=trainer, attach=None).results()
    first = jobs.held(trainer, job="train_with_trl", events={3: "SIGTERM"})
    if trainer == "GRPO":
        with pytest.raises(busrun.BusrunError, match="skip"):
            live.client.skip("trainer")
    live.client.resume("trainer")
    assert first.exit_codes() == [143]
    second = jobs.start("train_with_trl", framework=trainer, attach={"bus": live.path})
    assert_identical(second.results()[0], expected)
    assert "continuing from step 3" in second.output() and "exact" not in first.output() + second.output()
