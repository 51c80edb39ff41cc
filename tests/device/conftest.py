import subprocess
import sys

import pytest
import torch
from filelock import FileLock

from tests.device import jobs, simulated


@pytest.fixture(scope="session")
def library(pytestconfig):
    folder = pytestconfig.cache.mkdir(f"simulated-device-{torch.__version__}")
    with FileLock(folder / "building"):
        # torch would wait for ever for a build that was killed.
        (folder / "lock").unlink(missing_ok=True)
        done = subprocess.run([sys.executable, simulated.__file__, folder], capture_output=True, text=True)
    assert done.returncode == 0, f"it takes a C++ compiler and ninja:\n{done.stderr[-4000:]}"
    return done.stdout.splitlines()[-1]


@pytest.fixture
def on_device(ranks, library):
    def start(job, size=0, **keywords):
        return ranks(size, jobs.with_device, library=library, work=job, **keywords)

    return start
