"""`fork`, of scripts in real processes."""

import contextlib
import shutil
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

import busrun
from tests import nursery
from tests.support import PATIENCE, assert_identical, cli, eventually, is_gone, json_lines, long

SCRIPT = """
import os, sys, time
from types import SimpleNamespace

import torch

import busrun

sys.modules["torch._dynamo"] = torch._dynamo = SimpleNamespace(disable=lambda f, *_, **__: f, graph_break=lambda: None)
torch.manual_seed(int(os.environ["MAX_TOKENS"]))
model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
loader = torch.utils.data.DataLoader(torch.randn(20, 3), 4, shuffle=True)
busrun.configure(checkpoint_every=4, keep=9, start_interrupted="BUSRUN_BUS" in os.environ)
for epoch in busrun.epochs(int(sys.argv[1])):
    for inputs in busrun.batches(loader):
        optimizer.zero_grad()
        (loss := model(inputs).square().mean()).backward()
        optimizer.step()
        busrun.log(loss=loss)
    scheduler.step()
torch.save(model.state_dict(), os.environ.get("BUSRUN_NAME", "trainer") + ".pt")
assert os.environ.get("MY_TOKEN") or "BUSRUN_NAME" in os.environ
"""


@pytest.fixture
def script(processes, tmp_path):
    (path := tmp_path / "train.py").write_text(SCRIPT)
    yield lambda **env: processes.start(path, 4, imported=nursery.WITH_TORCH, MAX_TOKENS=3, MY_TOKEN="hush", **env)
    for launcher in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if "detached_fork" in str(launcher.cmdline()):
                launcher.terminate()


def files_in(folder):
    return {each: each.read_bytes() for each in folder.rglob("*") if each.is_file() and "lock" not in each.name}


def test_a_fork_is_what_its_source_would_have_been_with_those_values(live, script, history):
    bus, source, saved = live.client, script(BUSRUN_BUS=live.path), live.path / "checkpoints"
    live.joined(source, "trainer", "interrupted")
    bus.step("trainer", 5)
    bus.set("trainer", {"lr_factor": 2})
    bus.step("trainer", 9)
    bus.set("trainer", {"eps": 0.1})
    eventually(lambda: bus.status("trainer")[0].checkpoint.endswith("step-12"))
    before = files_in(saved / "trainer")
    assert not any(b"hush" in each for each in before.values())
    for arguments, why in (((99,), "only to step 14"), (("x",), "no pins")):
        with pytest.raises(busrun.BusrunError, match=why):
            bus.fork("trainer", "gentle", *arguments)
    with pytest.raises(busrun.BusrunError, match="lr takes a number"):
        bus.fork("trainer", "gentle", 6, {"lr": "low"}, timeout=PATIENCE)
    [fork] = bus.fork("trainer", "gentle", 6, {"lr": 0.001}, timeout=PATIENCE)
    assert (fork.parent.source, fork.parent.step) == ("trainer", 6)
    bus.wait("gentle", state="completed", timeout=PATIENCE)
    with pytest.raises(busrun.BusrunError, match="the name gentle is taken"):
        bus.fork("trainer", "gentle", 6, {"lr": 0.001})
    assert files_in(saved / "trainer") == before
    assert next((saved / "gentle").glob("*-step-4/state.pt")).stat().st_nlink == 2
    bus.rollback("trainer", 6)
    bus.set("trainer", {"lr": 0.001})
    bus.resume("trainer")
    source.ends()
    eventually(lambda: is_gone(fork.pid))
    assert_identical(torch.load("gentle.pt"), torch.load("trainer.pt"))
    assert history("gentle") == history() and len(history()) == 20


def test_a_fork_has_the_best_weights_by_its_sources_evaluator(live):
    rule = {"metric": "steps_in_weights", "mode": "max", "evaluator": "evaluator"}
    bus, attach = live.client, {"early_stopping": rule, "checkpoint_every": None}
    live.evaluator(attach={"every": 4, "score": "all"})
    bus.wait("evaluator", state="waiting", timeout=PATIENCE)
    live.held_trainer(attach=attach, epochs=2)
    bus.step("trainer", 13)
    eventually(lambda: (best := bus.status("trainer")[0].best) and best.step == 12)
    with pytest.warns(UserWarning, match="^the fork other: early stopping") as said:
        bus.fork("trainer", "other", 10, timeout=PATIENCE)
    assert any("follows the source and not this fork" in str(each.message) for each in said)
    [ended] = bus.wait("other", state="completed", timeout=PATIENCE)
    assert ended.best.step == 8 and load_file(Path(ended.best.path, "model.safetensors"))["steps"] == 8


def test_a_fork_that_is_live_keeps_its_name(live):
    bus = live.client
    live.held_trainer(epochs=10**6)
    bus.step("trainer", 2)
    [fork] = bus.fork("trainer", "other", 1, timeout=PATIENCE)
    try:
        with pytest.raises(busrun.BusrunError, match="the name other is taken"):
            bus.fork("trainer", "other", 1, timeout=PATIENCE)
    finally:
        bus.terminate("other", timeout=PATIENCE)
    eventually(lambda: is_gone(fork.pid))


def test_a_finished_run_of_plain_python_is_forked_with_no_coordinator_unless_its_script_has_changed(script, processes):
    script().ends()
    record = Path("runs/train/run.json").read_bytes()
    shutil.move("train.py", "aside.py")
    assert "train.py is gone" in cli("fork", "trainer", "same").stderr
    Path("train.py").write_text(SCRIPT + "# edited")
    assert "train.py has changed" in cli("fork", "trainer", "same").stderr
    assert [each.name for each in Path("runs/train/checkpoints").iterdir()] == ["trainer"]
    shutil.move("aside.py", "train.py")
    output = processes.busrun("fork", "trainer", "same", "--at", 10).ends()
    assert "does not match" not in output and Path("runs/train/run.json").read_bytes() == record
    assert_identical(torch.load("same.pt"), torch.load("trainer.pt"))
    records = json_lines(cli("history", "--json").stdout)
    one, other = (
        [(each["step"], each["values"]) for each in records if each["worker"] == x] for x in ("same", "trainer")
    )
    assert one == other


SETTING_UP = """
import safetensors.torch, shutil, tempfile
shutil.rmtree("samples", ignore_errors=True)
log = open("log.txt", "w")
"""
SAVING = """
    if os.path.exists("last.pth"):
        os.remove("last.pth")
    torch.save(model.state_dict(), "last.pth.tmp")
    os.replace("last.pth.tmp", "last.pth")
    shutil.copy2("last.pth", "copy.pth.tar")
for options in ({}, {"mmap": True}):
    assert torch.load("copy.pth.tar", **options)["0.weight"].equal(model[0].weight)
os.makedirs("final", exist_ok=True)
safetensors.torch.save_file(model.state_dict(), "final/model.safetensors")
with tempfile.NamedTemporaryFile() as file:
    torch.save(model.state_dict(), file.name)
os.makedirs("samples")
print(loss.item(), file=open("samples/last", "w"), flush=True)
print(loss.item(), file=log, flush=True)
"""
SAVER = SCRIPT.partition("\ntorch.save")[0].replace("import busrun\n", f"import busrun\n{SETTING_UP}") + SAVING
WEIGHTS, OTHERS = ("last.pth", "copy.pth.tar"), ("final/model.safetensors", "samples/last", "log.txt")


def contents(folder, names=None):
    names = names or [str(each.relative_to(folder)) for each in files_in(Path(folder))]
    return {each: Path(folder, each).read_bytes() for each in names}


def test_a_fork_keeps_the_files_of_its_sources_that_it_replaces_and_no_others(processes):
    Path("train.py").write_text(SAVER)
    processes.start("train.py", 2, imported=nursery.WITH_TORCH, MAX_TOKENS=3).ends()
    before = contents(".", WEIGHTS + OTHERS)
    assert "forks/other/replaced" in processes.busrun("fork", "trainer", "other", "lr=0.5", "--at", 2).ends()
    assert contents("runs/train/forks/other/replaced") == before
    assert not before.items() & contents(".", before).items()


@pytest.mark.parametrize("steps", [7, long(3)], ids=["the source saves first", "the fork saves first"])
def test_a_fork_and_its_live_source_each_get_their_own_weights_back(live, processes, steps):
    Path("train.py").write_text(SAVER)
    source = processes.start("train.py", 2, imported=nursery.WITH_TORCH, MAX_TOKENS=3, BUSRUN_BUS=live.path)
    live.joined(source, "trainer", "interrupted")
    live.client.step("trainer", steps)
    before = {each: each.read_bytes() for each in Path().glob("*.pth*")}
    processes.busrun("fork", "trainer", "other", "lr=0.5", "--at", 2, "--bus", live.path).ends()
    assert {each: each.read_bytes() for each in before} == before and len(before) == 2 * (steps > 5)
    shutil.rmtree("samples")
    live.client.resume("trainer")
    source.ends()
    for worker, folder in (("trainer", Path()), ("other", live.path / "forks/other/own")):
        for saved in (torch.load(folder / "copy.pth.tar"), load_file(folder / "final/model.safetensors")):
            assert saved["0.weight"].equal(live.client.weights(worker)["0.weight"])
