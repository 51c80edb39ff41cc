"""`busrun run` on a bad day."""

import os
from pathlib import Path

from tests.faults.conftest import paused
from tests.support import cli

# With no torch, a script starts in a moment.
CHATTY = """
import pathlib, time
pathlib.Path("full.waits").touch()
while not pathlib.Path("full.goes").exists():
    time.sleep(0.01)
for number in range(5000):
    print("line", number)
pathlib.Path("printed.waits").touch()
while not pathlib.Path("printed.goes").exists():
    time.sleep(0.01)
"""


def test_output_waits_for_room_on_the_disk(disk, processes):
    Path("chatty.py").write_text(CHATTY)
    run = processes.busrun("run", "chatty.py", "--bus", disk.path / "bus")
    go_on = paused("full")
    run.says("starting at step 0")
    with disk.full():
        go_on()
        go_on = paused("printed")
    go_on()
    assert "| line 4999" in run.ends()
    assert (disk.path / "bus/logs/chatty.log").read_text().splitlines() == [f"line {each}" for each in range(5000)]


def test_a_configs_text_arrives_in_any_locale():
    Path("echo.py").write_text(
        "import json, os, sys\n"
        "prompt = json.loads(os.environ['BUSRUN_LAUNCH'])['params']['prompt'].encode()\n"
        "open('seen', 'wb').write(b' '.join([prompt, os.fsencode(sys.argv[1]), os.environb[b'WORD']]))"
    )
    config = '[workers.a]\nscript = "echo.py"\nparams = { prompt = "é" }\nargs = ["猫"]\nenv = { WORD = "ü" }\n'
    Path("echo.toml").write_text(config, encoding="utf-8")
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = cli("run", "echo.toml", env=os.environ | ascii_locale)
    assert (done.returncode, Path("seen").read_text(encoding="utf-8")) == (0, "é 猫 ü"), done.stderr
