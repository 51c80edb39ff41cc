"""`fork` of a framework's job, which starts its script again and so imports the framework each time."""

import textwrap
from pathlib import Path

import pytest

from tests.support import assert_identical

pytestmark = [pytest.mark.long, pytest.mark.timeout(400)]

START = """
import torch
import busrun.adapters
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
optimizer, points = torch.optim.Adam(model.parameters(), 0.01), torch.randn(16, 3)
loader = torch.utils.data.DataLoader(points, 4, shuffle=True)
"""
ON_TWO_RANKS = """
import os
torch.distributed.init_process_group("gloo")
LIGHTNINGS, sums = {"accelerator": "cpu", "devices": 2, "strategy": "ddp"}, []
def fail(*_):
    assert not (stage == 2 and os.path.exists("fail"))
model.register_forward_pre_hook(fail)
for stage in range(3):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
"""
AFTER_A_STAGE = """
    sums.append(model[0].weight.sum().item())
    assert "best" not in dir() or torch.distributed.get_rank() or best.last_checkpoint.exists()
if torch.distributed.get_rank() == 0:
    print(sums, file=open(f"sums-{os.environ.get('BUSRUN_NAME', 'trainer')}", "w"))
"""
SCRIPTS = {
    "ignite": """
import busrun.adapters.ignite
from ignite.engine import Engine, Events
from ignite.handlers import ModelCheckpoint
def step(engine, batch):
    optimizer.zero_grad()
    (loss := model(batch).square().mean()).backward()
    optimizer.step()
    return loss.item()
engine = Engine(step)
best = ModelCheckpoint("output", score_function=lambda each: each.state.epoch, require_empty=False)
engine.add_event_handler(Events.EPOCH_COMPLETED, best, {"model": model})
busrun.adapters.ignite.attach(engine)
engine.run(loader, max_epochs=3)
""",
    "lightning": """
import busrun.adapters.lightning, lightning
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model
    def training_step(self, batch):
        return self.model(batch).square().mean()
    def configure_optimizers(self):
        return optimizer
callbacks = [lightning.pytorch.callbacks.ModelCheckpoint("output"), busrun.adapters.lightning.Callback()]
lightning.Trainer(accelerator="cpu", max_epochs=3, logger=False, callbacks=callbacks).fit(Module(), loader)
""",
    "transformers": """
import busrun.adapters.transformers
from transformers import Trainer, TrainingArguments
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = model
    def forward(self, inputs):
        return {"loss": self.model(inputs).square().mean()}
arguments = TrainingArguments("output", num_train_epochs=3, per_device_train_batch_size=4, use_cpu=True)
data, callbacks = [{"inputs": each} for each in points], [busrun.adapters.transformers.Callback()]
Trainer(Model(), arguments, train_dataset=data, callbacks=callbacks).train()
""",
}


@pytest.mark.parametrize("framework", SCRIPTS)
def test_a_fork_with_no_changes_ends_as_its_source_and_leaves_its_files_alone(live, processes, framework):
    def files():
        return {each: each.stat().st_mtime_ns for each in Path("output").rglob("*")}

    Path("train.py").write_text(START + SCRIPTS[framework])
    assert processes.start("train.py", BUSRUN_BUS=live.path).wait(150) == 0
    before = files()
    assert processes.start("-m", "busrun", "fork", "trainer", "twin", "--at", 6, "--bus", live.path).wait(150) == 0
    assert_identical(live.client.weights("twin"), live.client.weights("trainer"))
    assert before and files() == before
    assert any(Path("output-twin").iterdir())


@pytest.mark.parametrize("framework", SCRIPTS)
def test_a_fork_of_a_later_stage_on_two_ranks_has_what_the_earlier_one_left(live, processes, framework):
    stage = SCRIPTS[framework].replace('"output"', 'f"output{stage}"').replace('accelerator="cpu"', "**LIGHTNINGS")
    Path("train.py").write_text(START + ON_TWO_RANKS + textwrap.indent(stage, "    ") + AFTER_A_STAGE)
    assert processes.start("-m", "busrun", "run", "train.py", "--ranks", 2, "--bus", live.path).wait(190) == 0
    Path("fail").touch()
    fork = processes.start("-m", "busrun", "fork", "trainer-stage2", "twin", "--at", 3, "--bus", live.path)
    assert fork.wait(190) == 1
    assert "twin-stage2 failed" in fork.output
    Path("fail").unlink()
    fork = processes.start("-m", "busrun", "fork", "trainer-stage2", "twin", "--at", 3, "--bus", live.path)
    assert fork.wait(190) == 0
    stands = {each.worker: (each.state, each.world_size) for each in live.client.status()}
    workers = ["trainer", "trainer-stage2", "trainer-stage3", "twin", "twin-stage2"]
    assert stands == dict.fromkeys(workers, ("completed", 2))
    assert_identical(live.client.weights("twin"), live.client.weights("trainer-stage2"))
    assert_identical(live.client.weights("twin-stage2"), live.client.weights("trainer-stage3"))
    assert Path("sums-twin").read_text() == Path("sums-trainer").read_text()


def fork(processes, live, *arguments):
    return processes.start("-m", "busrun", "fork", *arguments, "--bus", live.path)


def test_a_job_that_finds_its_batch_size_goes_on_with_that_and_is_forked_and_verified(live, processes):
    script = SCRIPTS["transformers"].replace("size=4,", "size=5, auto_find_batch_size=True,")
    failing = """        self.steps = getattr(self, "steps", 0) + 1
        if self.steps == 3 and len(inputs) > 4 and "ROOMY" not in os.environ: raise RuntimeError("CUDA out of memory.")
        if self.steps == 8 and "STOP" in os.environ: os.kill(os.getpid(), 15)
        return {"""
    Path("train.py").write_text(f"import os{START}{script.replace('        return {', failing)}")
    assert processes.start("train.py", BUSRUN_BUS=live.path, STOP=1).wait(150) == 143
    again = processes.start("train.py", BUSRUN_BUS=live.path, ROOMY=1)
    assert again.wait(150) == 0 and "continuing from step 5" in again.output
    assert fork(processes, live, "trainer-stage2", "twin", "--at", 6).wait(150) == 0
    assert_identical(live.client.weights("twin"), live.client.weights("trainer-stage2"))
    assert (verify := processes.start("-m", "busrun", "verify", "train.py")).wait(300) == 0, verify.output


def test_a_fork_of_lightnings_chooses_its_best_among_its_own_files(live, processes):
    script = SCRIPTS["lightning"].replace('"output")', '"output", monitor="score", save_top_k=2)')
    logging = 'self.log("score", [5, 3, 4 if "BUSRUN_NAME" in __import__("os").environ else 1][self.current_epoch])'
    script = script.replace("        return self.model(batch)", f"        {logging}\n        return self.model(batch)")
    Path("train.py").write_text(f"{START}{script}print(callbacks[0].best_model_path, file=open('best', 'w'))")
    assert processes.start("train.py", BUSRUN_BUS=live.path).wait(150) == 0
    assert fork(processes, live, "trainer", "twin", "--at", 8).wait(150) == 0
    best = Path(Path("best").read_text().strip())
    assert (best.parent.name, best.name, best.exists()) == ("output-twin", "epoch=1-step=8.ckpt", True)


@pytest.mark.parametrize(("folder", "is_refused"), [("arguments.output_dir", False), ("f'output{stage}'", True)])
def test_a_forks_later_stage_does_not_resume_from_its_sources_files(live, processes, folder, is_refused):
    stage = SCRIPTS["transformers"].replace('"output"', 'f"output{stage}"')
    stage = stage.replace(".train()", f".train(transformers.trainer_utils.get_last_checkpoint({folder}))")
    Path("train.py").write_text(f"{START}import transformers\nfor stage in (1, 2):{textwrap.indent(stage, '    ')}")
    assert processes.start("train.py", BUSRUN_BUS=live.path).wait(150) == 0
    twin = fork(processes, live, "trainer", "twin", "lr=0.1", "--at", 2)
    assert (twin.wait(150) != 0, "which is not the fork's" in twin.output) == (is_refused, is_refused)
    if not is_refused:
        ends = [live.client.weights(each)["model.0.weight"] for each in ("trainer-stage2", "twin-stage2")]
        assert not ends[0].equal(ends[1])


def test_a_fork_gets_the_last_file_that_an_earlier_stage_had_ended_with(live, processes):
    stage = SCRIPTS["ignite"].replace("score_function=lambda each: each.state.epoch, ", "")
    stage += 'assert torch.load(best.last_checkpoint)["0.weight"].equal(model[0].weight)\n'
    Path("train.py").write_text(f"{START}for stage in (1, 2):{textwrap.indent(stage, '    ')}")
    assert processes.start("train.py", BUSRUN_BUS=live.path).wait(150) == 0
    twin = fork(processes, live, "trainer-stage2", "twin", "--at", 2)
    assert twin.wait(150) == 0, twin.output
