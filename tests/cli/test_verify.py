import subprocess
import sys

import pytest
import torch

from busrun.launch import confine
from tests.support import cli, json_lines, long

SCRIPT = """
import pathlib, sys, torch, busrun
data = torch.load("data.pt")
model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
state = {"model": model, "optimizer": optimizer}
places = {"bus": "real-bus", "checkpoint_dir": "real-checkpoints"}
seen, retries, count = 0, 0, pathlib.Path("count.txt")
with busrun.attach(state=state, **places, resume="never", checkpoint_every=2, ignore=["retries"]) as run:
    for epoch in run.epochs(100):
        for batch in run.batches(torch.utils.data.DataLoader(data, 2, shuffle=True)):
            seen, retries = seen + 1, retries + 1
            count.write_text(str(int(count.read_text()) + 1))
            optimizer.zero_grad()
            (model(batch).sum() / %s).backward()
            optimizer.step()
        if epoch == 0:
            torch.save(model.state_dict(), "linked/best.pt")
        pathlib.Path(sys.argv[1]).write_text("overwritten")
    model.load_state_dict(torch.load("linked/best.pt"))
raise SystemExit("published")
"""


@pytest.fixture
def elsewhere(tmp_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("elsewhere")
    for name in ("best.pt", "log.txt"):
        (directory / name).write_text("precious")
    (tmp_path / "linked").symlink_to(directory)
    (tmp_path / "count.txt").write_text("0")
    yield directory
    assert {path.name: path.read_text() for path in directory.iterdir()} == {
        "best.pt": "precious",
        "log.txt": "precious",
    }
    assert (tmp_path / "count.txt").read_text() == "0"


def confined(how, scratch, *command):
    scratch.mkdir(exist_ok=True)
    done = subprocess.run(
        [sys.executable, "-I", "-S", confine.__file__, how, scratch, *command],
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode == confine.CANNOT:
        pytest.skip(done.stderr)
    return done


@pytest.mark.parametrize(
    ("divisor", "cause", "first"),
    [
        ("seen", None, []),
        ("retries", "resumes wrong", ["retries"]),
        long("int(count.read_text())", "reads its files", None),
    ],
)
def test_verify_gives_the_cause_and_touches_nothing(tmp_path, tmp_path_factory, elsewhere, divisor, cause, first):
    confined("overlay", tmp_path_factory.mktemp("scratch"))
    torch.save(torch.rand(10 if cause else 1000, 2), "data.pt")
    (tmp_path / "train.py").write_text(SCRIPT % divisor)
    before = sorted(tmp_path.iterdir())
    done = cli("verify", "train.py", "--json", *["--whole-epochs"] * bool(cause), "--", elsewhere / "log.txt")
    [verdict] = json_lines(done.stdout)
    assert (done.returncode, verdict["cause"], verdict["restart_step"]) == (int(bool(cause)), cause, 13), verdict
    assert first in (None, verdict["differing"][:1])
    assert cause or (verdict["step"], list(verdict["harmless"])) == (20, ["retries"])
    assert sorted(tmp_path.iterdir()) == before


FOLDS = """
import os, torch, busrun
def fold(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in busrun.epochs(1):
        for batch in busrun.batches(torch.ones(2, 2)):
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
    return model.weight.sum().item()
total = 0
for seed in range(25):
    %s
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("gathering", "cause"),
    [
        ("total = max(total, 0) + fold(seed)", None),
        ("os.environ['TOTAL'] = repr(fold(seed) + float(os.getenv('TOTAL', 0)))", "resumes wrong"),
    ],
)
def test_verify_restarts_past_the_loops_that_are_kept(tmp_path, gathering, cause):
    (tmp_path / "train.py").write_text(FOLDS % gathering)
    [verdict] = json_lines(cli("verify", "train.py", "--json", "--to-the-end").stdout)
    assert verdict["cause"] == cause, verdict
    assert "35" in verdict["text"]


def test_without_overlays_a_write_outside_the_copy_fails(tmp_path_factory, elsewhere):
    scratch = tmp_path_factory.mktemp("scratch")
    done = confined("landlock", scratch, "/bin/sh", "-c", f"echo own > {scratch}/own; rm count.txt; : > linked/best.pt")
    assert (done.stderr.count("Permission denied"), (scratch / "own").read_text()) == (2, "own\n")


@pytest.mark.parametrize(("script", "complaint"), [("print()", "nothing to compare"), ("1 / 0", "ZeroDivisionError")])
def test_a_script_that_does_not_train_is_not_verified(tmp_path, script, complaint):
    (tmp_path / "train.py").write_text(script)
    done = cli("verify", "train.py")
    assert (done.returncode, complaint in done.stderr) == (1, True)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [([], "ran as two with 7"), (["--worker", "judge"], "one, two"), (["--ranks", "2"], "workers.one.ranks=2")],
)
def test_verify_takes_the_trainers_of_a_config(tmp_path, options, complaint):
    (tmp_path / "train.py").write_text(
        "import os, sys\nsys.exit(f'ran as {os.environ[\"BUSRUN_NAME\"]} with {sys.argv[1]}')"
    )
    tables = (f"[workers.{name}]\nscript = 'train.py'\n" for name in ("one", "two", "judge"))
    (tmp_path / "config.toml").write_text("".join(tables) + "follows = 'one'")
    done = cli("verify", "config.toml", *options or ["--worker", "two", "--set", "workers.two.args=['7']"])
    assert complaint in done.stderr


def test_verify_passes_on_busruns_warnings_and_none_of_the_scripts_output(tmp_path):
    script = "import busrun.notices\nbusrun.notices.warn('mind this')\nprint('busrun: Warning: only printed')"
    (tmp_path / "train.py").write_text(script)
    said = cli("verify", "train.py").stderr
    assert "busrun: mind this\n" in said and "only printed" not in said
