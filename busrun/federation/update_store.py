"""Blobs between the coordinator's store and the federation's disk. Beside the store, they cross no socket."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

from busrun.client import blobs
from busrun.client.session import Deadline, Session
from busrun.protocol.errors import BusrunError, NoCoordinator, WrongKey, WrongVersion
from busrun.protocol.messages import Blob
from busrun.protocol.names import new_id

# The coordinator deletes a blob after an hour, and a site may rejoin later than that.
_FRESH_SECONDS = 1800.0


class UpdateStore:
    def __init__(self, session: Session, folder: Path, pack: Callable[[], list[memoryview]]) -> None:
        self._session = session
        self._folder = folder
        self._pack = pack
        self._global: Blob | None = None
        self._stale_at = 0.0
        self.clear()

    def global_blob(self) -> Blob:
        if self._global is None or time.monotonic() > self._stale_at:
            # One that it replaces may still be on its way to a site, and is left to the coordinator.
            self._global, self._stale_at = self._put(self._pack()), time.monotonic() + _FRESH_SECONDS
        return self._global

    def withdraw_global(self) -> None:
        blob, self._global = self._global, None
        self.release(blob)

    def fetch(self, blob: Blob) -> Path:
        """A file that lasts until `clear`."""
        path = self._folder / new_id()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            blobs.download_file(self._session, blob, path, Deadline(None))
        except OSError as error:
            raise CannotKeep(f"cannot keep the sites' updates in {self._folder}: {error.strerror}.") from None
        finally:
            self.release(blob)
        return path

    def release(self, blob: Blob | None) -> None:
        # A site knows the global blob's id, and might give that as its own.
        if blob and not (self._global and blob.id == self._global.id):
            blobs.release(self._session, [blob])

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _put(self, pieces: list[memoryview]) -> Blob:
        try:
            return blobs.upload(self._session, pieces, Deadline(None))
        except (NoCoordinator, WrongKey, WrongVersion):
            raise
        except BusrunError as error:
            raise CannotKeep(f"cannot store the global model: {error}") from None


class CannotKeep(Exception):
    """The federation's own disk has refused. No BusrunError, which would pass for a fault of the site's."""
