"""`busrun run` through torchrun."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest
import torch

from tests.ranks import jobs
from tests.support import SCRIPTS, assert_identical, cli, is_gone, json_lines

# torchrun's store listens on every interface.
APART = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh") if os.geteuid() == 0 else ()


@pytest.mark.long
def test_a_script_of_three_ranks_is_restarted_after_a_death_and_preempted_and_ends_bit_identical(processes, ranks):
    expected = ranks(3, jobs.train).results()
    command = ("run", SCRIPTS / "ranked.py", "--ranks", 3, "--restarts", 1, "--", "$$HOME ${local_rank}")
    settings = {"checkpoint_every": 2, "events": [(1, 6, "SIGKILL")], "blocks_in": 9}
    run = processes.busrun(*command, prefix=APART, SETTINGS=json.dumps(settings))
    run.says("trainer failed: rank 1 ")
    run.says("blocked")
    descendants = psutil.Process(run.pid).children(recursive=True)
    run.send_signal(signal.SIGUSR1)
    Path("unblock").touch()
    output = run.ends(128 + signal.SIGUSR1)
    assert "restart 1 of 1" in output and "it got SIGUSR1, and stops at step" in output
    assert "rank 2 has the arguments ['$$HOME ${local_rank}']" in output
    assert "ChildFailedError" not in output
    assert len(descendants) == 5 and all(is_gone(each.pid) for each in descendants)

    processes.busrun(*command, prefix=APART, SETTINGS=json.dumps(settings)).ends()
    for rank in range(3):
        assert_identical(torch.load(f"result-{rank}.pt")["weights"], expected[rank]["weights"])
    records = json_lines(cli("history", "--json").stdout)
    assert [(each["step"], each["rank"]) for each in records] == [
        (step, rank) for step in range(1, 13) for rank in range(3)
    ]


@pytest.mark.long
def test_a_configs_class_makes_its_own_process_group(processes):
    Path("job.py").write_text(
        "import torch, busrun\n"
        "class Job(busrun.Trainer):\n"
        "    def build_model(self): return torch.nn.Linear(2, 2)\n"
        "    def build_optimizer(self): return torch.optim.SGD(self.model.parameters(), lr=0.1)\n"
        "    def build_data(self): return {'x': torch.ones(8, 2), 'y': torch.ones(8, 2)}\n"
        "    def on_forward(self): self.loss = self.model(self.batch['x']).sum()\n"
    )
    Path("job.toml").write_text(
        "[workers.trainer]\njob = 'job:Job'\nranks = 2\nsettings = {max_epochs = 2, batch_size = 2}"
    )
    assert "trainer: completed at step 4" in processes.busrun("run", "job.toml", prefix=APART).ends()
    assert "--set workers.trainer.ranks=3" in cli("run", "job.toml", "--ranks", 3).stderr
