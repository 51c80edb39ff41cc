"""What a preemption needs of loader workers that `loader_shield` has not reached by itself."""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable
from types import FrameType

from busrun.loader_shield import raise_shield
from busrun.state.instances import instances_of
from busrun.torch_compat.loaders import IteratorWithWorkers, workers_of


def start_shielded(own_start: Callable[[int], None] | None, worker_id: int) -> None:
    """A `worker_init_fn`, for workers that are not forked."""
    raise_shield()
    if own_start:
        own_start(worker_id)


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
