"""Keeping a DataLoader's worker processes alive through a signal to the whole job.

torch ends a loader worker on any SIGTERM, and the training process then fails before it can write its checkpoint.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType

from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from busrun.protocol.settings import PREEMPTING_SIGNALS
from busrun.state.instances import instances_of

# A data set may use the alarm for time-outs of its own.
_SIGNALS = {signal.Signals[name] for name in PREEMPTING_SIGNALS} - {signal.SIGALRM}
_shielded_pid: int | None = None


def is_starting_loader_worker() -> bool:
    """Whether the calling thread is inside a DataLoader, as the child of a fork still is."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "torch.utils.data.dataloader" for frame, _ in frames)


def outlive_group_signals() -> set[signal.Signals]:
    """From now on only the parent's SIGTERM ends this process, or the parent's death. Returns what it blocks."""
    global _shielded_pid
    is_new, _shielded_pid = _shielded_pid != os.getpid(), os.getpid()
    if sys.platform != "linux":
        # There is no way to ask who sent a signal, so the worker steps out of the group instead.
        os.setpgid(0, 0)
        return set()
    if is_new:
        # Blocked, because torch installs a handler of its own after the fork.
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        threading.Thread(target=_follow_parent, args=(os.getppid(),), daemon=True).start()
    return _SIGNALS


def blocked_in_parent() -> set[signal.Signals]:
    """For a child that a data set has forked in a loader worker."""
    return _SIGNALS if _shielded_pid == os.getppid() else set()


def start_shielded(own_start: Callable[[int], None] | None, worker_id: int) -> None:
    """A `worker_init_fn`, for workers that are not forked."""
    outlive_group_signals()
    if own_start:
        own_start(worker_id)


def take_out_of_group() -> None:
    """Workers that were started before the block, and so have no shield. Only forked ones can be moved."""
    for iterator in instances_of(_MultiProcessingDataLoaderIter) if multiprocessing.active_children() else ():
        for worker in getattr(iterator, "_workers", ()):
            with contextlib.suppress(OSError, ValueError):
                if worker.is_alive():
                    os.setpgid(worker.pid, 0)


def overlook_deaths() -> None:
    """Slurm signals every process, whatever its group, and torch raises also for workers that nothing needs."""
    torchs = signal.getsignal(signal.SIGCHLD)

    def handle(number: int, frame: FrameType | None) -> None:
        with contextlib.suppress(RuntimeError):
            torchs(number, frame)  # type: ignore[operator,misc]

    if getattr(torchs, "__module__", "").startswith("torch."):
        signal.signal(signal.SIGCHLD, handle)


def _follow_parent(parent: int) -> None:
    while os.getppid() == parent:
        received = signal.sigtimedwait(_SIGNALS, 0.5)
        if received and received.si_signo == signal.SIGTERM and received.si_pid == parent:
            break
    os._exit(0)
