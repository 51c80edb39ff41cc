"""Sharing the room for chunks among transfers, so that the coordinator's memory does not grow with their number."""

import collections

from busrun.coordinator.effects import Route
from busrun.transport.sockets import SILENCE_MS

ROOM_BYTES = 16 * 1024 * 1024
# As long as a chunk may take.
_IDLE_SECONDS = SILENCE_MS / 1000


class TransferBudget:
    def __init__(self) -> None:
        self._last_seen: collections.OrderedDict[Route, float] = collections.OrderedDict()

    def grant(self, route: Route, now: float) -> int:
        last_seen = self._last_seen
        last_seen[route] = now
        last_seen.move_to_end(route)
        while next(iter(last_seen.values())) < now - _IDLE_SECONDS:
            last_seen.popitem(last=False)
        return ROOM_BYTES // len(last_seen)
