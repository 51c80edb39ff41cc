"""Keys of their own for other machines and people, and what each role may do."""

import errno
import json
import stat
import threading
from pathlib import Path

import pytest
import torch

import busrun
from busrun.client.session import Deadline
from busrun.protocol import messages as m
from busrun.protocol.access import permitted
from busrun.protocol.snapshot import Snapshot
from busrun.transport import invitations
from busrun.transport.credentials import Guests
from busrun.transport.directory import BusDirectory
from tests.support import PATIENCE, SCRIPTS, cli, eventually, in_background, json_lines


def invite(live, name, role):
    done = cli("invite", name, "--role", role, "--out", f"{name}.json", "--bus", live.path)
    assert done.returncode == 0, done.stderr
    return Path(f"{name}.json")


def work(file, stop, **keywords):
    with busrun.attach(state={"model": torch.nn.Linear(1, 1)}, bus=file, **keywords) as run:
        for _ in run.batches(range(10**9)):
            run.log(loss=1.0)
            if stop.wait(0.01):
                break
    return run


def test_each_role_does_what_it_may_and_a_revoked_key_nothing(live):
    files = {
        role: invite(live, name, role) for name, role in (("site", "worker"), ("ops", "operator"), ("fan", "viewer"))
    }
    keys = [json.loads(file.read_text())["secret_key"] for file in (*files.values(), live.path / "bus.json")]
    assert len(set(keys)) == 4 and not any(key in (live.path / "guests.json").read_text() for key in keys)
    assert stat.S_IMODE(files["worker"].stat().st_mode) == 0o600
    stop = threading.Event()
    working = in_background(work, files["worker"], stop)
    other = in_background(work, live.path, stop, name="other")
    clients = {role: busrun.connect(file, timeout=PATIENCE) for role, file in files.items()}
    [snapshot, _] = clients["viewer"].wait(["site", "other"], step=2, timeout=PATIENCE)[::-1]
    assert "/runs/bus-" in snapshot.checkpoint
    assert clients["operator"].interrupt("site")[0].state == "interrupted"
    assert list(clients["operator"].weights("site")) == ["weight", "bias"]
    clients["operator"].resume("site")
    assert [each.worker for each in clients["worker"].status()] == ["site"]
    assert {each.worker for each in clients["worker"].metrics()} == {"site"}
    for role, attempt in (
        ("viewer", lambda bus: bus.interrupt("site")),
        ("viewer", lambda bus: bus.weights("site")),
        ("viewer", lambda _: work(files["viewer"], stop, name="fan")),
        ("operator", lambda _: work(files["operator"], stop, name="ops")),
        ("worker", lambda bus: bus.terminate("other")),
        ("worker", lambda bus: bus.metrics("other")),
        ("worker", lambda _: work(files["worker"], stop, name="another")),
    ):
        with pytest.raises(busrun.BusrunError, match=f"the invitation of the {role}"):
            attempt(clients[role])
    assert (
        "Only a bus's owner"
        in cli("invite", "friend", "--role", "viewer", "--out", "f.json", "--bus", files["operator"]).stderr
    )

    monitor = live.processes.busrun("monitor", "--json", "--bus", files["viewer"])
    monitor.says('"by": "ops"')
    waiting = in_background(clients["viewer"].wait, "other", state="completed")
    for name in ("fan", "site"):
        assert cli("revoke", name, "--bus", live.path).returncode == 0
    [snapshot] = live.client.status("site")
    assert (snapshot.state, snapshot.reason) == ("lost", "its invitation was revoked")
    assert "revoked" in monitor.ends(1).splitlines()[-1]
    with pytest.raises(busrun.BusrunError, match="revoked"):
        waiting.result(PATIENCE)

    live.kill_coordinator()
    assert cli("revoke", "ops", "--bus", live.path).returncode == 0
    live.start_coordinator()
    eventually(lambda: live.client.status("other", timeout=PATIENCE)[0].state == "running")
    # The new coordinator has another port.
    address = json.loads((live.path / "bus.json").read_text())["address"]
    files["operator"].write_text(json.dumps(json.loads(files["operator"].read_text()) | {"address": address}))
    assert "wrong key" in cli("status", "--bus", files["operator"]).stderr
    stop.set()
    assert (working.result(PATIENCE).outcome, other.result(PATIENCE).outcome) == ("completed", "completed")
    for client in clients.values():
        client.close()


def test_a_mistaken_invitation_changes_nothing(live):
    made = cli(
        "invite",
        "site",
        "--role",
        "worker",
        "--address",
        "tunnel:7000",
        "--out",
        "a.json",
        "--json",
        "--bus",
        live.path,
    )
    assert (
        json_lines(made.stdout)[0]["address"]
        == json.loads(Path("a.json").read_text())["address"]
        == "tcp://tunnel:7000"
    )
    before = (live.path / "guests.json").read_text(), Path("a.json").read_text()
    for words, message in (
        (("site", "--out", "b.json"), "invited already"),
        (("new", "--out", "a.json"), "exists already"),
        (("new", "--out", "nowhere/b.json"), "cannot write"),
        (("new", "--out", "b.json", "--address", "0.0.0.0:1"), "the host and the port"),
        (("owner", "--out", "b.json"), "Choose another name"),
    ):
        assert message in cli("invite", *words, "--role", "worker", "--bus", live.path).stderr
    assert "nearest is 'site'" in cli("revoke", "sight", "--bus", live.path).stderr
    assert before == ((live.path / "guests.json").read_text(), Path("a.json").read_text())


def test_an_invitation_that_meets_a_full_disk_says_so_and_leaves_no_file(live, monkeypatch):
    def fill(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Guests, "write", fill)
    with pytest.raises(busrun.BusrunError, match=r"guests\.json: No space left on device"):
        invitations.invite(BusDirectory(live.path), "site", "worker", None, Path("site.json"))
    assert not Path("site.json").exists()


def test_a_worker_cannot_speak_as_another():
    own, other = (
        Snapshot(worker=name, role="evaluator", state="starting", host="h", pid=1) for name in ("own", "other")
    )
    hello = m.Hello(incarnation="i", snapshot=own, commands=[])
    assert permitted("own", "worker", hello) is hello
    for message in (
        hello.replace(snapshot=other),
        hello.replace(follower=m.Follower(name="other", every=1, modules=[])),
        m.Launch(token="t", snapshot=other),
        m.Release(blobs=["b"]),
        m.Rekey(),
    ):
        with pytest.raises(busrun.BusrunError, match="may work under that name"):
            permitted("own", "worker", message)


def test_no_message_makes_a_worker_a_follower_without_the_owners_grant():
    plain = Snapshot(worker="own", role="evaluator", state="waiting", host="h", pid=1)
    follows = plain.replace(follows="other")
    for message in (
        m.Hello(incarnation="i", snapshot=follows, commands=[]),
        m.Launch(token="t", snapshot=follows),
        m.Report(snapshot=follows),
        m.Bye(snapshot=follows),
        m.Ack(outcome=m.Outcome(fate="applied", snapshot=follows)),
        m.Ack(outcome=m.Outcome(fate="applied", snapshot=plain), latest=follows),
    ):
        assert permitted("own", "worker", message, ["other"]) is message
        with pytest.raises(busrun.BusrunError, match="invite it again with --follows other"):
            permitted("own", "worker", message, ["third"])


def test_an_invited_evaluator_gets_the_weights_that_it_was_invited_for(live):
    live.trainer().ends()
    live.trainer(attach={"name": "secret"}).ends()
    done = cli("invite", "scorer", "--role", "worker", "--follows", "trainer", "--out", "s.json", "--bus", live.path)
    assert done.returncode == 0
    refused = live.processes.script("evaluator.py", "s.json", attach={"follows": "secret"})
    assert "does not let it follow 'secret'" in refused.ends(1)
    assert "scoring 30" in live.processes.script("evaluator.py", "s.json").ends()
    with busrun.connect("s.json") as bus:
        assert [each.step for each in bus.metrics()] == [30]
        events = bus._session.ask(m.Read(), Deadline(PATIENCE)).events
    assert {each["worker"] for each in events} == {"scorer", "trainer"}


def test_run_starts_a_script_under_its_invitations_name(live):
    file = invite(live, "site", "worker")
    output = live.processes.busrun("run", SCRIPTS / "trainer.py", "--bus", file).ends()
    assert "site: completed at step 30" in output and "interrupt" not in output
