"""`bin/test tests/chaos --seeds 300` makes the long run, which also has stops that outlast the heartbeats."""

import contextlib

from tests.chaos import jobs
from tests.chaos.files import Files
from tests.chaos.proxy import to_coordinator
from tests.chaos.storm import Storm, assert_nothing_runs_in
from tests.disks import Disk
from tests.support import LiveBus, long


def pytest_generate_tests(metafunc):
    seeds = metafunc.config.getoption("--seeds")
    metafunc.parametrize("seed", range(seeds) if seeds else (0, long(3)))


def test_nothing_is_lost(seed, processes, ranks, tmp_path, request):
    with Disk(tmp_path / "disk", size="64m") as disk:
        live, file = LiveBus(processes, disk.path / "bus"), tmp_path / "proxy.json"
        with contextlib.closing(live.client), to_coordinator(live.path, file) as proxy:
            storm = Storm(seed, live, ranks, proxy, file, Files(disk, live), bool(request.config.getoption("--seeds")))
            storm.rage(rounds=12)
            storm.finish()
            storm.check(lambda only: ranks(storm.size, jobs.trainer, only=only).results()[0]["weights"])
        live.coordinator.terminate()
        live.coordinator.ends()
    assert_nothing_runs_in(tmp_path)
