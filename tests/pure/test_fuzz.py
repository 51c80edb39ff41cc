"""Whatever comes from a peer or a file is taken or refused in words, and never breaks its reader."""

import contextlib
import copy
import json
import struct
import tracemalloc
from pathlib import Path

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from busrun.checkpoint import manifest
from busrun.checkpoint.files import read_checkpoint
from busrun.coordinator.effects import Publish, Remember, Send, SendWhenStored
from busrun.launch.config import load_config
from busrun.protocol import codec, events
from busrun.protocol import messages as m
from busrun.protocol.access import INVITED, permitted
from busrun.protocol.errors import BusrunError, Malformed, UsageError
from busrun.protocol.records import Mark, check_rows, pack_rows
from busrun.state.weights import pack_weights, unpack_weights
from tests.pure.test_coordinator import Bench, snapshot
from tests.support import ROOT


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


ODD = [
    None,
    True,
    -1,
    0,
    1,
    4096,
    2**63 - 1,
    2**64 - 1,
    0.5,
    float("nan"),
    float("inf"),
    [],
    {},
    nested(50),
    nested(250),
]
ODD += ["", "*", "[", "a", "judge", "../..", "\0", "x" * 300, "lost", "starting", "evaluator", ["*"] * 40, {"a": {}}]
DELETE = object()
changes = st.lists(st.tuples(st.integers(0, 999), st.sampled_from([*ODD, DELETE])), max_size=3)


def mutated(value, edits):
    """With some of its values, at any depth, replaced or left out."""

    def places(each):
        for key in each.keys() if isinstance(each, dict) else range(len(each)) if isinstance(each, list) else ():
            yield each, key
            yield from places(each[key])

    value = copy.deepcopy(value)
    found = list(places(value))
    for number, new in edits:
        owner, key = found[number % len(found)]
        with contextlib.suppress(LookupError):
            if new is DELETE:
                del owner[key]
            else:
                owner[key] = new
    return value


MARK = Mark("b", 1)
WEIGHTS = m.Weights(step=1, basis=MARK, modules={"model": m.Blob(id="w", size=1, crc32=1)})
RECORDS = m.Records(mark=MARK, basis=MARK, rows=pack_rows([(1, 0.0, {"a": 1.0})]))
OUTCOME = m.Outcome(fate="applied", snapshot=snapshot("a"), weights=WEIGHTS, result={"a": 1})
MESSAGES = [
    m.Status(target=["a"]),
    m.Wait(id="w", target=["*", "a"], step=1, state="completed", timeout=1),
    m.Command(id="c", name="step", target=["a", "j*"], args={"n": 1}, timeout=1),
    m.Command(id="c", name="weights", target=["*"], pinned={"a": "first"}),
    m.Withdraw(id="c"),
    m.Release(blobs=["w"]),
    m.Launch(token="t", snapshot=snapshot("a", "starting"), guessed=True),
    m.Launch(token="t", snapshot=snapshot("a", "failed")),
    m.Hello(incarnation="i", snapshot=snapshot("a", world_size=2), commands=["step"], token="t"),
    m.Hello(
        incarnation="j",
        snapshot=snapshot("new", follows="a"),
        commands=[],
        follower=m.Follower(name="new", every=1, modules=None),
    ),
    m.Report(snapshot=snapshot("a", params={"lr": 1})),
    m.Report(snapshot=snapshot("judge", "waiting", follows="a")),
    m.Ack(id="c", outcome=OUTCOME, latest=snapshot("a"), records=RECORDS),
    m.Branch(branch="b", ancestors=[MARK]),
    m.Offer(weights=WEIGHTS, followers=["judge"], queued=["judge", "new"], final=True),
    m.Take(),
    m.Scored(weights=WEIGHTS, values={"a": 1.0}),
    m.Bye(snapshot=snapshot("a", "completed"), outcomes={"c": OUTCOME}),
]
sendings = st.tuples(
    st.sampled_from([b"a", b"judge", b"client"]),
    st.sampled_from([msgpack.unpackb(codec.encode(each)[0]) for each in MESSAGES]),
    changes,
    st.sampled_from(["owner"] * 9 + list(INVITED)),
)


@settings(max_examples=300)
@given(st.lists(sendings, min_size=5, max_size=20))
def test_no_message_breaks_the_coordinator_its_journal_or_those_who_read_from_it(script):
    bench = Bench()
    bench.join("a"), bench.join("judge", follows="a", state="waiting")
    for route, fields, edits, access in script:
        with contextlib.suppress(codec.Undecodable, BusrunError):
            message = permitted("a", access, codec.decode_request(msgpack.packb(mutated(fields, edits))))
            bench.say(route, message)
    bench.after(20)
    bench.say(b"other", m.Status(target=["*"]))
    assert {"a", "judge"} <= {each.worker for each in bench.sent(b"other", m.Reply)[0].snapshots}
    for effect in (each.send if isinstance(each, SendWhenStored) else each for each in bench.effects[-300:]):
        if isinstance(effect, Send):
            codec.decode_answer(*codec.encode(effect.message))
        elif isinstance(effect, Publish):
            events.parse_events([msgpack.unpackb(msgpack.packb(effect.event.as_dict()))])
        elif isinstance(effect, Remember):
            msgpack.packb(effect.value.as_dict())
    Bench(bench.memory).after(20)


@pytest.mark.parametrize(
    ("read", "value"),
    [
        (codec.decode_request, {"v": 1, "type": "read", "kinds": [""] * 1000}),
        (codec.decode_request, {"v": 1, "type": "release", "blobs": [1] * 50_000}),
        (codec.decode_request, {"v": 1, "type": "command", "name": "set", "target": ["a"], "args": {"a": [1] * 10**6}}),
        (check_rows, [[]] * 50_000),
    ],
    ids=["kinds", "wrong values", "many values", "rows"],
)
def test_refusing_a_long_message_takes_little_more_than_unpacking_it(read, value):
    frame = msgpack.packb(value)
    tracemalloc.start()
    try:
        with pytest.raises((codec.Undecodable, Malformed)):
            read(frame)
        assert tracemalloc.get_traced_memory()[1] < 12e6
    finally:
        tracemalloc.stop()


def test_a_command_whose_refusal_would_have_no_id_is_not_sent():
    with pytest.raises(UsageError, match="maps and arrays"):
        codec.encode_request(m.Command(name="call", target=["a"], args={"a": [[]] * 50_000}))


@pytest.mark.parametrize("follows", [None, "a", "judge"])
@pytest.mark.parametrize("later", [None, "a"])
def test_an_evaluator_may_say_anything_about_whom_it_follows(follows, later):
    bench = Bench()
    bench.join("a"), bench.join("judge", follows=follows, state="waiting")
    bench.say(b"judge", m.Take())
    bench.say(b"judge", m.Report(snapshot=snapshot("judge", "waiting", follows=later)))
    bench.say(b"a", m.Offer(weights=WEIGHTS, followers=["judge"], queued=["judge"]))
    assert bench.sent(b"a", m.Error) == []


def test_an_offer_costs_no_more_than_its_evaluators_number(monkeypatch):
    bench, looks = Bench(), []
    bench.join("a"), bench.say(b"a", m.Branch(branch="b", ancestors=[]))
    in_use = bench.state.offers.blobs_in_use
    monkeypatch.setattr(bench.state.offers, "blobs_in_use", lambda: looks.append(1) or in_use())
    bench.say(b"a", m.Offer(weights=WEIGHTS, queued=[f"judge-{each}" for each in range(100)]))
    assert (len(looks), in_use(), len(bench.memory["backlog"])) == (1, {"w"}, 100)


def with_header(blob, change):
    [size] = struct.unpack("<Q", blob[8:16])
    header = msgpack.packb(change(msgpack.unpackb(blob[16 : 16 + size], strict_map_key=False)))
    head = blob[:8] + struct.pack("<Q", len(header)) + header
    return bytearray(head + bytes(-len(head) % 64) + blob[16 + size + -(16 + size) % 64 :])


EXTRA = {"pair": (1, b"x"), "array": np.ones(2), "set": {1}, "path": Path("a"), "kind": torch.float16}
BLOB = b"".join(pack_weights({"a": torch.ones(2, 3), "sparse": torch.eye(2).to_sparse(), "extra": EXTRA}))


@settings(max_examples=400)
@given(changes)
def test_any_header_of_weights_is_read_or_refused(edits):
    with contextlib.suppress(Malformed):
        assert isinstance(unpack_weights(with_header(BLOB, lambda header: mutated(header, edits))), dict)


@pytest.mark.parametrize(("count", "complaint"), [(2, "the same bytes"), (1001, "more than 1,000 maps")])
def test_a_small_header_cannot_unfold_into_much_memory(count, complaint, monkeypatch):
    monkeypatch.setattr("busrun.state.weights._MOST_CONTAINERS", 1000)

    def unfolding(header):
        item = header["tree"]["extra"]["array"] if count == 2 else []
        return {**header, "tree": {"a": [item] * count}}

    assert unpack_weights(with_header(BLOB, lambda header: header))["extra"]["pair"] == (1, b"x")
    with pytest.raises(Malformed, match=complaint):
        unpack_weights(with_header(BLOB, unfolding))


@settings(max_examples=150)
@given(changes, st.sampled_from(["state.pt", "/dev/zero", "../../../../../../dev/zero", "\0", "."]))
def test_any_manifest_is_read_or_refused(edits, part):
    stored = next((ROOT / "tests" / "formats" / "cff3f2d" / "loop" / "bus" / "checkpoints" / "trainer").glob("0*"))
    fields = json.loads((stored / manifest.MANIFEST).read_bytes())
    Path(manifest.STATE).write_bytes((stored / manifest.STATE).read_bytes())
    Path(manifest.MANIFEST).write_bytes(
        manifest._seal(mutated(fields | {"parts": {part: fields["state_checksum"]}}, edits))
    )
    with contextlib.suppress(BusrunError):
        assert read_checkpoint(Path()).step == 7


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml, value))}]"
    return "2026-01-01" if value is None else repr(value) if isinstance(value, float) else json.dumps(value)


RULE = {"metric": "loss", "mode": "min", "evaluator": "judge", "patience": 1}
CONFIG = {
    "settings": {"a": 1},
    "federation": {"rounds": 1, "steps": 1, "sites": ["a*"], "deadline": "1s", "early_stopping": RULE, "out": "x"},
    "workers": {
        "a": {"count": 2, "job": "a:b", "settings": {"index": "{index}"}, "env": {"A": "b"}, "signals": ["SIGTERM"]},
        "judge": {"script": "config.toml", "args": ["a"], "follows": "federation", "gpus": [0], "max_backlog": "1GB"},
        "b": {"job": "a:b", "checkpoint_every": "1m", "checkpoint_dir": "a", "params": {"a": 1}},
    },
}


@settings(max_examples=150)
@given(changes)
def test_any_config_is_read_or_refused(edits):
    text = "\n".join(f"{key} = {toml(value)}" for key, value in mutated(CONFIG, edits).items())
    Path("config.toml").write_text(text)
    try:
        assert load_config(Path("config.toml")).names()
    except UsageError as error:
        assert edits
        assert str(error).startswith("config.toml")


@pytest.mark.parametrize("value", ["[" * 5000 + "]" * 5000, "9" * 5000], ids=["deep", "long"])
def test_a_config_that_is_beyond_its_parser_is_refused(value):
    Path("config.toml").write_text(f"[settings]\na = {value}")
    with pytest.raises(UsageError, match=r"config\.toml"):
        load_config(Path("config.toml"))
