"""Features that know nothing of frameworks work under them."""

from pathlib import Path

import pytest

import busrun
from tests.faults.conftest import checkpoint_steps
from tests.support import cli, json_lines

SCRIPT = """
import sys, lightning, torch
import busrun.adapters.lightning

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers, self.seen = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(2, 1)), 0

    def training_step(self, batch):
        self.seen += 1
        return self.layers(batch).sum() / (self.seen if sys.argv[1] == "forgets" else 1)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

loader = torch.utils.data.DataLoader(torch.arange(200.0).view(100, 2), 2, shuffle=True)
callbacks = [busrun.adapters.lightning.Callback()]
trainer = lightning.Trainer(max_epochs=50, val_check_interval=20, logger=False, callbacks=callbacks)
trainer.fit(Net(), busrun.adapters.resumable(loader))
"""


@pytest.mark.parametrize(("kind", "verdict"), [("sound", (0, 17, [])), ("forgets", (1, 9, ["state['model']"]))])
def test_verify_takes_a_lightning_job(tmp_path, kind, verdict):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = cli("verify", "train.py", "--json", "--", kind)
    [found] = json_lines(done.stdout)
    assert (done.returncode, found["step"], found["differing"][:1]) == verdict
    assert [each.name for each in tmp_path.iterdir()] == ["train.py"]


@pytest.mark.parametrize("framework", ["ignite", "lightning"])
def test_a_pin_is_not_pruned(jobs, live, framework):
    bus, _ = live.client, jobs.held(framework, {"keep": 1})
    bus.step("trainer", 2)
    [pinned] = bus.pin("trainer", "warm")
    bus.resume("trainer")
    bus.wait("trainer", state="completed")
    assert checkpoint_steps(live.path / "checkpoints" / "trainer") == [2, 12]
    assert Path(pinned.checkpoint).exists()


@pytest.mark.parametrize("framework", ["ignite", "transformers"])
def test_verify_refuses_a_job_whose_epochs_it_cannot_cut(jobs, framework):
    job = jobs.start("train_probed", framework=framework)
    assert job.exit_codes() != [0] and "busrun verify takes a loop" in job.output()


def test_a_transformers_job_refuses_a_pin_that_its_trainer_could_delete(jobs, live):
    jobs.held("transformers")
    with pytest.raises(busrun.BusrunError, match="does not take 'pin'"):
        live.client.pin("trainer", "warm")
