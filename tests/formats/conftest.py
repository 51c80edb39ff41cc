import json
import os
import shutil
from pathlib import Path

import pytest

import busrun
from tests import nursery
from tests.support import PATIENCE, eventually

RELEASES = sorted({each.parent.parent for each in Path(__file__).parent.glob("*/*/expected.json")})


class Stored:
    """One sample of a release, copied into the test's working directory."""

    def __init__(self, release, directory, processes):
        self._release, self._directory, self._processes = release, directory, processes
        self.bus, self.client = directory / "bus", None
        self.checkpoints = self.bus / "checkpoints" / "trainer"

    def copy(self, name):
        """Returns what the release has made of the same run unbroken, and what it has shown of it."""
        shutil.copytree(self._release / name, self._directory, symlinks=True, dirs_exist_ok=True)
        expected = self._directory / "expected.json"
        return json.loads(expected.read_text()) if expected.exists() else None

    def serve(self):
        file = self.bus / "bus.json"
        if file.exists():
            os.utime(file, (0, 0))
        coordinator = self._processes.busrun("coordinator", "--bus", self.bus, imported=nursery.COMMANDS)

        def is_announced():
            assert coordinator.poll() is None, coordinator.output
            return file.exists() and file.stat().st_mtime

        # Until it is written anew, a stored bus.json names a port that may be anyone's.
        eventually(is_announced, "the coordinator")
        self.client = busrun.connect(self.bus, timeout=PATIENCE)
        return self.client


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def stored(request, tmp_path, processes):
    sample = Stored(request.param, tmp_path, processes)
    yield sample
    if sample.client:
        sample.client.close()
