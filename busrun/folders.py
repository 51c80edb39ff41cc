"""Knowing a directory by what it is and not by its path, which someone may rename, delete or give to another."""

import contextlib
import os
import weakref
from pathlib import Path


class Folder:
    """The directory that is at `path` now. Raises an OSError if there is none."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # While it is open, no new directory can get its inode number.
        self._descriptor = os.open(f"{path}/.", os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._status = os.fstat(self._descriptor)
        self.inode = self._status.st_ino

    def find(self) -> Path | None:
        """Where it is now, or None if it was deleted. Only Linux tells where one has been moved to."""
        if is_same_file(self._path, self._status):
            return self._path
        with contextlib.suppress(OSError):
            # An overlay file system may number a directory anew at the first write to it.
            self._status = os.fstat(self._descriptor)
            for path in (self._path, Path(f"/proc/self/fd/{self._descriptor}").readlink()):
                if is_same_file(path, self._status):
                    self._path = path
                    return path
        return None


def is_same_file(path: Path, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.stat(), status)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:
        # A file system that does not answer is no sign of a change.
        return True
