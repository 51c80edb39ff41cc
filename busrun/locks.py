"""A lock file that also holds between hosts where each has its own locks: Lustre's `localflock`, NFS's `nolock`."""

import contextlib
import os
import threading
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from busrun.heartbeat import beat, living_host

BEAT_SECONDS = 2.0


class Lock:
    def __init__(self, path: Path, patience: float) -> None:
        """Takes it. Raises Timeout if it is held, and OSError if it cannot be made."""
        # Before one is made anew, which its holder would take for a sign that the directory is another's now.
        if not os.access(path, os.F_OK) and _is_held_elsewhere(path):
            raise Timeout(str(path))
        self._lock = FileLock(path, timeout=patience, thread_local=False)
        self._lock.acquire()
        self._released, self._process = threading.Event(), os.getpid()
        self._writing = threading.Lock()
        self._holder: int | None = None
        try:
            if _is_held_elsewhere(path):
                raise Timeout(str(path))
        except BaseException:
            self._lock.release()
            raise
        # A full disk must not keep a run from starting.
        with contextlib.suppress(OSError):
            self._holder = os.open(_holder_file(path), os.O_WRONLY | os.O_CREAT, 0o600)
        self._beat()
        threading.Thread(target=self._keep_beating, name="busrun-lock", daemon=True).start()

    def release(self) -> None:
        if os.getpid() == self._process:
            self._released.set()
            with self._writing, contextlib.suppress(OSError):
                holder, self._holder = self._holder, None
                if holder is not None:
                    os.ftruncate(holder, 0)
                    os.close(holder)
        self._lock.release()

    def _keep_beating(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            self._beat()

    def _beat(self) -> None:
        with self._writing, contextlib.suppress(OSError):
            if self._holder is not None:
                os.pwrite(self._holder, beat(), 0)
                # NFS sends what was written when a descriptor is closed.
                os.close(os.dup(self._holder))


def is_held(path: Path) -> bool:
    if not os.access(path, os.F_OK):
        return _is_held_elsewhere(path)
    try:
        with FileLock(path, timeout=0):
            pass
    except Timeout:
        return True
    except OSError:
        return False
    return _is_held_elsewhere(path)


def _is_held_elsewhere(path: Path) -> bool:
    def read() -> bytes | None:
        with contextlib.suppress(OSError):
            return _holder_file(path).read_bytes()
        return None

    def is_dead_here(pid: int) -> bool:
        # The lock itself has shown that, unless its file was deleted.
        return os.access(path, os.F_OK) or pid == os.getpid() or not psutil.pid_exists(pid)

    return living_host(read, BEAT_SECONDS, is_dead_here) is not None


def _holder_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.holder")
