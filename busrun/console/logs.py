"""Reading a log that may still be growing."""

import collections
from collections.abc import Iterable, Iterator
from pathlib import Path


class Tail:
    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def read(self, last: int | None, to_the_end: bool) -> Iterable[str]:
        """The lines since the last call. One that has no end yet waits for that, unless it is `to_the_end`."""
        lines = self._new_lines(to_the_end)
        return lines if last is None else collections.deque(lines, maxlen=last)

    def _new_lines(self, to_the_end: bool) -> Iterator[str]:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if line.endswith(b"\n") or to_the_end:
                    self._offset += len(line)
                    # A progress bar redraws its line, of which a terminal would show the last state.
                    yield line.rstrip(b"\r\n").rpartition(b"\r")[2].decode(errors="backslashreplace")
