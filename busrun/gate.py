"""The little that the loop looks at between two steps, and the way that other threads get its attention."""

import contextlib
import queue
import sys

NEVER = sys.maxsize
# Python runs a signal's handler on the main thread, but does not wake that thread if another one took the signal.
_SIGNAL_SECONDS = 0.2


class Gate:
    __slots__ = ("_knocks", "attention", "is_wanted", "listeners", "next_stop")

    def __init__(self) -> None:
        self.attention = True
        self.next_stop = NEVER
        """The next step after which something is due."""
        self.is_wanted = False
        """Whether it was this rank's own doing that the gate was closed."""
        self.listeners: list[queue.SimpleQueue[bool]] = []
        """Of other threads that wait for a knock."""
        self._knocks: queue.SimpleQueue[None] = queue.SimpleQueue()

    def knock(self) -> None:
        """For any thread, and for a signal handler: SimpleQueue is the one queue that is reentrant."""
        self.is_wanted = self.attention = True
        for listener in self.listeners:
            listener.put(True)
        if self._knocks.empty():
            self._knocks.put(None)

    def wait(self) -> None:
        if not self.attention:
            with contextlib.suppress(queue.Empty):
                self._knocks.get(timeout=_SIGNAL_SECONDS)
