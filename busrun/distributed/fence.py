"""The fence: how ranks that are in the middle of their steps agree on the safe point at which they sync.

Rank 0 closes every rank's next safe point, each says how far it has gone, and all run to the furthest. No rank waits
for another's training thread until then, so none can be waiting while another needs it in a collective. A position is
a number of steps since the last meeting. The safe points around an epoch's closing code, and the one at the end of the
block, are meetings in any case; one of those makes a fence that is under way void.

There are no threads and no sockets here. Call it under one lock.
"""

from collections.abc import Callable
from typing import Any

CLOSE, POSITION, TARGET = "close", "position", "target"


class Fence:
    def __init__(self, size: int, send: Callable[[list[Any]], None]) -> None:
        self.is_sync = False
        self.waits_at_gate = False
        self._size = size
        self._send = send
        self._meetings = 0
        self._last_step = 0
        self._closed_after = -1
        """Fences are known by the number of syncs before them."""
        self._target = -1, 0
        self._positions: list[int] = []

    @property
    def is_closed(self) -> bool:
        return self._closed_after >= self._meetings

    def begin(self, step: int) -> None:
        """On rank 0, which has closed its gate."""
        if not (self.is_sync or self.is_closed):
            self._closed_after, self._positions = self._meetings, [self._position(step)]
            self._send([CLOSE, self._meetings])

    def hear(self, message: list[Any], step: int) -> None:
        """For CLOSE, the gate has to be closed before `step` is read."""
        kind, number, *values = message
        if kind == CLOSE:
            self._closed_after = number
            self._send([POSITION, number, self._position(step)])
        elif kind == TARGET:
            self._target = number, values[0]
        elif number == self._closed_after:
            self._positions.append(values[0])
            if len(self._positions) == self._size:
                self._target = number, max(self._positions)
                self._send([TARGET, *self._target])

    def stops_at(self, step: int) -> bool | None:
        """None while the target is not known."""
        number, position = self._target
        return step - self._last_step >= position if number == self._meetings else None

    def meet(self) -> None:
        """All ranks have come."""
        self._meetings += not self.is_sync
        self.is_sync = True

    def end_sync(self, step: int) -> None:
        self.is_sync, self._last_step = False, step

    def _position(self, step: int) -> int:
        if self.is_sync or self._closed_after > self._meetings:
            # Rank 0 has left a sync a moment sooner than this one.
            return 1
        # One that is not waiting may just have passed this step's safe point.
        return step - self._last_step + (not self.waits_at_gate)
