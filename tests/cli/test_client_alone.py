"""The client where there is no torch, and none of what only Unix has."""

import subprocess
import sys

from tests.support import PATIENCE

AS_ON_A_WINDOWS_LAPTOP = """
import os, signal, sys
import filelock, numpy, psutil, subprocess, zmq

for module in ("torch", "safetensors", "libcst", "tensorboardX", "fsspec", "textual"):
    sys.modules[module] = None
for module in ("fcntl", "resource", "pwd", "grp", "termios"):
    sys.modules[module] = None
for name in ("register_at_fork", "fork", "getuid", "killpg", "setsid", "pread", "pwrite", "O_DIRECTORY", "O_PATH"):
    delattr(os, name)
for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGKILL", "SIGQUIT", "SIGPIPE", "SIGALRM", "pthread_sigmask"):
    delattr(signal, name)

import busrun
from busrun.cli.main import main

with busrun.connect(sys.argv[1]) as bus:
    assert bus.step("trainer", 2)[0].step == 2
for command in "--help,status,set trainer lr=0.1,checkpoints,history --csv,commands,resume trainer".split(","):
    sys.argv[1:] = command.split()
    try:
        main()
    except SystemExit as end:
        assert not end.code, command
"""


def test_it_steers_a_run_without_torch_and_without_unix(live, monkeypatch):
    trainer = live.held_trainer()
    monkeypatch.setenv("BUSRUN_BUS", str(live.path))
    command = [sys.executable, "-c", AS_ON_A_WINDOWS_LAPTOP, live.path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    assert "trainer,0,2," in done.stdout and "completed" in trainer.ends()
