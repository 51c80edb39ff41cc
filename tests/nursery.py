"""Forks Python programs from a process that has made their imports, which take seconds at each real start.

The program becomes a child of the test's process, and ends as any interpreter does.
"""

import atexit
import ctypes
import functools
import gc
import importlib
import json
import os
import runpy
import subprocess
import sys
import threading
from pathlib import Path

WITH_TORCH = ("torch", "busrun.worker.session")
WITH_OPTIMIZERS = ("torch._dynamo", "busrun.loops", "busrun.trainer.trainer")
"""torch's first optimizer imports its compiler."""
COMMANDS = ("busrun.cli.main", "busrun.coordinator.server")
_PR_SET_CHILD_SUBREAPER = 36
_one_at_a_time = threading.Lock()


def fork(imports, arguments, logs, environment):
    """Returns its pid. `logs` are the files for its output and its errors. It leads a session of its own."""
    with _one_at_a_time:
        nursery = _nursery(imports)
        # The nursery orphans the program, and for that moment this process adopts orphans.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            print(
                json.dumps([arguments, list(map(str, logs)), environment, str(Path.cwd())]),
                file=nursery.stdin,
                flush=True,
            )
            [pid] = {nursery.stdout.readline(), nursery.stdout.readline()} - {"orphaned\n"}
        finally:
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
    return int(pid)


@functools.cache
def _nursery(imports):
    command = [sys.executable, "-P", __file__, *imports]
    nursery = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd="/")
    assert nursery.stdout.readline() == "ready\n"
    # It ends with its input.
    atexit.register(nursery.communicate)
    return nursery


def _serve():
    """Returns only in a program's process."""
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()
    print("ready", flush=True)
    for line in sys.stdin:
        if go_between := os.fork():
            os.waitpid(go_between, 0)
            os.write(1, b"orphaned\n")
        elif os.fork():
            os._exit(0)
        else:
            os.setsid()
            os.write(1, b"%d\n" % os.getpid())
            return json.loads(line)
    sys.exit()


def _become(arguments, logs, environment, directory):
    for descriptor, path in enumerate([os.devnull, *logs]):
        os.dup2(os.open(path, os.O_RDWR | os.O_APPEND), descriptor)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    if "torch" in sys.modules:
        # Each real start has generators of its own. Equal ones would let an inexact resume pass.
        sys.modules["torch"].seed()
        importlib.import_module("numpy.random").seed()
    if arguments[0] == "-m":
        sys.argv[:] = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:] = arguments
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    _become(*_serve())
