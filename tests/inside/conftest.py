from pathlib import Path

import pytest

from tests import nursery
from tests.support import SCRIPTS


def takes(**seconds):
    for part, each in seconds.items():
        Path("next").write_text(str(each))
        Path("next").replace(part)


@pytest.fixture
def slow(live, processes):
    def start(state="running", **env):
        env = {"HELD": 1, **env} if state == "interrupted" else env
        process = processes.start(SCRIPTS / "slow.py", imported=nursery.WITH_TORCH, BUSRUN_BUS=live.path, **env)
        live.joined(process, "trainer", state)
        return process

    return start
