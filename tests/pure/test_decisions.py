"""Small decisions on which nothing may be lost or misread."""

import csv
import io
import signal
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from busrun.adapters.call_sites import Site, StageNote, stages_to_pass
from busrun.checkpoint.since import Change, Since
from busrun.console.spreadsheet import write_csv
from busrun.launch.exits import exit_code_of_run, judge_exit
from busrun.launch.supervisor import Watched
from busrun.protocol.events import BranchEvent, RecordsEvent
from busrun.protocol.records import Mark, Record, pack_rows
from busrun.protocol.snapshot import Snapshot
from tests.pure.records import history

TERM = signal.SIGTERM


@pytest.mark.parametrize(
    ("code", "fields", "own_signal", "expected"),
    [
        (0, {"state": "completed"}, None, 0),
        (1, {"state": "completed"}, None, 1),
        (1, {"state": "terminated", "reason": "it was terminated by force by owner"}, None, 1),
        (137, {"state": "terminated", "forced": True}, None, 0),
        (0, {"state": "failed"}, None, 1),
        (143, {"state": "preempted", "signal": TERM}, None, 143),
        (0, {"state": "preempted", "signal": TERM}, None, 143),
        (1, {"state": "preempted", "signal": TERM}, TERM, 1),
        (-signal.SIGSEGV, {"state": "preempted", "signal": TERM}, None, 1),
        (143, {"state": "failed"}, TERM, 1),
        (143, {"state": "completed"}, None, 1),
        (143, {"state": "completed", "signal": TERM}, None, 143),
        (-TERM, None, TERM, 143),
        (-TERM, None, None, 1),
        (2, None, None, 2),
        (1, None, signal.SIGINT, 130),
        (1, {"state": "running", "memory": 1}, signal.SIGINT, 1),
    ],
)
def test_a_runs_exit_code(code, fields, own_signal, expected):
    snapshot = fields and Snapshot(worker="w", role="trainer", host="h", pid=1, **fields)
    assert exit_code_of_run([judge_exit(code, snapshot, [own_signal] if own_signal else [])], own_signal) == expected


@given(st.lists(st.lists(st.sampled_from(["values.", "step", "=", "'", "\n", "\\n", ";"]), max_size=3).map("".join)))
def test_each_metric_has_a_column_of_its_own(keys):
    values = {key: number + 0.5 for number, key in enumerate(keys)}
    write_csv([Record("w", 0, 1, 2.0, values)], list(values), file := io.StringIO())
    [row] = csv.DictReader(io.StringIO(file.getvalue()))
    assert list(row.values()) == ["w", "0", "1", "2.0", *map(str, values.values())]
    assert "values.step" not in values or row["values.step"] == str(values["values.step"])


def test_no_worker_brings_back_anothers_abandoned_records():
    def records(worker, number):
        rows = pack_rows([(number, 0.0, {"x": 1.0})])
        return RecordsEvent(time=0, worker=worker, rank=0, basis=Mark("first", number), rows=rows)

    def opening(worker, branch, *ancestors):
        return BranchEvent(time=0, worker=worker, branch=branch, ancestors=list(ancestors))

    events = [opening("trainer", "first"), *(records(each, n) for each in ("trainer", "scorer") for n in (1, 2))]
    events += [opening("trainer", "second", Mark("first", 1))]
    for claim in (opening("guest", "first"), opening("guest", "own", Mark("first", 9)), opening("guest", "second")):
        assert [(each.worker, each.step) for each in history([*events, claim])] == [("scorer", 1), ("trainer", 1)]


@given(st.lists(st.sampled_from(["a", "b", "c", "step", "save", "kill"]), max_size=30))
def test_the_last_value_that_was_set_is_the_one_that_a_run_ends_with(moves):
    since, step, applied, params, expected = Since(), 0, 0, {}, {}
    saved = (0, 0, {})

    def repeat(through):
        nonlocal applied
        for change in since.changes:
            if change.number > applied and change.position[0] <= through:
                params.update(change.params)
                applied = change.number

    for value, move in enumerate(moves):
        if move == "step":
            step += 1
        elif move == "save":
            saved = step, applied, dict(params)
        elif move == "kill":
            step, applied, params = *saved[:2], dict(saved[2])
        else:
            applied += 1
            change = Change(number=applied, position=(step, 0, True), params={move: value}, rates={})
            since, params[move], expected[move] = since.with_change(change, saved[1]), value, value
        repeat(step)
    repeat(len(moves))
    assert params == expected


def test_sets_at_one_place_take_the_room_of_one():
    since = Since()
    for number in range(1, 2000):
        since = since.with_change(
            Change(number=number, position=(3, 0, True), params={f"k{number % 2}": number}, rates={}), 0
        )
    assert [each.params for each in since.changes] == [{"k1": 1999, "k0": 1998}]


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ([], 0),
        ([("here", True), ("here", False)], 0),
        ([("other lines", True), ("other count", True), ("here", False)], 2),
        ([("other count", True), ("other count", True)], 2),
        ([("other count", False)], 0),
        ([("other lines", True), ("other lines", False)], 0),
        ([("other path", True), ("other count", False)], 0),
        ([None, ("here", False)], 0),
    ],
)
def test_which_stage_a_call_is(stored, expected):
    here = Site(lines="l", counters="c", values="v")
    sites = {
        "here": here,
        "other lines": here.replace(lines="x"),
        "other count": here.replace(counters="x", values="x"),
        "other path": here.replace(values="x"),
    }
    notes = [each and StageNote(site=sites[each[0]], sources={}, run="run" if each[1] else None) for each in stored]
    assert stages_to_pass(here, notes) == expected


def test_a_scripts_launcher_follows_the_stage_after_one_that_failed():
    watched = Watched(types.SimpleNamespace(plan=types.SimpleNamespace(name="w")))
    for states, followed in ((("failed", "completed"), "w-stage2"), (("completed", "failed"), "w-stage2")):
        stages = zip(("w", "w-stage2"), states, strict=True)
        watched.follow([Snapshot(worker=name, role="trainer", host="h", pid=1, state=each) for name, each in stages])
        assert watched.snapshot.worker == followed
