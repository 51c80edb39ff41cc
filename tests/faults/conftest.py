import signal
from pathlib import Path

import pytest

from tests.faults import jobs
from tests.support import eventually


class Workers:
    def __init__(self, live, ranks):
        self.live, self.bus, self._ranks = live, live.client, ranks

    def start(self, size=0, job=jobs.train, **keywords):
        return self._ranks(size, job, **{"bus": self.live.path, **keywords})

    def held(self, size=0, job=jobs.train, **keywords):
        started = self.start(size, job, start_interrupted=True, **keywords)

        def hold():
            assert all(each.is_alive() for each in started.processes), started.output()
            return {each.pid for each in started.processes} <= {
                each.pid for each in self.bus.status() if each.state == "interrupted"
            }

        eventually(hold, "it to hold")
        return started


def kill(started):
    for rank in range(len(started.processes)):
        started.signal(rank, signal.SIGKILL)
    started.exit_codes()


def paused(name):
    eventually(Path(f"{name}.waits").exists, name)
    return Path(f"{name}.goes").touch


def checkpoint_steps(folder):
    return [int(each.name.rpartition("-")[2]) for each in sorted(Path(folder).glob("[0-9]*-step-*"))]


@pytest.fixture
def workers(live, ranks):
    return Workers(live, ranks)
