import pytest
import torch

from tests.support import cli, json_lines

SCRIPT = """
import pathlib, sys, types, torch, busrun
# As in tests/scripts/trainer.py, to halve each start.
sys.modules["torch._dynamo"] = torch._dynamo = types.SimpleNamespace(disable=lambda f, *_, **__: f, graph_break=int)
data = torch.load("data.pt")
model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 30)
totals = {"seen": 0}
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "totals": totals}
state.pop(%r, None)
places = {"bus": "real-bus", "checkpoint_dir": "real-checkpoints"}
with busrun.attach(state=state, **places, resume="never", checkpoint_every=2) as run:
    for epoch in run.epochs(100):
        for batch in run.batches(torch.utils.data.DataLoader(data, 2, shuffle=True)):
            totals["seen"] += 1
            optimizer.zero_grad()
            (model(batch).sum() / totals["seen"]).backward()
            optimizer.step()
        scheduler.step()
        pathlib.Path("out/best.txt").write_text("overwritten")
"""


@pytest.mark.parametrize(
    ("forgotten", "step", "piece"),
    [
        ("", 17, None),
        ("scheduler", 8, "a scheduler (StepLR) that is not in state="),
        ("optimizer", 8, "an optimizer (SGD) that is not in state="),
        ("totals", 9, "state['model']"),
    ],
)
def test_verify_names_the_first_difference_and_touches_nothing(tmp_path, forgotten, step, piece):
    torch.save(torch.rand(1000, 2), "data.pt")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/best.txt").write_text("precious")
    (tmp_path / "train.py").write_text(SCRIPT % forgotten)
    done = cli("verify", "train.py", "--json")
    [verdict] = json_lines(done.stdout)
    assert (done.returncode, verdict["step"], verdict["differing"][:1]) == (
        int(bool(piece)),
        step,
        [piece] if piece else [],
    )
    assert verdict["restart_step"] == 8
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.pt", "out", "train.py"]
    assert (tmp_path / "out/best.txt").read_text() == "precious"


@pytest.mark.parametrize(("script", "complaint"), [("print()", "nothing to compare"), ("1 / 0", "ZeroDivisionError")])
def test_a_script_that_does_not_train_is_not_verified(tmp_path, script, complaint):
    (tmp_path / "train.py").write_text(script)
    done = cli("verify", "train.py")
    assert (done.returncode, complaint in done.stderr) == (1, True)


def test_verify_also_restarts_after_an_epochs_last_batch(tmp_path):
    (tmp_path / "train.py").write_text(
        "import busrun\nwith busrun.attach(state={}) as run:\n    for _ in run.epochs(3):\n"
        "        for loss in run.batches(range(9)):\n            pass\n        print(loss)\n"
    )
    done = cli("verify", "train.py")
    assert (done.returncode, "without going through this epoch's batches" in done.stderr) == (1, True)


def test_verify_passes_on_busruns_warnings_and_none_of_the_scripts_output(tmp_path):
    script = "import busrun.notices\nbusrun.notices.warn('mind this')\nprint('busrun: Warning: only printed')"
    (tmp_path / "train.py").write_text(script)
    said = cli("verify", "train.py").stderr
    assert "busrun: mind this\n" in said and "only printed" not in said
