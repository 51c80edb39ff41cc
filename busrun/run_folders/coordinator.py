"""The coordinator that a script starts for itself. As a process, it shares neither the script's GIL nor its fate."""

import contextlib
import os
import subprocess

from busrun.helper_process import helper_command
from busrun.transport.directory import BusDirectory

_STOP_SECONDS = 10.0


class OwnCoordinator:
    def __init__(self, directory: BusDirectory, bind: str) -> None:
        self.directory, self._parent = directory, os.getpid()
        directory.logs.mkdir(exist_ok=True)
        with directory.log("coordinator").open("ab") as log:
            # In a session of its own, so that it is still there to record how a Ctrl-C has ended the run.
            self._process = subprocess.Popen(
                helper_command("busrun.coordinator.hosted", directory.path, bind, self._parent),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                start_new_session=True,
            )

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def stop(self, work_is_over: bool) -> None:
        if os.getpid() != self._parent:
            return
        with contextlib.suppress(subprocess.TimeoutExpired, ValueError):
            self._process.communicate(b"!" if work_is_over else b"-", _STOP_SECONDS)
        self._process.kill()
        self._process.wait()
