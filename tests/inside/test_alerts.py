import http.server
import json
import os
import socket
import sys
import threading

import pytest

import busrun
from busrun.coordinator.alert_sender import AlertSender
from busrun.coordinator.effects import Alert
from busrun.protocol.masking import masked_text
from tests import nursery
from tests.inside.conftest import takes
from tests.pure.test_coordinator import Bench, m, snapshot
from tests.support import PATIENCE, SCRIPTS, cli, eventually

SECRET = "s3cr3t-topic"


class Listening(Bench):
    def __init__(self, memory=None):
        super().__init__(memory, alerts_of="runs/a")

    def report(self, *arguments, route=b"a", **fields):
        self.say(route, m.Report(snapshot=snapshot("a", *arguments, **fields)))

    def told(self, seconds=0):
        self.after(seconds)
        alerts, self.effects = [each for each in self.effects if isinstance(each, Alert)], []
        return [each.title.removeprefix("busrun: ") for each in alerts]


def test_a_stall_and_its_end_are_told_once_also_across_coordinators():
    bench = Listening()
    bench.join("a")
    for seconds in (31, 32):
        bench.report(step=5, stalled_seconds=seconds, place="there")
    assert (bench.told(3), bench.told(3)) == (["a has stalled"], [])
    bench = Listening(bench.memory)
    bench.join("a", step=5, stalled_seconds=50, place="there")
    assert bench.told(3) == []
    bench.report(step=6)
    bench.report("completed", step=7)
    assert bench.told(3) == ["a has recovered", "a has completed"]
    assert Listening(bench.memory).told(20) == []


def test_a_connection_that_heals_is_no_event_and_a_restart_does_not_hide_a_death():
    bench = Listening()
    bench.join("a", step=5)
    bench.turn(bench.state.disconnected, b"a")
    assert bench.told(5) == []
    bench.join("a", step=6)
    assert bench.told(20) == []
    bench.turn(bench.state.disconnected, b"a")
    bench.join("a", incarnation="second", state="starting")
    assert bench.told() == ["a is lost"]
    bench.report(step=3)
    assert bench.told() == []
    bench.report(step=4)
    assert bench.told() == ["a has recovered"]


def test_ranks_that_fail_together_are_one_alert_which_names_the_culprit():
    bench = Listening()
    for rank in range(3):
        bench.join("a", route=b"%d" % rank, rank=rank, world_size=3)
    for rank, blames in ((0, 2), (1, 2), (2, None)):
        bench.report("failed", route=b"%d" % rank, rank=rank, world_size=3, blames=blames, reason="out of memory")
    bench.after(3)
    [alert] = [each for each in bench.effects if isinstance(each, Alert)]
    assert "rank 2 has failed: out of memory" in alert.lines[0] and alert.lines[1].endswith("status a --bus runs/a")


def test_a_recovery_is_told_once_and_an_evaluator_only_if_it_fails():
    bench = Listening()
    bench.join("a")
    recovered = m.Recovered(step=4, action="skip", text="skipped", snapshot=snapshot("a"))
    for name, state in (("good", "completed"), ("bad", "failed")):
        bench.say(b"a", recovered)
        bench.join(name, follows="a")
        bench.say(name.encode(), m.Bye(snapshot=snapshot(name, state, follows="a")))
    assert bench.told(3) == ["a has recovered", "bad has failed"]


@pytest.fixture
def heard():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            server.alerts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.alerts, server.url = [], f"json://127.0.0.1:{server.server_port}/{SECRET}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def assert_is_kept_secret(folder, *texts):
    files = [each for each in folder.rglob("*") if each.is_file()]
    assert files and not [each for each in files if SECRET.encode() in each.read_bytes()]
    assert not [each for each in texts if SECRET in each]


def test_a_run_tells_of_its_stall_its_recovery_and_its_end(heard, processes, tmp_path):
    takes(validation=-1)
    run = processes.busrun("run", SCRIPTS / "slow.py", "--alert", heard.url, LEAST_SECONDS=1, EPOCHS=3)
    [stall] = eventually(lambda: heard.alerts)
    assert (
        "slow.py" in stall["message"] and f"Next: busrun stack trainer --bus {tmp_path}/runs/slow" in stall["message"]
    )
    takes(validation=0, other=0.03)
    run.ends()
    happened = [each["title"].removeprefix("busrun: trainer has ") for each in heard.alerts]
    assert happened == ["stalled", "recovered", "completed"]
    assert_is_kept_secret(tmp_path, cli("show", "runs/slow").stdout)


def test_a_script_that_hosts_its_own_bus_goes_by_the_variable(heard, processes, tmp_path):
    script = processes.start(SCRIPTS / "plain.py", imported=nursery.WITH_TORCH, BUSRUN_ALERT=heard.url, STOP="2 15")
    script.ends(143)
    assert [each["title"] for each in heard.alerts] == ["busrun: trainer was preempted"]
    assert_is_kept_secret(tmp_path)


def test_a_failure_keeps_the_secrets_of_its_script_to_itself(live, monkeypatch):
    def ask(settings):
        raise OSError(settings["api_key"])

    def train(api_key, key, current_pass="layers"):
        with busrun.attach(state={}, bus=live.path):
            try:
                ask({"api_key": f"{SECRET}-4"})
            except OSError as error:
                raise ValueError(f"{api_key}, {os.environ['SERVICE_TOKEN']} or {sys.argv[2]} gave no {key}") from error

    monkeypatch.setenv("SERVICE_TOKEN", f"{SECRET}-1")
    monkeypatch.setattr(sys, "argv", ["train.py", "--password", f"{SECRET}-2"])
    with pytest.raises(ValueError, match=SECRET):
        train(f"{SECRET}-3", "layers.0.weight")
    [failed] = live.client.status()
    assert failed.reason == "ValueError: ***, *** or *** gave no layers.0.weight"
    assert SECRET not in failed.traceback
    assert masked_text("KeyError: 'loss'") == "KeyError: 'loss'"


def test_a_service_that_never_answers_does_not_delay_the_bus(processes, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        url = f"json://127.0.0.1:{deaf.getsockname()[1]}/{SECRET}?rto=1000"
        coordinator = processes.busrun("coordinator", "--bus", "bus", BUSRUN_ALERT=url)
        coordinator.says("Listening")
        processes.script("trainer.py", "bus", epochs=1).ends()
        deaf.settimeout(PATIENCE)
        with deaf.accept()[0], busrun.connect("bus") as bus:
            assert bus.wait("trainer", state="completed", timeout=PATIENCE)
            coordinator.terminate()
            assert "has not been delivered" in coordinator.ends()
    assert_is_kept_secret(tmp_path)


def test_a_reason_goes_out_without_the_environments_secrets(heard, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdef")
    sender = AlertSender(heard.url)
    sender.send(Alert("title", ["401 with hf_abcdef at https://me:tiger@hub"], is_trouble=True))
    assert eventually(lambda: heard.alerts)[0]["message"] == "401 with *** at https://***@hub"
    sender.close()


def test_a_wrong_url_is_refused_without_being_quoted():
    done = cli("coordinator", "--alert", f"nowhere://{SECRET}")
    assert done.returncode == 2 and "not a URL that Apprise can use" in done.stderr and SECRET not in done.stderr


def test_an_alert_that_is_refused_is_named_without_its_url(capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        sender = AlertSender(f"json://127.0.0.1:{closed.getsockname()[1]}/{SECRET}")
        sender.send(Alert("busrun: a has failed", ["why"], is_trouble=True))
        sender.close()
    said = capsys.readouterr().err
    assert "could not be delivered" in said and "a has failed" in said and SECRET not in said
