"""Checksums of the files that the next checkpoint will link, taken while its state is still being copied."""

import contextlib
import os
import threading
from collections.abc import Sequence
from pathlib import Path

from busrun.checkpoint.manifest import digest


class ReadAhead:
    """For one checkpoint only, since a file may be damaged before the next."""

    def __init__(self, files: Sequence[Path] = ()) -> None:
        self._digests: dict[tuple[int, ...], str] = {}
        self._reader = threading.Thread(target=self._read, args=(files,), name="busrun-read", daemon=True)
        if files:
            self._reader.start()

    def digest(self, file: Path) -> str:
        """Of any file, under any of its names."""
        if self._reader.is_alive():
            self._reader.join()
        return self._digests.get(_version(file.stat())) or digest(file)

    def _read(self, files: Sequence[Path]) -> None:
        for file in files:
            with contextlib.suppress(OSError):
                version = _version(file.stat())
                self._digests[version] = digest(file)


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
