"""A thread that does a trainer's lesser disk work, in order, behind the loop's back."""

import queue
import threading
from collections.abc import Callable

from busrun.notices import say


class Clerk:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def do(self, job: Callable[[], object]) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="busrun-clerk", daemon=True)
            self._thread.start()
        self._jobs.put(job)

    def bookmark(self) -> threading.Event:
        """Set when all that it has been given so far is done."""
        done = threading.Event()
        if self._thread:
            self._jobs.put(done.set)
        else:
            done.set()
        return done

    def wait(self) -> None:
        self.bookmark().wait()

    def close(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            except Exception as error:
                say(f"cannot keep the files of scores and best weights in order: {error}")
            # It may hold a copy of a whole model.
            del job
