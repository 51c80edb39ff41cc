import functools
import itertools
import json
import stat
import threading

import msgpack
import pytest
import zmq

import busrun
from busrun.coordinator.server import Coordinator
from busrun.protocol.codec import MOST_REQUEST_BYTES
from busrun.protocol.messages import Read
from busrun.transport.channel import Channel
from busrun.transport.directory import locate
from tests.support import PATIENCE, cli, eventually

SNAPSHOT = {"worker": "w", "role": "trainer", "state": "running", "host": "h", "pid": 1}


@pytest.fixture
def dial(live):
    file = json.loads((live.path / "bus.json").read_text())
    context = zmq.Context()

    def connect(kind=zmq.DEALER, keys=(file["public_key"], file["secret_key"])):
        socket = context.socket(kind)
        socket.rcvtimeo = PATIENCE * 1000
        if keys:
            socket.curve_serverkey = file["server_key"].encode()
            socket.curve_publickey, socket.curve_secretkey = (key.encode() for key in keys)
        monitor = socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        socket.connect(file["address"])
        return socket, monitor

    yield connect
    context.destroy(linger=0)


def next_event(monitor):
    assert monitor.poll(PATIENCE * 1000)
    return int.from_bytes(monitor.recv_multipart()[0][:2], "little")


def ask(socket, **fields):
    socket.send(msgpack.packb({"v": 1, "id": "a", **fields}))
    while (answer := msgpack.unpackb(socket.recv()))["type"] in ("ping", "progress"):
        pass
    return answer


def edited_connection_file(live, tmp_path, **changes):
    path = tmp_path / "edited.json"
    path.write_text(json.dumps(json.loads((live.path / "bus.json").read_text()) | changes))
    return path


def test_secrets_are_for_the_owner_only_and_the_port_for_loopback(live):
    assert {stat.S_IMODE((live.path / name).stat().st_mode) for name in ("bus.json", "keys.json")} == {0o600}
    assert json.loads((live.path / "bus.json").read_text())["address"].startswith("tcp://127.0.0.1:")


@pytest.mark.parametrize("kind", [zmq.DEALER, zmq.SUB])
@pytest.mark.parametrize("has_own_keys", [False, True])
def test_a_peer_without_the_key_is_hung_up_on(live, dial, kind, has_own_keys):
    socket, monitor = dial(kind, [key.decode() for key in zmq.curve_keypair()] if has_own_keys else None)
    assert next_event(monitor) == zmq.EVENT_DISCONNECTED
    assert not socket.poll(0)
    _owner, monitor = dial()
    assert next_event(monitor) == zmq.EVENT_HANDSHAKE_SUCCEEDED


@pytest.mark.parametrize("wrong", ["client", "server"])
def test_a_wrong_key_is_named(live, tmp_path, wrong):
    public, secret = (key.decode() for key in zmq.curve_keypair())
    changes = {"public_key": public, "secret_key": secret} if wrong == "client" else {"server_key": public}
    path = edited_connection_file(live, tmp_path, **changes)
    done = cli("status", "--bus", path)
    assert (done.returncode, "wrong key" in done.stderr) == (1, True)
    with pytest.raises(busrun.BusrunError, match="wrong key"), busrun.attach(state={}, bus=path):
        pass


@pytest.mark.parametrize(("field", "complaint"), [("protocol", "protocol version 2"), ("format", "format version 2")])
def test_a_connection_file_of_another_version_is_named(live, tmp_path, field, complaint):
    with pytest.raises(busrun.BusrunError, match=complaint):
        busrun.connect(edited_connection_file(live, tmp_path, **{field: 2}))


def test_a_peer_of_another_version_is_told_so(live, dial, monkeypatch):
    answer = ask(dial()[0], v=2, type="status")
    assert (answer["type"], answer["code"], answer["id"]) == ("error", "version", "a")

    monkeypatch.setattr("busrun.protocol.codec.VERSION", 0)
    with pytest.raises(busrun.BusrunError, match="coordinator speaks protocol version 1"):
        live.client.status()


def test_malformed_messages_are_refused_and_disturb_nobody(live, dial):
    socket, monitor = dial()
    nested = b"\x91" * 5000 + b"\xc0"
    put = {"v": 1, "id": "a", "type": "put", "blob": "b", "offset": 0}
    misframed = [
        [b"\x80", b"\x80"],
        [msgpack.packb(put), b"a", b"b"],
        [msgpack.packb(put | {"more": "x" * 1024}), b"a"],
        [msgpack.packb(put), bytes(MOST_REQUEST_BYTES + 1)],
    ]
    for frames in ([b""], [b"\xc1"], [nested], [msgpack.packb([{}] * 500_000)], *misframed):
        socket.send_multipart(frames)
        assert msgpack.unpackb(socket.recv())["code"] == "malformed"
    assert ask(socket, type="status", target=7)["code"] == "malformed"
    assert ask(socket, type="get", blob="../keys.json", offset=0)["code"] == "malformed"
    assert "not a live worker's" in ask(socket, type="take")["message"]

    assert ask(socket, type="hello", incarnation="i", snapshot=SNAPSHOT, commands=[], future="field")["type"] == "reply"
    rows = msgpack.packb([[1, 0.0, {"loss": "text"}]])
    assert ask(socket, type="records", mark=["b", 1], basis=None, rows=rows)["code"] == "malformed"

    assert next_event(monitor) == zmq.EVENT_HANDSHAKE_SUCCEEDED
    socket.send(bytes(2 * MOST_REQUEST_BYTES))
    assert next_event(monitor) == zmq.EVENT_DISCONNECTED
    assert live.client.metrics() == []


def test_a_peer_that_asks_too_much_at_once_is_refused_and_disturbs_nobody(live, dial):
    socket, _ = dial()
    deep = functools.reduce(lambda inner, _: [inner], range(64), 1)
    assert "nested more than 64" in ask(socket, type="command", name="set", target=["a"], args={"a": deep})["message"]
    assert "at most 32 globs" in ask(socket, type="status", target=["*"] * 33)["message"]
    for number in range(128):
        socket.send(msgpack.packb({"v": 1, "type": "wait", "id": str(number), "target": ["late"]}))
    assert "not a live worker's" in ask(socket, type="report", snapshot=SNAPSHOT)["message"]
    assert "128 requests unanswered" in ask(socket, type="ping")["message"]
    with busrun.attach(state={}, bus=live.path, name="late") as run:
        list(run.batches(range(1)))
    answers = (msgpack.unpackb(socket.recv()) for _ in itertools.count())
    assert len(list(itertools.islice((each for each in answers if each["type"] == "reply"), 128))) == 128
    assert ask(socket, type="ping")["type"] == "reply"


def test_a_flood_is_hung_up_on_and_others_are_served_meanwhile(live, dial):
    socket, monitor = dial()
    assert ask(socket, type="hello", incarnation="i", snapshot=SNAPSHOT, commands=[])["type"] == "reply"
    assert next_event(monitor) == zmq.EVENT_HANDSHAKE_SUCCEEDED
    slow = SNAPSHOT | {"params": {"a": [0] * 2000}}
    report = msgpack.packb({"v": 1, "id": "a", "type": "report", "snapshot": slow})
    for _ in range(10):
        for _ in range(500):
            socket.send(report)
        assert len(live.client.status(timeout=PATIENCE)) == 1
        if monitor.poll(0):
            break
    assert next_event(monitor) == zmq.EVENT_DISCONNECTED
    live.client.wait("w", state="lost", timeout=PATIENCE)


def test_a_subscriber_has_one_parked_read_and_none_once_it_is_gone():
    bus = locate("bus")
    coordinator, channel = Coordinator(bus.directory), Channel(bus)
    (serving := threading.Thread(target=coordinator.serve)).start()
    try:
        channel.connect(PATIENCE)
        channel.send(Read(target=["nobody"], follow=True))
        with pytest.raises(busrun.BusrunError, match="a read outstanding"):
            channel.ask(Read())
        channel.close()
        eventually(lambda: not coordinator._publisher._readers)
    finally:
        coordinator.stop()
        serving.join()


def test_a_second_coordinator_is_refused(live):
    done = cli("coordinator", "--bus", live.path)
    assert (done.returncode, "already running" in done.stderr) == (1, True)
    busrun.connect(live.path).close()
