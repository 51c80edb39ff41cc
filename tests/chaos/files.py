"""What can befall a run's files without taking anything that it cannot do without."""

import contextlib
import shutil
import time
from pathlib import Path

from busrun.checkpoint.manifest import entries_in
from tests.support import eventually


class Files:
    def __init__(self, disk, live):
        self.checkpoints = disk.path / "checkpoints"
        self._disk, self._live, self._bus = disk, live, live.path
        self._spoilt = None

    @property
    def has_spoilt_a_checkpoint(self):
        return self._spoilt is not None

    def fill_for(self, seconds):
        if self._disk.is_mounted:
            with self._disk.full():
                time.sleep(seconds)

    def harm(self, victim, how):
        # The run may replace or prune the same file meanwhile.
        with contextlib.suppress(FileNotFoundError):
            getattr(self, f"_harm_{victim.replace(' ', '_')}")(_delete if how == "delete" else _damage)

    def _harm_connection_file(self, harm):
        path = self._bus / "bus.json"
        before = path.read_bytes()
        harm(path)
        # A process that starts needs it.
        eventually(lambda: path.exists() and path.read_bytes() == before, "the connection file to come back")

    def _harm_journal(self, harm):
        path = self._bus / "journal.sqlite"
        if harm is _damage:
            # Its first page, which has no events.
            self._live.kill_coordinator()
            harm(path)
        else:
            harm(length := self._bus / "journal.length")
            harm(path)
            eventually(length.exists, "the journal to come back")

    def _harm_commands(self, harm):
        if (self.checkpoints / "since.spare").exists():
            harm(self.checkpoints / "since.json")

    def _harm_checkpoint(self, harm):
        entries = [each.path for each in entries_in(self.checkpoints)]
        if len(entries) > 2 and self._spoilt not in entries:
            self._spoilt = entries[-1]
            Path("nan").unlink(missing_ok=True)
            harm(self._spoilt if harm is _delete else self._spoilt / "state.pt")

    def _harm_locks(self, harm):
        for path in (self._bus / "coordinator.lock", self.checkpoints / "lock"):
            harm(path)


def _delete(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def _damage(path):
    with path.open("r+b") as file:
        file.write(b"\xa5" * 64)
