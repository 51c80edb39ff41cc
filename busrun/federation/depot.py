"""Blobs between the coordinator's store and the federation's disk. Beside the store, they cross no socket."""

import contextlib
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from busrun.client.session import Deadline, Session
from busrun.protocol.errors import BusrunError, NoCoordinator, WrongKey, WrongVersion
from busrun.protocol.messages import Blob, Release, new_id
from busrun.transport import beside, bulk
from busrun.transport.channel import Channel

# The coordinator deletes a blob after an hour, and a site may rejoin later than that.
_FRESH_SECONDS = 1800.0


class Depot:
    def __init__(self, session: Session, folder: Path, pack: Callable[[], list[memoryview]]) -> None:
        self._session = session
        self._store = session.bus.directory.weights if session.bus.directory else None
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

        def download(channel: Channel) -> None:
            with path.open("wb") as file:
                bulk.download_to(channel, blob, file.write)

        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if not self._link(blob, path):
                self._session.attempt(download, Deadline(None))
        except OSError as error:
            raise CannotKeep(f"cannot keep the sites' updates in {self._folder}: {error.strerror}.") from None
        finally:
            self.release(blob)
        return path

    def release(self, blob: Blob | None) -> None:
        # A site knows the global blob's id, and might give that as its own.
        if blob and not (self._global and blob.id == self._global.id):
            with contextlib.suppress(BusrunError):
                self._session.ask(Release(blobs=[blob.id]), Deadline(1.0))

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _link(self, blob: Blob, path: Path) -> bool:
        if self._store is None:
            return False
        try:
            path.hardlink_to(self._store / blob.id)
        except OSError:
            return False
        if (path.stat().st_size, beside.checksum_of(path)) == (blob.size, blob.crc32):
            return True
        # The store may be a copy. A download must not write through the link.
        path.unlink()
        return False

    def _put(self, pieces: list[memoryview]) -> Blob:
        try:
            return self._session.attempt(lambda channel: bulk.upload(channel, pieces), Deadline(None))
        except (NoCoordinator, WrongKey, WrongVersion):
            raise
        except BusrunError as error:
            raise CannotKeep(f"cannot store the global model: {error}") from None


class CannotKeep(Exception):
    """The federation's own disk has refused. No BusrunError, which would pass for a fault of the site's."""
