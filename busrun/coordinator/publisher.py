"""The subscriber channel. Subscribers read the journal from a cursor of their own, so none can miss or repeat."""

import contextlib
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from busrun.coordinator.directory_guard import DirectoryGuard
from busrun.coordinator.effects import DropBlobs, FileRecords, Publish, Remember, Route, Send, SendWhenStored
from busrun.coordinator.journal import FAILURES
from busrun.coordinator.rows import SPAN_BYTES, published
from busrun.notices import say
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Error, Progress, Read, Reply
from busrun.protocol.records import check_rows

MOST_UNWRITTEN = 10_000
_TENDING_SECONDS = 0.9


@dataclass(frozen=True)
class Reading:
    route: Route
    request: Read


@dataclass(frozen=True)
class Gone:
    """A subscriber's parked request would otherwise be tried at every write, until an event matched it."""

    route: Route


class Closing:
    """The bus's work is over: subscribers are to be told so when they have read everything."""


Job = Publish | FileRecords | Remember | DropBlobs | SendWhenStored | Reading | Gone | Closing


class Publisher:
    def __init__(
        self, guard: DirectoryGuard, answer: Callable[[Send], None], drop: Callable[[DropBlobs], None]
    ) -> None:
        self._answer = answer
        self._guard, self._journal = guard, guard.journal
        self._next_tending = time.monotonic() + _TENDING_SECONDS
        self._drop = drop
        self._events: list[Publish] = []
        self._memories: dict[tuple[str, str], Remember] = {}
        self._promises: list[Send] = []
        self._readers: dict[Route, Read] = {}
        self._failing = False
        self._dropped = 0
        self._closed = False

    def work(self, pile: Iterable[Job]) -> None:
        """Also to be called about once a second with no jobs."""
        jobs = list(pile)
        for job in jobs:
            match job:
                case Publish():
                    self._events.append(job)
                case FileRecords():
                    self._take_records(job)
                case Remember():
                    self._memories[job.topic, job.name] = job
                case SendWhenStored():
                    self._promises.append(job.send)
                case Reading():
                    self._take_reading(job)
                case Gone():
                    self._readers.pop(job.route, None)
                case Closing():
                    self._closed = True
        self._store()
        if time.monotonic() > self._next_tending:
            self._guard.tend()
            self._next_tending = time.monotonic() + _TENDING_SECONDS
        elif any(isinstance(job, Reading) and job.request.after == 0 for job in jobs):
            self._guard.take_in_spilled()
        # Only now, or a successor could remember weights that are gone. A write that failed needs their room.
        for job in jobs:
            if isinstance(job, DropBlobs):
                self._drop(job)
        for route, request in list(self._readers.items()):
            self._read(route, request)
        self._compact(sum(len(job.message.rows) for job in jobs if isinstance(job, FileRecords)), not jobs)

    def _compact(self, new_bytes: int, is_idle: bool) -> None:
        """Last, and little more than has come: a journal of format 1 takes many turns."""
        with contextlib.suppress(*FAILURES, BusrunError):
            for _ in range(new_bytes // SPAN_BYTES + 2):
                if not self._failing and self._journal.is_due_for_compaction():
                    self._journal.compact()
            if is_idle and not self._failing:
                self._journal.trim()

    def _take_reading(self, job: Reading) -> None:
        if job.route in self._readers:
            text = "this connection has a read outstanding. Wait for that first."
            self._answer(Send(job.route, Error(id=job.request.id, code=BusrunError.code, message=text)))
            return
        self._readers[job.route] = job.request
        if self._failing and job.request.after == 0:
            text = "the coordinator cannot write its journal at present, so the newest records are missing."
            self._answer(Send(job.route, Progress(id=job.request.id, text=text)))

    def _take_records(self, job: FileRecords) -> None:
        message = job.message
        try:
            check_rows(message.rows)
        except BusrunError as error:
            self._answer(Send(job.route, Error(id=message.id, code=error.code, message=str(error))))
            return
        self._events.append(published(message, job.worker, job.rank, time.time()))
        self._promises.append(Send(job.route, Reply(id=message.id)))

    def _store(self) -> None:
        try:
            if self._events or self._memories:
                self._journal.write(self._events, self._memories.values())
        except FAILURES as error:
            # Workers hear nothing meanwhile, so they keep their records and send no more than a window of them.
            if not self._failing:
                say(f"cannot write the journal: {error}. Commands still work, and writing is tried every second.")
            self._failing = True
            self._drop_excess()
            return
        if self._failing:
            dropped = f" {self._dropped} changes of state and commands are missing from it." if self._dropped else ""
            say(f"the journal is being written again.{dropped}")
            self._dropped = 0
        for promise in self._promises:
            self._answer(promise)
        self._events, self._memories, self._promises, self._failing = [], {}, [], False

    def _drop_excess(self) -> None:
        """Records and branches are bounded by their senders' quota, and are promised."""
        spare = [each for each in self._events if each.event.kind in ("state", "command")]
        if oldest := {id(each) for each in spare[:-MOST_UNWRITTEN]}:
            self._events = [each for each in self._events if id(each) not in oldest]
            self._dropped += len(oldest)

    def _read(self, route: Route, request: Read) -> None:
        del self._readers[route]
        try:
            events, cursor, newest, missing = self._journal.read(request)
        except BusrunError as error:
            self._answer(Send(route, Error(id=request.id, code=error.code, message=str(error))))
            return
        if request.follow and not (events or missing) and cursor == newest and not self._closed:
            self._readers[route] = request.replace(after=cursor)
            return
        closed = self._closed and cursor == newest
        self._answer(
            Send(
                route, Reply(id=request.id, events=events, cursor=cursor, newest=newest, closed=closed, missing=missing)
            )
        )
