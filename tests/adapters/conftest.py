import functools
import importlib

import pytest

from tests.support import eventually

_bare_runs = {}


def _call(name, /, **keywords):
    return getattr(importlib.import_module("tests.adapters.jobs"), name)(**keywords)


class Jobs:
    def __init__(self, request, ranks, tmp_path):
        self._request, self._ranks, self.directory = request, ranks, tmp_path / "checkpoints"

    def start(self, name, size=0, **keywords):
        return self._ranks(size, functools.partial(_call, name), **keywords)

    def alone(self, framework, attach=None, **keywords):
        """With checkpoints, and no bus."""
        attach = {"checkpoint_dir": self.directory, **(attach or {})}
        return self.start("train", framework=framework, attach=attach, **keywords)

    def held(self, framework, attach=None, job="train", **keywords):
        live = self._request.getfixturevalue("live")
        attach = {"bus": live.path, "start_interrupted": True, **(attach or {})}
        started = self.start(job, framework=framework, attach=attach, **keywords)
        process = started.processes[0]

        def is_held():
            assert process.is_alive(), started.output()
            return any((each.pid, each.state) == (process.pid, "interrupted") for each in live.client.status())

        eventually(is_held, "the job to hold")
        return started

    def bare(self, framework, **keywords):
        """The result without busrun."""
        key = repr((framework, keywords))
        if key not in _bare_runs:
            _bare_runs[key] = self.start("train", framework=framework, folder="bare", **keywords).results()[0]
        return _bare_runs[key]


@pytest.fixture
def jobs(request, ranks, tmp_path):
    return Jobs(request, ranks, tmp_path)
