"""Several launches on one bus, and workers that are not what their launcher took them for."""

import pytest

from tests.cli.test_run import write_config
from tests.support import SCRIPTS, cli, every_other, json_lines


def test_a_script_is_not_taken_for_the_trainer(live, processes, tmp_path):
    trainer = live.held_trainer()
    run = processes.busrun("run", SCRIPTS / "evaluator.py", "--bus", live.path)
    live.client.wait("evaluator", state="waiting", timeout=60)
    live.client.resume("trainer")
    trainer.ends()
    run.ends()

    (tmp_path / "broken.py").write_text("import no_such_module")
    processes.busrun("run", "broken.py", "--bus", live.path).ends(1)
    assert live.client.status("trainer")[0].state == "completed"


def test_a_host_stays_for_the_workers_of_others(processes, tmp_path):
    config = write_config(tmp_path, trainer="start_interrupted = true")
    host = processes.busrun("run", config)
    host.says("trainer: interrupted")
    guest = processes.script("trainer.py", "runs/job", attach={"name": "guest", "start_interrupted": True})
    assert cli("wait", "guest").returncode == cli("resume", "trainer").returncode == 0
    host.says("hosting the bus until the end of guest")
    assert cli("resume", "guest").returncode == 0
    guest.ends()
    host.ends()


def test_an_error_after_the_block_fails_the_run_but_the_final_weights_are_scored(processes, tmp_path):
    assert "trainer failed" in processes.busrun("run", write_config(tmp_path, out="no/such/place.pt")).ends(1)
    assert json_lines(cli("history", "evaluator", "--json").stdout)[-1]["step"] == 30


def test_an_evaluator_whose_trainer_never_comes_is_stopped(processes, tmp_path):
    output = processes.busrun("run", write_config(tmp_path, attach={"name": "resnet"})).ends(1)
    assert "stopping evaluator: evaluator follows 'trainer', but no worker is named 'trainer'" in output


@pytest.mark.parametrize("worker", every_other(["trainer", "evaluator"]))
def test_a_mistake_in_one_workers_config_stops_them_all(processes, tmp_path, worker):
    config = write_config(tmp_path, **{worker: "params.wieght = 2"}, epochs=10**6)
    assert f"job.toml: [workers.{worker}.params]: unknown param 'wieght'" in processes.busrun("run", config).ends(2)


def test_monitor_says_that_its_target_is_not_there(live, processes):
    live.held_trainer()
    processes.busrun("monitor", "trainr", "--bus", live.path).says("The workers are: trainer. Waiting for it to join.")
