"""A thread that does disk work for the server loop, which must never wait for a disk."""

import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from busrun.coordinator.effects import Send

Job = TypeVar("Job")


class Desk(Generic[Job]):
    """Takes jobs in order, all that have piled up at a time."""

    def __init__(self, name: str, answer: Callable[[Send], None]) -> None:
        self._answer = answer
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def is_working(self) -> bool:
        return self._thread.is_alive()

    def submit(self, job: Job) -> None:
        self._jobs.put(job)

    def finish(self) -> None:
        """Return when every job is done."""
        self._jobs.put(None)
        if self._thread.is_alive():
            self._thread.join()

    def work(self, jobs: list[Job]) -> None:
        """Also called about once a second with no jobs."""
        raise NotImplementedError

    def _serve(self) -> None:
        while True:
            try:
                pile = [self._jobs.get(timeout=1)]
            except queue.Empty:
                pile = []
            pile += [self._jobs.get() for _ in range(self._jobs.qsize())]
            jobs = [job for job in pile if job is not None]
            self.work(jobs)
            if len(jobs) < len(pile):
                return
