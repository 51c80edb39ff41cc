"""Keeping a DataLoader's worker processes alive through a signal to the whole job.

torch ends a loader worker on any SIGTERM, and the training process then fails before it can write its checkpoint.
"""

import os
import signal
import sys
import threading
import traceback

from busrun.protocol.settings import PREEMPTING_SIGNALS

# A data set may use the alarm for time-outs of its own.
_SIGNALS = {signal.Signals[name] for name in PREEMPTING_SIGNALS} - {signal.SIGALRM}
_shielded_pid: int | None = None


def is_starting_loader_worker() -> bool:
    """Whether the calling thread is inside a DataLoader, as the child of a fork still is."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "torch.utils.data.dataloader" for frame, _ in frames)


def outlive_group_signals() -> None:
    """From now on only the parent's SIGTERM ends this process, or the parent's death."""
    global _shielded_pid
    if _shielded_pid == os.getpid():
        return
    _shielded_pid = os.getpid()
    if sys.platform != "linux":
        # There is no way to ask who sent a signal, so the worker steps out of the group instead.
        os.setpgid(0, 0)
        return
    # Blocked, because torch installs a handler of its own after the fork.
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    threading.Thread(target=_follow_parent, args=(os.getppid(),), daemon=True).start()


def _follow_parent(parent: int) -> None:
    while os.getppid() == parent:
        received = signal.sigtimedwait(_SIGNALS, 0.5)
        if received and received.si_signo == signal.SIGTERM and received.si_pid == parent:
            break
    os._exit(0)
