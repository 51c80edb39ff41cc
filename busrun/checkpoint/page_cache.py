"""Checking a large file again and again: on several threads, and in the page cache itself, with no copy."""

import ctypes
import mmap
import os
from pathlib import Path

import xxhash

from busrun.checkpoint.manifest import digest
from busrun.threads import map_on_threads

_WINDOW_BYTES = 64 * 2**20
_MADV_POPULATE_READ = 22
# Unlike `mmap.madvise`, this leaves the GIL to the loop while the disk works.
_madvise = ctypes.CDLL(None, use_errno=True).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class FileCheck:
    def __init__(self, checksum: str) -> None:
        self._checksum = checksum
        self._windows: list[bytes] | None = None
        """Their digests, in a file that had the checksum. That is of the whole, and so work for a single thread."""

    def passes(self, file: Path) -> bool:
        """It reads every byte."""
        try:
            windows = _digests_of_windows(file)
        except (OSError, ValueError):
            # Only Linux 5.14 and later can do that. An error of the disk's own comes again here, with its cause.
            return digest(file) == self._checksum
        if self._windows is None and digest(file) == self._checksum:
            self._windows = windows
        return windows == self._windows


def _digests_of_windows(file: Path) -> list[bytes]:
    with file.open("rb") as stream:
        size = os.fstat(stream.fileno()).st_size

        def digest_from(start: int) -> bytes:
            length = min(size - start, _WINDOW_BYTES)
            with mmap.mmap(stream.fileno(), length, access=mmap.ACCESS_COPY, offset=start) as window:
                # A page that cannot be read is an error here, and would be a SIGBUS in the hash.
                if _madvise(ctypes.addressof(ctypes.c_char.from_buffer(window)), length, _MADV_POPULATE_READ):
                    raise OSError(ctypes.get_errno(), "the file cannot be read into memory")
                (checksum := xxhash.xxh3_128()).update(window)
                return checksum.digest()

        return map_on_threads(digest_from, range(0, size, _WINDOW_BYTES), size)
