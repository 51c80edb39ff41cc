"""A thread that works through a queue, for whoever must not wait for a disk or a network."""

import collections
import contextlib
import queue
import threading
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

Job = TypeVar("Job")


class JobThread(Generic[Job]):
    """A daemon, unlike those of `concurrent.futures`, so that a second Ctrl-C does not wait for it."""

    def __init__(self, name: str, work: Callable[[Iterable[Job]], None], idle_seconds: float | None = None) -> None:
        """`work` gets all the jobs that have piled up, in order. After `idle_seconds` with none, it gets none."""
        self._work, self._idle_seconds = work, idle_seconds
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, job: Job) -> None:
        self._jobs.put(job)

    def close(self) -> None:
        """It ends after the jobs that it has."""
        self._jobs.put(None)

    def finish(self, patience: float | None = None) -> None:
        """Close it, and return when every job is done."""
        self.close()
        if self._thread.is_alive():
            self._thread.join(patience)

    def _serve(self) -> None:
        is_last = False
        while not is_last:
            pile: collections.deque[Job | None] = collections.deque()
            with contextlib.suppress(queue.Empty):
                pile.append(self._jobs.get(timeout=self._idle_seconds))
            pile.extend(self._jobs.get() for _ in range(self._jobs.qsize()))
            is_last = any(job is None for job in pile)
            self._work(_drain(pile))


def _drain(pile: collections.deque[Job | None]) -> Iterable[Job]:
    """A job may hold a copy of a whole model, so none is kept for the rest of its pile."""
    while pile:
        if (job := pile.popleft()) is not None:
            yield job
