"""What a preemption needs of loader workers that `loader_shield` has not reached by itself."""

import contextlib
import functools
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

from busrun.loader_shield import preempting_signals, run_shielded, start_method
from busrun.state.instances import instances_of
from busrun.torch_compat.loaders import IteratorWithWorkers, is_worker_loop, workers_of


@functools.cache
def shield_unforked_workers() -> None:
    """They inherit no hook, and a script may make their loader at any time."""
    start_plainly = BaseProcess.start

    def start(process: Any) -> None:
        method = getattr(process, "_start_method", None) or start_method()
        if method == "fork" or not is_worker_loop(getattr(process, "_target", None)):
            return start_plainly(process)
        process._target = functools.partial(run_shielded, process._target)
        with (
            _inheriting_blocked_signals() if method == "spawn" and sys.platform == "linux" else contextlib.nullcontext()
        ):
            return start_plainly(process)

    BaseProcess.start = start  # type: ignore[method-assign,assignment]


@contextlib.contextmanager
def _inheriting_blocked_signals() -> Iterator[None]:
    """A spawned worker imports torch for seconds before it runs anything of busrun's."""
    from multiprocessing import resource_tracker

    # Its first start unblocks them.
    resource_tracker.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, preempting_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def take_out_of_group() -> None:
    """Workers that were started before busrun was imported. Only forked ones can be moved."""
    for iterator in instances_of(IteratorWithWorkers) if multiprocessing.active_children() else ():
        for worker in workers_of(iterator):
            with contextlib.suppress(OSError, ValueError):
                if worker.pid and worker.is_alive():
                    os.setpgid(worker.pid, 0)


def overlook_deaths() -> None:
    """Slurm signals every process, whatever its group, and torch raises also for workers that nothing needs."""
    torchs = signal.getsignal(signal.SIGCHLD)

    def handle(number: int, frame: FrameType | None) -> None:
        with contextlib.suppress(RuntimeError):
            torchs(number, frame)  # type: ignore[operator,misc]

    if getattr(torchs, "__module__", "").startswith("torch."):
        signal.signal(signal.SIGCHLD, handle)
