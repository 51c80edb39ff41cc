"""A thread with a queue, and work that is done beside the caller's or shared out."""

import collections
import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

Job = TypeVar("Job")
Item = TypeVar("Item")
Result = TypeVar("Result")

# More would only share the memory's bandwidth.
_MOST_THREADS = 4
_LEAST_BYTES_FOR_A_THREAD = 8 * 2**20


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


@contextlib.contextmanager
def meanwhile(work: Callable[[], None]) -> Iterator[None]:
    """Work that needs no GIL, on a thread while the block runs. Its failure is raised at the end."""
    failures: list[Exception] = []

    def run() -> None:
        try:
            work()
        except Exception as error:
            failures.append(error)

    # No executor: a second Ctrl-C must not wait for it, and none takes work while the interpreter ends.
    thread = threading.Thread(target=run, name="busrun-flush", daemon=True)
    thread.start()
    try:
        yield
    except Exception:
        # Whoever clears up after the block must not find the work still writing.
        thread.join()
        raise
    thread.join()
    if failures:
        raise failures[0]


def map_on_threads(work: Callable[[Item], Result], items: Sequence[Item], size: int) -> list[Result]:
    """For work that goes through `size` bytes in all, without the GIL."""
    waiting, results = enumerate(items), {}

    def take_turns() -> None:
        for place, item in waiting:
            results[place] = work(item)

    with contextlib.ExitStack() as helpers:
        for _ in range(min(size // _LEAST_BYTES_FOR_A_THREAD, len(items), os.cpu_count() or 1, _MOST_THREADS) - 1):
            helpers.enter_context(meanwhile(take_turns))
        take_turns()
    return [results[place] for place in range(len(items))]
