import pytest

import busrun
from busrun.protocol.errors import NoCoordinator
from tests.chaos.proxy import to_coordinator
from tests.support import PATIENCE, cli, eventually, in_background, json_lines


def test_a_tunnel_whose_coordinator_is_down_is_not_taken_for_a_wrong_key(live, tmp_path):
    with to_coordinator(live.path, tmp_path / "tunnel.json"), busrun.connect("tunnel.json") as bus:
        live.kill_coordinator()
        with pytest.raises(NoCoordinator, match="hangs up, as a tunnel does"):
            busrun.connect("tunnel.json", timeout=0)
        live.start_coordinator()
        assert bus.status(timeout=PATIENCE) == []


def test_a_worker_may_start_behind_a_tunnel_before_its_coordinator(live, processes, tmp_path):
    with to_coordinator(live.path, tmp_path / "tunnel.json"):
        live.kill_coordinator()
        trainer = processes.script("trainer.py", tmp_path / "tunnel.json", attach={"start_interrupted": True})
        trainer.says("hangs up, as a tunnel does")
        assert "wrong key" not in cli("status", "--bus", "tunnel.json").stderr
        live.start_coordinator()
        live.joined(trainer, "trainer", "interrupted")


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_command_outlasts_a_break_of_its_clients_connection(live, tmp_path, has_begun):
    trainer = live.held_trainer(block_in=1)
    if not has_begun:
        live.client.resume("trainer")
        trainer.says("blocked")
    with to_coordinator(live.path, tmp_path / "tunnel.json") as proxy, busrun.connect("tunnel.json") as bus:
        bus._session.tell = (told := []).append
        stepping = in_background(bus.step, "trainer", 3, timeout=PATIENCE)
        eventually(lambda: told)
        proxy.is_up = False
        proxy.cut()
        if not has_begun:
            eventually(lambda: json_lines(cli("commands", "--json", "--bus", live.path).stdout)[1:], "its withdrawal")
        proxy.is_up = True
        if not has_begun:
            eventually(lambda: sum("waiting for trainer" in each for each in told) == 2, "its second sending")
        (tmp_path / "unblock").touch()
        assert stepping.result(PATIENCE)[0].step == (3 if has_begun else 4)
