"""Blobs of weights, as files in the bus directory. The coordinator holds only a few chunks of one."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from busrun.coordinator.effects import DropBlobs, Route, Send
from busrun.coordinator.transfer_budget import TransferBudget
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Error, Get, Put, Reply
from busrun.transport.directory import BusDirectory

ABANDONED_SECONDS = 3600.0


@dataclass(frozen=True)
class Transfer:
    route: Route
    request: Put | Get


@dataclass(frozen=True)
class Sweep:
    """Delete what a sender that died has left behind."""

    in_use: frozenset[str]


Job = Transfer | DropBlobs | Sweep


class Store:
    def __init__(self, bus: BusDirectory, answer: Callable[[Send], None]) -> None:
        self._answer = answer
        self._bus = bus
        self._writers: dict[str, Route] = {}
        self._budget = TransferBudget()
        self._directory.mkdir(exist_ok=True)

    @property
    def _directory(self) -> Path:
        return self._bus.weights

    def work(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            match job:
                case Transfer():
                    self._answer(Send(job.route, self._transfer(job.route, job.request)))
                case DropBlobs():
                    for blob in job.ids:
                        self._delete(self._directory / blob)
                case Sweep():
                    with contextlib.suppress(OSError):
                        for path in self._directory.iterdir():
                            if path.name not in job.in_use and time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                                self._delete(path)

    def _transfer(self, route: Route, request: Put | Get) -> Reply | Error:
        path, allowance = self._directory / request.blob, self._budget.grant(route, time.monotonic())
        try:
            if isinstance(request, Get):
                with path.open("rb", buffering=0) as source:
                    chunk = os.pread(source.fileno(), request.size, request.offset)
                return Reply(id=request.id, data=chunk, allowance=allowance)
            if request.offset == 0:
                # It is the first thing that someone deletes to make room.
                self._bus.make()
                self._directory.mkdir(exist_ok=True)
            with path.open("xb" if request.offset == 0 else "ab") as file:
                if request.offset == 0:
                    self._writers[request.blob] = route
                # An evaluator knows the ids of a trainer's blobs, and must not be able to add to them.
                if file.tell() != request.offset or self._writers.get(request.blob) != route:
                    return Error(id=request.id, code=BusrunError.code, message="a chunk of weights is out of order.")
                file.write(request.data)
            return Reply(id=request.id, allowance=allowance)
        except OSError as error:
            if isinstance(request, Put) and not isinstance(error, FileExistsError):
                self._delete(path)
            verb = "read" if isinstance(request, Get) else "store"
            message = f"the coordinator cannot {verb} weights in {self._directory}: {error.strerror}."
            return Error(id=request.id, code=BusrunError.code, message=message)

    def _delete(self, path: Path) -> None:
        self._writers.pop(path.name, None)
        with contextlib.suppress(OSError):
            path.unlink()
