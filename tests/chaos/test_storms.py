"""`bin/test tests/chaos --seeds 200` makes the long run, which also has stops that outlast the heartbeats."""

from tests.chaos import jobs
from tests.chaos.proxy import Proxy
from tests.chaos.storm import Storm, assert_nothing_runs_in


def pytest_generate_tests(metafunc):
    seeds = metafunc.config.getoption("--seeds")
    metafunc.parametrize("seed", range(seeds) if seeds else (0, 3))


def test_nothing_is_lost(seed, live, ranks, tmp_path, request):
    with Proxy(live.path, tmp_path / "proxy.json") as proxy:
        storm = Storm(seed, live, ranks, proxy, tmp_path / "proxy.json", bool(request.config.getoption("--seeds")))
        storm.rage(rounds=12)
        storm.finish()
        storm.check(ranks(storm.size, jobs.trainer).results()[0])
    live.coordinator.terminate()
    live.coordinator.ends()
    assert_nothing_runs_in(tmp_path)
