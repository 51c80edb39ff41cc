"""A program that copies a worker's output to its log, so that a full disk fails no `print`.

It is a process of its own, since training goes on when the launcher is killed. It runs with no site packages.
"""

import contextlib
import os
import select
import signal
import time

_MOST_BYTES = 16 * 1024 * 1024
_RETRY_SECONDS = 0.2
_LAST_SECONDS = 0.5


def main() -> None:
    # It ends when the worker has, whose last words come after a signal to the whole job.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        with contextlib.suppress(OSError):
            signal.signal(number, signal.SIG_IGN)
    waiting, lost, give_up_at = bytearray(), 0, None
    while give_up_at is None or (waiting and time.monotonic() < give_up_at):
        if select.select([] if give_up_at else [0], [], [], _RETRY_SECONDS if waiting else None)[0]:
            output = os.read(0, 65536)
            if lost or len(waiting) > _MOST_BYTES:
                lost += len(output)
            else:
                waiting += output
            give_up_at = None if output else time.monotonic() + _LAST_SECONDS
        with contextlib.suppress(OSError):
            while waiting:
                del waiting[: os.write(1, waiting)]
                if lost and not waiting:
                    waiting += b"\nbusrun: %d bytes of output are missing here, for want of room on the disk.\n" % lost
                    lost = 0


if __name__ == "__main__":
    main()
