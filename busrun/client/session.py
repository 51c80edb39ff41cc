"""Requests that outlast a broken connection, from any number of threads."""

import contextlib
import numbers
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from busrun.protocol.errors import BusrunError, NoCoordinator, UsageError
from busrun.protocol.messages import Message, Progress, Reply
from busrun.transport.channel import PATIENCE_SECONDS, Broken, Channel
from busrun.transport.directory import BusLocation

RECONNECT_SECONDS = 10.0
"""How long a request that has no time-out waits for a coordinator that went away under it."""

Result = TypeVar("Result")


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) >= 0):
            raise UsageError(f"a time-out is a number of seconds, 0 or more, not {timeout!r}.")
        self.timeout = timeout
        self._end = None if timeout is None else time.monotonic() + float(timeout)

    def left(self) -> float | None:
        return None if self._end is None else max(self._end - time.monotonic(), 0.0)

    def left_or(self, default: float) -> float:
        left = self.left()
        return default if left is None else left

    def left_plus(self, extra: float) -> float | None:
        left = self.left()
        return None if left is None else left + extra


class Session:
    def __init__(self, bus: BusLocation, tell: Callable[[str], None]) -> None:
        self.bus = bus
        self.tell = tell
        """Hears what a request is waiting for."""
        self._idle: list[Channel] = []
        self._closed = False
        self.first_contact = Deadline(0)
        """Until then, a request waits for a coordinator even if it has no time-out of its own."""

    @contextlib.contextmanager
    def channel(self) -> Iterator[Channel]:
        """A connection that no other thread is using."""
        self.check_open()
        try:
            channel = self._idle.pop()
        except IndexError:
            channel = Channel(self.bus, self.check_open)
        try:
            yield channel
        except BaseException:
            # Closing also makes the coordinator withdraw whatever was left outstanding.
            channel.close()
            raise
        self._idle.append(channel)
        if self._closed:
            self.close()

    def attempt(self, exchange: Callable[[Channel], Result], deadline: Deadline) -> Result:
        """Run `exchange` on a live connection, and from its start again each time that the connection breaks."""
        with self.channel() as channel:
            # Even a time-out of 0 leaves room for a handshake.
            channel.connect(max(deadline.left_or(max(PATIENCE_SECONDS, self.first_contact.left_or(0))), 1.0))
            while True:
                try:
                    return exchange(channel)
                except Broken as error:
                    if deadline.left() == 0:
                        raise NoCoordinator(str(error)) from None
                    self.tell("the connection to the coordinator broke; waiting for it to come back")
                    channel.connect(deadline.left_or(RECONNECT_SECONDS))

    def ask(self, request: Message, deadline: Deadline, hear: Callable[[Progress], None] | None = None) -> Reply:
        """For requests that are harmless to repeat."""
        return self.attempt(lambda channel: channel.ask(request, hear or self.hear, deadline.left_plus(1.0)), deadline)

    def is_connected(self) -> bool:
        """Whether an idle connection is up. That is much cheaper to know than who holds a lock."""
        with self.channel() as channel:
            return channel.is_sound()

    def hear(self, progress: Progress) -> None:
        self.tell(progress.text)

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def check_open(self) -> None:
        if self._closed:
            raise BusrunError("this connection was closed. Use it inside its `with` block, or call connect() again.")
