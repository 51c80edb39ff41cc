"""A coordinator that lives as long as the script that has started it."""

import os
import select
import signal
import sys
import threading
import time
from pathlib import Path

from busrun.notices import say
from busrun.protocol.errors import UsageError
from busrun.protocol.settings import PREEMPTING_SIGNALS

_POLL_SECONDS = 0.1


def main() -> None:
    directory, bind, parent = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    # Slurm signals every process of a job, and the script has yet to say how it has ended.
    for name in PREEMPTING_SIGNALS:
        signal.signal(signal.Signals[name], signal.SIG_IGN)

    from busrun.coordinator.alert_url import sender_for
    from busrun.coordinator.directory_guard import AlreadyRunning
    from busrun.coordinator.server import Coordinator, tune_process
    from busrun.transport.directory import BusDirectory

    alerts = None
    try:
        alerts = sender_for(None)
    except UsageError as error:
        say(f"there will be no alerts: {error}")
    while True:
        try:
            server = Coordinator(BusDirectory(directory), bind, alerts)
            break
        except AlreadyRunning:
            # That of a script that was killed a moment ago, or one that the user has started.
            if _last_word(parent) is not None:
                return

    def follow_script() -> None:
        while (word := _last_word(parent)) is None:
            pass
        if not word:
            # For the journal to have the worker as lost.
            time.sleep(0.6)
        server.stop(work_is_over=word == b"!")

    threading.Thread(target=follow_script, name="busrun-script", daemon=True).start()
    tune_process()
    server.serve()


def _last_word(parent: int) -> bytes | None:
    """Empty if the script has died. Its forked children hold the pipe too, so that is not enough to go by."""
    if select.select([0], [], [], _POLL_SECONDS)[0]:
        return os.read(0, 1)
    return None if os.getppid() == parent else b""
