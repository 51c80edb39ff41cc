import pytest

from tests.support import PATIENCE


@pytest.fixture
def start(live, ranks):
    """A trainer on the live bus, which holds at its start."""

    def start(job, size=0, name="trainer", **keywords):
        started = ranks(size, job, bus=live.path, name=name, start_interrupted=True, **keywords)
        live.joined(_AsProcess(started), name, "interrupted")
        live.client.wait(name, state="interrupted", timeout=PATIENCE)
        return started

    return start


class _AsProcess:
    def __init__(self, ranks):
        self._ranks, self.pid = ranks, ranks.processes[0].pid

    @property
    def output(self):
        return self._ranks.output()

    def poll(self):
        return self._ranks.processes[0].exitcode


@pytest.fixture
def history(live):
    def history(name="trainer"):
        records = live.client.metrics(name)
        return [
            (each.step, each.rank, {key: x for key, x in each.values.items() if key != "seconds"}) for each in records
        ]

    return history
