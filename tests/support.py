"""Real processes for tests, and ways to wait for them."""

import concurrent.futures
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

import busrun
from busrun.client.session import Deadline
from busrun.protocol.messages import Ping
from busrun.worker import own_bus
from tests import nursery

ROOT = Path(__file__).parent.parent
SCRIPTS = Path(__file__).parent / "scripts"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PATIENCE = 90
QUICK_STARTS = {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "tests" / "site"), os.environ.get("PYTHONPATH")]))
}


def write_examples(directory):
    """The manual's. One that is shown as a diff is written as it is afterwards."""
    for page in PAGES:
        for name, kind, code in re.findall(r"<!-- example: (\S+) -->\n```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
            (directory / name).write_text(re.sub(r"(?m)^(-.*\n|[+ ])", "", code) if kind == "diff" else code)


def without_own_bus():
    """For this process. A coordinator takes a second to start, and most tests are over long before."""
    return mock.patch.multiple(own_bus, take_folder=mock.Mock(side_effect=PermissionError), say=lambda _: None)


def long(*values):
    """A case of a test that only `--long` runs."""
    return pytest.param(*values, marks=pytest.mark.long)


def every_other(cases):
    """The rest are `long`. For variants that take seconds each and share most of their way."""
    cases = [each if type(each) is tuple else (each,) for each in cases]
    return [(long if number % 2 else pytest.param)(*each) for number, each in enumerate(cases)]


def eventually(condition, what="the condition", patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result


def in_background(function, *args, **kwargs):
    future = concurrent.futures.Future()

    def call():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_identical(one, other):
    assert list(one) == list(other)
    for key in one:
        assert (one[key].dtype, one[key].shape) == (other[key].dtype, other[key].shape), key
        bits = [
            each[key].resolve_conj().clone(memory_format=torch.contiguous_format).flatten() for each in (one, other)
        ]
        assert torch.equal(bits[0].view(torch.uint8), bits[1].view(torch.uint8)), key


def cli(*arguments, **options):
    """With any option of `subprocess.run`, it is a real start of Python."""
    command = [sys.executable, "-m", "busrun", *map(str, arguments)]
    if options:
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False, **options)
    else:
        done = _forked(command, nursery.WITH_TORCH if {"export", "load"} & set(command[3:4]) else nursery.COMMANDS)
    if done.returncode:
        assert "busrun/cli" not in done.stderr, done.stderr
    return done


def _forked(command, imported):
    with tempfile.TemporaryDirectory() as folder:
        logs = Path(folder, "output"), Path(folder, "errors")
        with Process(command[1:], logs, QUICK_STARTS, (), imported) as process:
            try:
                process.wait(PATIENCE)
            finally:
                process.kill()
        return subprocess.CompletedProcess(command, process.returncode, *(log.read_text() for log in logs))


def json_lines(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in text.splitlines()]


class Process(subprocess.Popen):
    def __init__(self, arguments, logs, env, prefix, imported):
        self.log, self._logs, self._imported, self._environment = logs[0], logs, imported, os.environ | env
        with logs[0].open("ab") as output, logs[1].open("ab") as errors:
            command = [*prefix, sys.executable, *map(str, arguments)]
            super().__init__(command, stdout=output, stderr=errors, env=self._environment, start_new_session=True)

    def _execute_child(self, command, *others):
        if not self._imported or sys.platform != "linux":
            return super()._execute_child(command, *others)
        self.pid = nursery.fork(self._imported, command[1:], self._logs, self._environment)
        self._child_created = True
        return None

    @property
    def output(self):
        return self.log.read_text()

    def says(self, text):
        eventually(lambda: text in self.output or self.poll() is not None, repr(text))
        assert text in self.output, self.output

    def ends(self, code=0):
        assert self.wait(PATIENCE) == code, self.output
        return self.output


class Processes(contextlib.AbstractContextManager):
    def __init__(self, directory):
        self._directory = directory
        self._started = []

    def start(self, *arguments, prefix=(), imported=(), **env):
        """With `imported`, it is forked from a process that has those modules already."""
        log = self._directory / f"process-{len(self._started)}.log"
        env = {key: str(value) for key, value in env.items()}
        self._started.append(Process(arguments, (log, log), env, prefix, imported))
        return self._started[-1]

    def busrun(self, *arguments, **env):
        return self.start("-m", "busrun", *arguments, **QUICK_STARTS | env)

    def script(self, name, bus="", **settings):
        """Settings go by environment, since changing a script's arguments would make it another run."""
        settings = json.dumps(settings, default=str)
        return self.start(SCRIPTS / name, imported=nursery.WITH_TORCH, BUSRUN_BUS=bus, SETTINGS=settings)

    def __exit__(self, *_):
        for process in self._started:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print(f"--- {process.args[1:]} ended with {process.returncode}\n{process.output[-3000:]}")


class LiveBus:
    def __init__(self, processes, path):
        self.processes = processes
        self.path = path
        self.start_coordinator()
        self.client = busrun.connect(path, timeout=PATIENCE)

    def start_coordinator(self):
        self.coordinator = self.processes.busrun("coordinator", "--bus", self.path, imported=nursery.COMMANDS)

    def wait_for_coordinator(self):
        """`status` would be answered from the directory."""
        self.client._session.ask(Ping(), Deadline(PATIENCE))

    def kill_coordinator(self):
        self.coordinator.kill()
        self.coordinator.wait()

    def trainer(self, **settings):
        return self.processes.script("trainer.py", self.path, **settings)

    def evaluator(self, **settings):
        return self.processes.script("evaluator.py", self.path, **settings)

    def held_trainer(self, attach=None, **settings):
        attach = {"start_interrupted": True, **(attach or {})}
        process = self.trainer(attach=attach, **settings)
        self.joined(process, attach.get("name", "trainer"), "interrupted")
        return process

    def joined(self, process, name, state):
        """Wait for this very process, since an earlier one may have had its name."""

        def there():
            assert process.poll() is None, process.output
            return [
                each
                for each in self.client.status()
                if (each.worker, each.pid, each.state) == (name, process.pid, state)
            ]

        return eventually(there, f"{name} to be {state}")[0]

    def steps(self, target="trainer", **options):
        return [record.step for record in self.client.metrics(target, **options)]
