import math

import pytest

from busrun.console import text
from busrun.dashboard.board import Board
from busrun.dashboard.chart import Brief, Powers
from busrun.dashboard.curves import Curves
from busrun.dashboard.view import View
from busrun.dashboard.workers import cells
from busrun.protocol.events import BranchEvent, CommandEvent, RecordsEvent
from busrun.protocol.records import Mark, pack_rows
from tests.pure.test_coordinator import snapshot


def records(worker, steps, rank=0, basis=None, **values):
    rows = pack_rows([(step, 0.0, {key: each * step for key, each in values.items()}) for step in steps])
    return RecordsEvent(time=0, worker=worker, rank=rank, basis=basis, rows=rows)


def test_a_curve_is_the_mean_over_ranks():
    board = Board()
    board.take_events([records("a", range(1, 4), loss=1.0), records("a", range(1, 4), rank=1, loss=3.0)])
    curve = board.curves.draw("a", "loss", 4)
    assert (curve.steps.tolist(), curve.values.tolist()) == ([1, 2, 3], [2, 4, 6])


def test_a_thinned_curve_keeps_its_spikes_and_its_nans_as_it_grows():
    board, odd = Board(), {777: 50.0, 12_345: -3.0, 15_000: math.nan, 15_001: math.inf, 29_990: 9.0}
    for start in range(0, 30_000, 1000):
        rows = pack_rows([(step, 0.0, {"loss": odd.get(step, 1.0)}) for step in range(start, start + 1000)])
        board.take_events([RecordsEvent(time=0, worker="a", rank=0, basis=None, rows=rows)])
        curve = board.curves.draw("a", "loss", 39)
        assert len(curve.steps) <= 80 and (curve.steps[0], curve.steps[-1]) == (0, start + 999)
    points = dict(zip(curve.steps, curve.values, strict=True))
    assert {step: value for step, value in points.items() if value != 1} == {777: 50, 12_345: -3, 29_990: 9}
    assert (curve.not_finite, curve.not_finite_steps.tolist()) == (2, [15_000])
    assert board.curves.draw("a", "loss", 39, (775, 778)).values.tolist() == [1, 1, 50, 1]


def test_a_view_follows_the_newest_step_until_it_is_moved():
    view = View().zoomed(2, (0, 100)).zoomed(2, (0, 100))
    assert (view.window((0, 100)), view.window((0, 200))) == ((75, 100), (175, 200))
    moved = view.panned(-1, (0, 100)).panned(-1, (0, 100))
    assert (moved.window((0, 200)), moved.zoomed(5, (0, 200)).window((0, 200))) == ((62.5, 87.5), (72.5, 77.5))
    assert moved.panned(1, (0, 100)).panned(1, (0, 100)) == view
    assert moved.zoomed(0.25, (0, 100)) == View() == View().zoomed(2, (0, 0))


@pytest.mark.parametrize("limits", [(-0.1, 0.2), (-1.2, 0.9), (-8.3, 2.2), (-250, 153), (-1e-5, 1e-5)])
def test_a_logarithmic_axis_has_round_values(limits):
    ticks, labels = Powers().get_ticks_and_labels(*limits)
    assert 2 <= len(set(labels)) == len(labels) <= 12
    assert [math.log10(float(each)) for each in labels] == pytest.approx(ticks, abs=1e-7)


def test_a_run_that_starts_over_loses_its_points_and_marks():
    board, applied = Board(), {"args": {}, "by": "owner", "fate": "applied", "message": None}
    board.take_events(
        [
            BranchEvent(time=0, worker="a", branch="old", ancestors=[]),
            records("a", [1, 2], basis=Mark("old", 1), loss=1.0),
            CommandEvent(time=0, worker="a", command="interrupt", snapshot=snapshot("a", step=2), **applied),
        ]
    )
    assert (len(board.curves.draw("a", "loss", 9).steps), list(board.marks["a"])) == (2, [("interrupt", 2)])
    board.take_events([BranchEvent(time=0, worker="a", branch="new", ancestors=[])])
    assert (len(board.curves.draw("a", "loss", 9).steps), board.marks) == (0, {})


def test_a_trainer_is_drawn_with_its_own_evaluators():
    board = Board()
    board.take_status([snapshot("a"), snapshot("b"), snapshot("judge", follows="a")])
    board.take_events([records(name, [1], accuracy=1.0, val_loss=1.0) for name in ("a", "b", "judge")])
    assert board.choose_curves("judge", None) == [("a", "val_loss"), ("judge", "val_loss")]
    assert board.choose_curves("b", ["acc*"]) == [("b", "accuracy")]


def test_a_row_has_the_time_left_and_the_memory():
    running = snapshot("a", step=100, total_steps=8100, memory=1_500_000_000, steps_per_second=2, seconds_left=4000)
    row = cells(running, each_rank=False, is_wide=False)
    assert cells(snapshot("a", stalled_seconds=40), False, False)[1] == "stalled"
    assert row[2:6] == ("100/8100", "2", "1h06m", "1.5 GB")
    assert cells(snapshot("a", dropped_records=7, metrics={"x": 1}), False, False)[-1] == "7 dropped  x=1"
    assert [text.duration(each) for each in (59.4, 61, 90_000)] == ["59s", "1m01s", "1d01h"]


@pytest.mark.parametrize("ticks", [[1000.005, 1000.01, 1000.015], [12_340_000, 12_345_000], [0, 5e-9, 1e-8]])
def test_the_labels_of_an_axis_say_where_its_ticks_are(ticks):
    assert [float(each) for each in Brief().get_labels_for_ticks(ticks)] == ticks


def test_wide_characters_keep_a_table_in_line():
    assert text.columns([("损失", "a"), ("1", "b")]) == ["损失  a", "1     b"]


def test_late_values_join_the_steps_that_a_long_curve_has():
    curves, steps = Curves(), range(1, 60_001)
    batches = [[(step, 0.0, {"loss": 1.0}) for step in steps[start : start + 5000]] for start in range(0, 60_000, 5000)]
    batches.append([(step, 0.0, {"loss": 3.0 + step}) for step in (1, 2, 30_000, 60_000, 60_001)])
    for seq, rows in enumerate(batches):
        curves.add(RecordsEvent(seq=seq, time=0.0, worker="w", rank=int(seq == 12), basis=None, rows=pack_rows(rows)))
        curve = curves.draw("w", "loss", 40_000)
    expected = dict.fromkeys(steps, 1.0) | {1: 2.5, 2: 3.0, 30_000: 15_002.0, 60_000: 30_002.0, 60_001: 60_004.0}
    assert list(zip(curve.steps, curve.values, strict=True)) == list(expected.items())
