import pytest
from safetensors.torch import load_file

from tests.federation import jobs
from tests.support import assert_identical, eventually


class Federation:
    def __init__(self, live, ranks):
        self.live, self.bus, self._ranks = live, live.client, ranks

    def site(self, index, job=jobs.site, size=0, **keywords):
        started = self._ranks(size, job, index=index, bus=self.live.path, **keywords)
        pid = started.processes[0].pid
        eventually(lambda: any(each.pid == pid and each.state != "starting" for each in self.bus.status()), "a site")
        return started

    def in_a_process(self, **options):
        return self._ranks.alone(jobs.federate, bus=self.live.path, **options)

    def until(self, name, **fields):
        def is_there():
            found = self.bus.status(f"{name}*")[:1]
            return found and all(getattr(found[0], key) == value for key, value in fields.items()) and found[0]

        return eventually(is_there, f"{name} to have {fields}")

    def column(self, key):
        return [record.values[key] for record in self.bus.metrics("federation")]

    def assert_model(self, expected):
        assert_identical(dict(sorted(self.model().items())), dict(sorted(expected.items())))

    def model(self):
        return load_file(self.live.path / "federation.safetensors")


@pytest.fixture
def federation(live, ranks):
    return Federation(live, ranks)
