"""A process's hold on its checkpoint directory, which may be renamed, deleted or taken by another run under it."""

import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

from filelock import Timeout

from busrun.checkpoint.manifest import entries_in
from busrun.folders import Folder, is_same_file
from busrun.locks import Lock
from busrun.notices import say
from busrun.protocol.errors import BusrunError

LOCK = "lock"


class Claim:
    def __init__(self, home: Callable[[], Path]) -> None:
        """`home` gives the place where a new process of this worker would look."""
        self.moves = 0
        """How often it has found its directory gone or elsewhere."""
        self._home = home
        self._path = home()
        self._held: tuple[Folder, Lock, os.stat_result] | None = None
        self._changing = threading.Lock()

    @property
    def path(self) -> Path:
        """While it is held, a directory that no other run uses. Raises an OSError if no such one can be made."""
        with self._changing:
            if self._held:
                folder, _, lock_status = self._held
                found = folder.find()
                if not (found and is_same_file(found / LOCK, lock_status)):
                    self._renew(found)
                elif found != self._path:
                    self._path, self.moves = found, self.moves + 1
            return self._path

    def find(self) -> Path | None:
        """Where the directory that it holds is now, if that is still its own."""
        held = self._held
        found = held and held[0].find()
        is_anothers = held and found and (found / LOCK).exists() and not is_same_file(found / LOCK, held[2])
        return None if is_anothers else found

    def point_to(self, path: Path) -> None:
        """For the other ranks, which hold nothing."""
        self._path = path

    def acquire(self) -> None:
        try:
            self._take(self._path)
        except Timeout:
            raise BusrunError(
                f"another process is writing checkpoints to {self._path}. End it, or give this worker another name or "
                "checkpoint_dir."
            ) from None
        except OSError as error:
            raise BusrunError(
                f"cannot keep checkpoints in {self._path}: {error.strerror}. Set another checkpoint_dir."
            ) from None

    def release(self) -> None:
        held, self._held = self._held, None
        if held:
            held[1].release()

    def _take(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        lock = Lock(path / LOCK, patience=0.5)
        held = Folder(path), lock, (path / LOCK).stat()
        self.release()
        self._held, self._path = held, path

    def _renew(self, own: Path | None) -> None:
        before, path = self._path, own or self._home()
        self.moves += 1
        # A lock that is not this one is the trace of another process.
        if not ((path / LOCK).exists() or (own is None and entries_in(path))):
            with contextlib.suppress(Timeout):
                self._take(path)
                if own is None:
                    say(f"{before} was deleted, with its checkpoints. The next ones go to {path}.")
                return
        self._take(path.with_name(f"{path.name}.displaced-{os.urandom(4).hex()}"))
        say(f"{path} is another run's now, so this one's checkpoints go to {self._path}.")
