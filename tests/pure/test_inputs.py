"""What people give as keywords and arguments, and what the program's own files and messages may hold."""

import enum
import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from busrun.checkpoint.manifest import Damaged
from busrun.checkpoint.since import SINCE, SPARE, Change, Since, read_since, write_since
from busrun.protocol import codec
from busrun.protocol.arguments import parse_arguments, to_wire
from busrun.protocol.inputs import parse_input
from busrun.protocol.messages import Report
from busrun.protocol.model import Invalid
from busrun.protocol.settings import Settings
from busrun.protocol.snapshot import Snapshot
from busrun.transport.credentials import KeyPair, Keys

Key = enum.Enum("Key", {"LOSS": "loss"}, type=str)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"keep": np.int64(2), "keep_every": torch.tensor(5)}, {"keep": 2, "keep_every": 5}),
        ({"checkpoint_dir": Key.LOSS}, {"checkpoint_dir": "loss"}),
        ({"ignore": {"a": 1}.keys()}, {"ignore": ["a"]}),
        ({"ignore": np.array(["a"])}, {"ignore": ["a"]}),
        ({"max_backlog": "1.5 kB"}, {"max_backlog": 1500}),
        ({"max_backlog": "2GiB"}, {"max_backlog": 2**31}),
        ({"max_backlog": 1e9}, {"max_backlog": 10**9}),
        ({"recover": {"metric": Key.LOSS}}, {"recover": {"metric": "loss", "spike": None, "skip": 1, "tries": 3}}),
    ],
    ids=str,
)
def test_settings_become_plain_values(given, meant):
    settings = parse_input(Settings, given)
    assert repr(settings.non_defaults()) == repr(meant) and "Key" not in repr(settings)


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"keep": True}, "keep: it must be a whole number, not true or false"),
        ({"score": "best"}, "score: it must be 'newest' or 'all', not 'best'"),
        ({"ignore": ["a", 1]}, "ignore.1: it must be text"),
        ({"max_backlog": "much"}, "max_backlog: 'much' is not a size"),
        ({"recover": np.ones(2)}, "recover: it must be a table"),
        ({"recover": {"spike": math.nan}}, "recover.spike: it must be a number > 0"),
        ({"early_stopping": {"metric": "loss"}}, "early_stopping.mode: it is missing"),
        ({"early_stopping": {"metrik": "loss"}}, "early_stopping: unknown key 'metrik'. The nearest is 'metric'"),
        ({"early_stopping": {"metric": os.fsdecode(b"\xff"), "mode": "min"}}, "metric: .* is not UTF-8"),
    ],
    ids=ascii,
)
def test_a_wrong_setting_is_named(given, complaint):
    with pytest.raises(Invalid, match=complaint):
        parse_input(Settings, given)


def test_a_commands_arguments_become_plain_values():
    assert to_wire(parse_arguments("pin", {"label": Key.LOSS, "step": 4.0})) == {"label": "loss", "step": 4}
    values = to_wire(parse_arguments("set", {"values": {"betas": (np.float64(0.5), math.inf)}}))
    assert repr(values) == "{'values': {'betas': [0.5, inf]}}"


def test_a_snapshot_crosses_with_counters_that_a_framework_keeps_as_floats():
    counters = {"epoch_length": 4.0, "step": np.int64(3)}
    snapshot = Snapshot(worker="w", role="trainer", state="running", host="h", pid=1, **counters)
    heard = codec.decode_request(*codec.encode(Report(snapshot=snapshot))).snapshot
    assert repr((heard.epoch_length, heard.step)) == "(4, 3)"


def test_a_name_cannot_end_in_a_line_break():
    with pytest.raises(Invalid, match="worker"):
        Snapshot.parse({"worker": "w\n", "role": "trainer", "state": "running", "host": "h", "pid": 1})


def test_the_checksum_of_the_commands_takes_any_number_and_sees_any_change():
    params = {"é": [1e21, 1e-7, math.inf, -0.0]}
    change = Change(number=1, position=(3, 0, True), params=params, rates={"optimizer": (3e-5, None)})
    write_since(Path(), Since(changes=[change]), may_use_spare=False)
    assert read_since(Path()).changes == [change]
    Path(SPARE).unlink()
    whole = Path(SINCE).read_text()
    for damaged in (whole.replace("1e-07", "1e-08"), whole.replace("00e9", "d800")):
        Path(SINCE).write_text(damaged)
        with pytest.raises(Damaged):
            read_since(Path())


def test_keys_stay_out_of_a_repr():
    keys = Keys(server=KeyPair.generate(), owner=KeyPair.generate())
    assert keys.owner.secret not in repr([keys, keys.owner])
