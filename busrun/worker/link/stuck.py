"""What can be done for a worker that does not come to a safe point: say where it is, and end it."""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING

import psutil

from busrun.notices import say
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Outcome
from busrun.protocol.model import clip
from busrun.worker.commands import QueuedCommand

if TYPE_CHECKING:
    from busrun.worker.worker import Worker

_MOST_STACK_LENGTH = 60_000
# For the other ranks to hear the same command, before this one's death fails them.
_LAST_SECONDS = 0.5
_GOODBYE_SECONDS = 2.0


def describe_stacks(training_thread: int) -> str:
    """The training thread's first, and none of busrun's own."""
    names = {each.ident: each.name for each in threading.enumerate()}
    frames = sorted(sys._current_frames().items(), key=lambda item: item[0] != training_thread)
    stacks = [
        f"Thread {names.get(thread, thread)} (most recent call last):\n{''.join(traceback.format_stack(frame))}"
        for thread, frame in frames
        if not names.get(thread, "").startswith("busrun-")
    ]
    return clip("".join(stacks), _MOST_STACK_LENGTH)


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
