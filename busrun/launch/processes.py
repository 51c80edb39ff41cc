"""Starting a worker's process, reading its log, and leaving nothing behind."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import time
import weakref
from pathlib import Path

import psutil

from busrun.console.logs import Tail
from busrun.launch import head_start, log_writer
from busrun.launch.plan import WorkerPlan
from busrun.protocol.errors import BusrunError
from busrun.protocol.lifecycle import State
from busrun.protocol.messages import Launch
from busrun.protocol.names import new_id
from busrun.protocol.settings import Resume
from busrun.protocol.snapshot import Snapshot
from busrun.transport.directory import BusDirectory

# At one look, so that a flood of output does not keep the launcher from its other work.
_MOST_LINES = 10_000
# What a worker has left running may keep its output open.
_LOG_SECONDS = 1.0


class WorkerProcess:
    def __init__(self, plan: WorkerPlan, bus: str, resume: Resume | None, logs: BusDirectory) -> None:
        self.plan = plan
        self.log = log = logs.log(plan.log_name)
        self.log_hint = f"; its log is {log}"
        """Ends the reason that it announces, for readers who do not see the launcher's output."""
        self.signals_sent: set[int] = set()
        self._ended_at: float | None = None
        try:
            logs.make()
            log.parent.mkdir(exist_ok=True)
            file = log.open("a+b")
            weakref.finalize(self, file.close)
            # By its descriptor: the path may come to be another run's.
            self._tail = Tail(Path(f"/dev/fd/{file.fileno()}"), file.tell())
            self._process, self._token = head_start.take() or _start(plan, bus, resume)
            assert self._process.stdout
            with self._process.stdout as output:
                self._log_writer = subprocess.Popen(
                    [sys.executable, "-I", "-S", log_writer.__file__],
                    stdin=output,
                    stdout=file,
                    stderr=subprocess.DEVNULL,
                    process_group=0,
                )
        except OSError as error:
            raise BusrunError(f"cannot start {plan.name} with its log in {log}: {error.strerror}.") from None
        self.pid = self._process.pid
        self.host = socket.gethostname()
        self._pids = {self.pid}

    def is_behind(self, snapshot: Snapshot) -> bool:
        """Whether the snapshot is of this process, or of a rank that it has started."""
        return snapshot.host == self.host and snapshot.pid in self._pids

    def look_for_ranks(self) -> None:
        if len(self._pids) <= (self.plan.ranks or 0):
            with contextlib.suppress(psutil.Error):
                self._pids |= {each.pid for each in psutil.Process(self.pid).children()}

    def exit_code(self) -> int | None:
        """Negative for a signal that killed it. None until its last output is in the log."""
        if (code := self._process.poll()) is None:
            return None
        self._ended_at = self._ended_at or time.monotonic()
        is_logged = self._log_writer.poll() is not None or time.monotonic() > self._ended_at + _LOG_SECONDS
        return code if is_logged else None

    def send_signal(self, number: int) -> None:
        if self._process.poll() is None:
            self.signals_sent.add(number)
            self._process.send_signal(number)

    def announcement(self, code: int | None = None) -> Launch:
        """Of its start, or with a `code` of its exit. The coordinator has to hear of both, however soon that was."""
        state: State = "starting" if code is None else "completed" if code == 0 else "lost" if code < 0 else "failed"
        reason = None if code is None else f"its process {describe_exit(code)}{self.log_hint}"
        snapshot = Snapshot(
            worker=self.plan.name,
            role=self.plan.role,
            state=state,
            reason=reason,
            follows=self.plan.follows,
            host=self.host,
            pid=self.pid,
        )
        return Launch(token=self._token, snapshot=snapshot, guessed=self.plan.script is not None)

    def new_lines(self) -> list[str]:
        """Whole lines only, until the process has ended."""
        ended = self.exit_code() is not None
        with contextlib.suppress(OSError):
            return list(itertools.islice(self._tail.read(None, to_the_end=ended), None if ended else _MOST_LINES))
        return []


def _start(plan: WorkerPlan, bus: str, resume: Resume | None) -> "head_start.Started":
    token = new_id()
    process = subprocess.Popen(
        plan.command_line,
        env=plan.environment(os.environ, bus, resume, token),
        cwd=plan.directory,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    return process, token


def describe_exit(code: int) -> str:
    if code < 0:
        return f"was killed by {signal.Signals(-code).name if -code in list(signal.Signals) else f'signal {-code}'}"
    return f"exited with code {code}"


def end_descendants() -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        psutil.wait_procs(descendants, timeout=2)
