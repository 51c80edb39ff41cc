"""A thread that does a trainer's lesser disk work, in order, behind the loop's back."""

import threading
from collections.abc import Callable, Iterable

from busrun.notices import say
from busrun.threads import JobThread


class DiskThread:
    def __init__(self) -> None:
        self._thread: JobThread[Callable[[], object]] | None = None

    def do(self, job: Callable[[], object]) -> None:
        if self._thread is None:
            self._thread = JobThread("busrun-disk", _work)
            self._thread.start()
        self._thread.submit(job)

    def bookmark(self) -> threading.Event:
        """Set when all that it has been given so far is done."""
        done = threading.Event()
        if self._thread:
            self._thread.submit(done.set)
        else:
            done.set()
        return done

    def wait(self) -> None:
        self.bookmark().wait()

    def close(self) -> None:
        if self._thread:
            self._thread.close()


def _work(jobs: Iterable[Callable[[], object]]) -> None:
    for job in jobs:
        try:
            job()
        except Exception as error:
            say(f"cannot keep the files of scores and best weights in order: {error}")
