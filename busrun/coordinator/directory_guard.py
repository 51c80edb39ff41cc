"""A coordinator's hold on its directory: the lock, and the files that it puts back if they are deleted under it."""

import contextlib
import os
import time

from filelock import Timeout

from busrun.coordinator.journal import FAILURES, Journal
from busrun.coordinator.spilled import take_in_spilled
from busrun.folders import is_same_file
from busrun.locks import Lock
from busrun.notices import say
from busrun.protocol.errors import BusrunError
from busrun.transport.credentials import ConnectionFile, Keys
from busrun.transport.directory import BusDirectory

# A deletion of the whole directory has to be over first, or it would fail on the new files.
_SETTLING_SECONDS = 1.5


class AlreadyRunning(BusrunError):
    pass


class DirectoryGuard:
    def __init__(self, directory: BusDirectory) -> None:
        self.directory = directory
        self.journal = Journal(directory, writable=True)
        self.folders: set[int] = set()
        """Those that its connection files have named."""
        self._connection: ConnectionFile | None = None
        self._missing_since: float | None = None
        self._lock, self._lock_status = self._take_lock()
        self._path = directory.path

    def announce(self, keys: Keys, address: str) -> None:
        identity = keys.server.public
        with contextlib.suppress(BusrunError):
            identity = ConnectionFile.read(self.directory.connection_file).identity
        self._connection = ConnectionFile(
            address=address,
            server_key=keys.server.public,
            public_key=keys.owner.public,
            secret_key=keys.owner.secret,
            bus=identity,
        )
        self._write_connection_file()

    def take_in_spilled(self) -> None:
        # The journal's own writes say what is wrong with its disk.
        with contextlib.suppress(*FAILURES, BusrunError):
            if self._is_held():
                take_in_spilled(self.directory, self.journal)

    def tend(self) -> None:
        """About once a second, on the journal's thread."""
        self.take_in_spilled()
        now = time.monotonic()
        with contextlib.suppress(*FAILURES, BusrunError):
            self._missing_since = None if self._is_whole() else self._missing_since or now
            if self._missing_since and now - self._missing_since > _SETTLING_SECONDS:
                self._put_back()
            if self._is_held() and self.directory.path != self._path:
                say(f"the bus {self._path} was renamed or deleted. It goes on in {self.directory.path}.")
                self._path = self.directory.path

    def close(self) -> None:
        with contextlib.suppress(*FAILURES, BusrunError):
            if self.directory.path.is_dir() and not self._is_whole():
                self._put_back()
        self.take_in_spilled()
        with contextlib.suppress(*FAILURES, BusrunError):
            if self._is_held():
                self.journal.shrink()
        self.journal.close()
        self._lock.release()

    def _take_lock(self) -> tuple[Lock, os.stat_result]:
        self.directory.make()
        try:
            # Not at once: a client may be holding it for an instant, to see whether the bus is live.
            lock = Lock(self.directory.lock, patience=0.5)
        except Timeout:
            raise AlreadyRunning(
                f"a coordinator is already running on {self.directory.path}. Use that one, or give --bus another "
                "directory."
            ) from None
        return lock, self.directory.lock.stat()

    def _is_held(self) -> bool:
        return is_same_file(self.directory.lock, self._lock_status)

    def _is_whole(self) -> bool:
        return self._is_held() and self.journal.is_in_place() and self._has_connection_file()

    def _has_connection_file(self) -> bool:
        with contextlib.suppress(BusrunError):
            return self._connection is None or bool(ConnectionFile.read(self.directory.connection_file))
        return False

    def _put_back(self) -> None:
        """Not the keys or the invitations, which are deleted to have them replaced."""
        if not self._is_held():
            if self.directory.lock.exists():
                # The directory was emptied, and is another run's now.
                self.directory.give_up()
            earlier, (self._lock, self._lock_status) = self._lock, self._take_lock()
            earlier.release()
        self.journal.put_back()
        if not self._has_connection_file():
            self._write_connection_file()

    def _write_connection_file(self) -> None:
        assert self._connection
        self.folders.add(folder := self.directory.path.stat().st_ino)
        self._connection.replace(folder=folder).announce(self.directory.connection_file)
