import pytest

import busrun
from busrun.protocol.errors import NoCoordinator
from tests.chaos.proxy import Proxy
from tests.support import PATIENCE


def test_a_tunnel_whose_coordinator_is_down_is_not_taken_for_a_wrong_key(live, tmp_path):
    with Proxy(live.path, tmp_path / "tunnel.json"), busrun.connect("tunnel.json") as bus:
        live.kill_coordinator()
        with pytest.raises(NoCoordinator, match="hangs up, as a tunnel does"):
            busrun.connect("tunnel.json", timeout=0)
        live.start_coordinator()
        assert bus.status(timeout=PATIENCE) == []
