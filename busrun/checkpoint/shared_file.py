"""Knowing that a large file which checkpoints share is still whole, without reading it for each of them."""

import contextlib
import os
import threading
import time
from pathlib import Path
from typing import NamedTuple

from busrun.checkpoint.manifest import digest
from busrun.files import MISSING

_SCRUB_SECONDS = 300.0


class _Stamp(NamedTuple):
    device: int
    inode: int
    size: int
    modified: int
    changed: int
    """Unlike `modified`, no program can set it back. But a link or an unlink moves it too."""


class SharedFile:
    """A write shows in its time stamps. The disk's own damage does not, so it is also scrubbed now and then."""

    def __init__(self, checksum: str) -> None:
        self.checksum = checksum
        self._whole_at: _Stamp | None = None
        self._has_failed_scrub = False
        self._scrubbed_at = time.monotonic()
        self._scrubber: threading.Thread | None = None

    def note_written(self, path: Path) -> None:
        self._whole_at = _stamp_of(path)

    def is_whole(self, path: Path) -> bool:
        stamp = _stamp_of(path)
        if self._has_failed_scrub or (stamp != self._whole_at and digest(path) != self.checksum):
            return False
        self._whole_at = stamp
        return True

    def note_linked(self, path: Path) -> None:
        """After a checkpoint has linked it, and older ones have been deleted."""
        stamp = _stamp_of(path)
        if self._whole_at and self._whole_at._replace(changed=stamp.changed) == stamp:
            self._whole_at = stamp
        if time.monotonic() >= self._scrubbed_at + _SCRUB_SECONDS and not (
            self._scrubber and self._scrubber.is_alive()
        ):
            self._scrubbed_at = time.monotonic()
            # Nothing waits for it: not the next checkpoint, and not a process that has seconds left.
            self._scrubber = threading.Thread(target=self._scrub, args=(path,), name="busrun-scrub", daemon=True)
            self._scrubber.start()

    def _scrub(self, path: Path) -> None:
        try:
            # Its checkpoint may have been deleted or discarded since.
            with contextlib.suppress(*MISSING):
                _drop_from_page_cache(path)
                self._has_failed_scrub |= digest(path) != self.checksum
        except OSError:
            self._has_failed_scrub = True


def _stamp_of(path: Path) -> _Stamp:
    # NFS asks its server when a file is opened, and answers a plain `stat` from its cache.
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
    return _Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _drop_from_page_cache(path: Path) -> None:
    """Or what is read is the memory's copy, and not the disk's."""
    if hasattr(os, "posix_fadvise"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
