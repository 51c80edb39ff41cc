"""Blocking requests over a connection that may break."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from busrun.protocol.errors import NoCoordinator, error_from_wire
from busrun.protocol.messages import Error, Message, Progress, Reply
from busrun.transport.dialer import Dialer, Line, RefusalWatch
from busrun.transport.directory import BusLocation

PATIENCE_SECONDS = 3.0

Request = TypeVar("Request", bound=Message)


class Broken(NoCoordinator):
    """The connection broke with a request outstanding. Connecting again may well work."""


class Channel:
    """One connection, for one thread at a time."""

    def __init__(self, bus: BusLocation, check: Callable[[], None] = lambda: None) -> None:
        """`check` is called several times a second while waiting, and may raise to end the wait."""
        self.bus = bus
        self._dialer = Dialer(bus)
        self._check = check

    @property
    def is_connected(self) -> bool:
        return self._dialer.connected

    def is_sound(self) -> bool:
        return self._dialer.connected and self._dialer.is_sound()

    def connect(self, patience: float = PATIENCE_SECONDS) -> None:
        start = time.monotonic()
        # An idle connection may have broken unnoticed.
        if not self._dialer.is_sound():
            self._dialer.poll(0)
        refusal = RefusalWatch()
        while not self._dialer.connected:
            self._check()
            refusal.raise_if_lasting(self._dialer)
            if time.monotonic() - start > patience:
                raise self._dialer.problem
            self._dialer.poll(0.1)

    def send(self, message: Message) -> None:
        self._dialer.send(message)

    def ask(
        self, request: Message, progress: Callable[[Progress], None] = lambda _: None, timeout: float | None = None
    ) -> Reply:
        self._dialer.send(request)
        return self.answer(request.id, progress, timeout)

    def answer(
        self, request_id: str, progress: Callable[[Progress], None] = lambda _: None, timeout: float | None = None
    ) -> Reply:
        """Wait for the end of a request. Raises the coordinator's refusal, or `Broken`."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            for message in self.receive():
                if message.id != request_id:
                    continue
                if isinstance(message, Progress):
                    progress(message)
                else:
                    return _reply_or_raise(message)
            if deadline is not None and time.monotonic() > deadline:
                raise Broken(f"no coordinator for {self._dialer.bus}: it is connected, but does not answer.")

    def ask_many(self, requests: Iterable[Request], window: Callable[[], int]) -> Iterator[tuple[Request, Reply]]:
        """Keep `window()` requests outstanding, and yield each with its reply."""
        remaining = iter(requests)
        outstanding: dict[str, Request] = {}
        while True:
            while len(outstanding) < window() and (request := next(remaining, None)):
                outstanding[request.id] = request
                self._dialer.send(request)
            if not outstanding:
                return
            for message in self.receive():
                if message.id in outstanding:
                    yield outstanding.pop(message.id), _reply_or_raise(message)

    def close(self) -> None:
        self._dialer.close()

    def receive(self) -> Iterator[Message]:
        """What arrives within a moment, which may be nothing."""
        self._check()
        if self._dialer.connected:
            yield from (item for item in self._dialer.poll(0.1) if not isinstance(item, Line))
        if not self._dialer.connected:
            problem = self._dialer.problem
            raise Broken(str(problem)) if isinstance(problem, NoCoordinator) else problem


def _reply_or_raise(message: Message) -> Reply:
    if isinstance(message, Error):
        raise error_from_wire(message.code, message.message)
    assert isinstance(message, Reply), message
    return message
