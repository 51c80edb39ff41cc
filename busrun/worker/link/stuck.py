"""What can be done for a worker that does not come to a safe point: say where it is, and end it."""

import contextlib
import os
import re
import signal
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import psutil

from busrun.loader_shield import describe_threads
from busrun.notices import say
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Outcome
from busrun.protocol.model import clip
from busrun.worker.commands import QueuedCommand
from busrun.worker.link.loader_stacks import loader_stacks

if TYPE_CHECKING:
    from busrun.worker.worker import Worker

_MOST_STACK_LENGTH = 60_000
# A forked worker's stack begins with that of the training process at the fork.
_BEFORE_THE_FORK = re.compile(r"(?<=last\):\n)(  .*\n)*?(?=  File .*, in _worker_loop\n)")
# For the other ranks to hear the same command, before this one's death fails them.
_LAST_SECONDS = 0.5
_GOODBYE_SECONDS = 2.0


def describe_stacks(training_thread: int) -> str:
    """The training thread's first. Loader workers that stand at the same place are given once."""
    pids: dict[str, list[str]] = {}
    for pid, stacks in loader_stacks().items():
        pids.setdefault(_BEFORE_THE_FORK.sub("", stacks), []).append(str(pid))
    loaders = "".join(f"Loader worker, pid {', '.join(each)}:\n{stacks}" for stacks, each in pids.items())
    return clip(describe_threads(training_thread), _MOST_STACK_LENGTH) + clip(loaders, _MOST_STACK_LENGTH)


def end_by_force(worker: "Worker", command: QueuedCommand, note: Callable[[str], None]) -> None:
    """Returns at once. The process ends with no checkpoint, and runs no more of its script."""
    reason = f"it was terminated by force by {command.by}"
    # Should the loop come to a safe point after all, it must make no step after the acknowledgement.
    worker.is_frozen = True
    worker.gate.attention = True

    def end() -> None:
        try:
            time.sleep(_LAST_SECONDS if worker.ranks.size > 1 else 0)
            failure = None
            try:
                note(reason)
            except BusrunError as error:
                failure = f"its processes have ended, but a restart would continue the run: {error}"
            snapshot = worker.snapshot(wait_for_values=False, state="terminated", reason=reason, forced=True)
            outcome = Outcome(fate="refused" if failure else "applied", snapshot=snapshot, message=failure)
            worker.leave(snapshot, {command.id: outcome}, _GOODBYE_SECONDS)
            say(f"{reason}.")
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()
        finally:
            os._exit(128 + signal.SIGKILL)

    threading.Thread(target=end, name="busrun-force", daemon=True).start()
