"""Reading a log that may still be growing."""

import collections
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

# A progress bar may never end its line, which would otherwise be read anew, and ever longer, at each look.
_MOST_LINE_BYTES = 1024 * 1024


class Tail:
    def __init__(self, path: Path, offset: int = 0) -> None:
        self._path, self._offset = path, offset

    def read(self, last: int | None, to_the_end: bool) -> Iterable[str]:
        """The lines since the last call. One that has no end yet waits for that, unless it is `to_the_end`."""
        lines = self._new_lines(to_the_end)
        return lines if last is None else collections.deque(lines, maxlen=last)

    def _new_lines(self, to_the_end: bool) -> Iterator[str]:
        # Somebody may delete or empty it to make room.
        try:
            file = self._path.open("rb")
        except FileNotFoundError:
            self._offset = 0
            return
        with file:
            # No further than it is now: its writer may be quicker than whoever takes the lines.
            size = file.seek(0, os.SEEK_END)
            if size < self._offset:
                self._offset = 0
            file.seek(self._offset)
            while self._offset < size and (line := file.readline(_MOST_LINE_BYTES)):
                if not (line.endswith(b"\n") or to_the_end or len(line) == _MOST_LINE_BYTES):
                    return
                self._offset += len(line)
                # A progress bar redraws its line, of which a terminal would show the last state.
                yield line.rstrip(b"\r\n").rpartition(b"\r")[2].decode(errors="backslashreplace")
