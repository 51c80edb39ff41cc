"""How large a transfer's chunks are, and how many are on their way."""

import time

from busrun.protocol.messages import CHUNK_BYTES

_MOST_CHUNKS = 8
_SMALL_CHUNK_BYTES = 128 * 1024
# A window of small chunks reaches this with round trips of up to a second.
_FAST_BYTES_PER_SECOND = 10**6


class Pace:
    def __init__(self) -> None:
        self.moved = 0
        self._began = time.monotonic()
        self._allowance = 0
        """None is known at first, and all sites of a round begin at once."""

    def note(self, moved: int, allowance: int | None) -> None:
        self.moved, self._allowance = self.moved + moved, allowance or 0

    def chunk_bytes(self) -> int:
        """Large chunks cost less, but a heartbeat cannot overtake one. On a slow line it would come too late."""
        is_fast = self.moved > _FAST_BYTES_PER_SECOND * (time.monotonic() - self._began)
        return CHUNK_BYTES if is_fast and self._allowance >= 2 * CHUNK_BYTES else _SMALL_CHUNK_BYTES

    def window(self) -> int:
        return min(max(self._allowance // self.chunk_bytes(), 1), _MOST_CHUNKS)
