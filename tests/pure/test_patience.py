"""The rule of early stopping."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from busrun.protocol.settings import EarlyStopping
from busrun.worker.features.scoring.patience import Count, High, count_score, highs_to_keep, verdict


@pytest.mark.parametrize(
    ("rule", "scores", "stops_at", "best_step"),
    [
        ({"mode": "min"}, [3, 2, 2, 2.5, 0], 4, 2),
        ({"mode": "max"}, [1, 0, 2, 0, 3], None, 5),
        ({"mode": "min"}, [math.nan, 1, math.nan, -math.inf], 4, 2),
        ({"mode": "max"}, [math.nan, math.nan], 2, None),
        ({"mode": "max", "min_delta": 1}, [0, 0.25, 0.5, 9], 3, 3),
        ({"mode": "max", "min_delta": 1}, [0, 0.75, 1.5, 2.25, 3], None, 5),
        ({"mode": "min", "warm_up": 4}, [0, 9, 9, 5, 6, 7], 6, 4),
    ],
)
def test_when_it_stops_and_what_is_best(rule, scores, stops_at, best_step):
    rule, count = EarlyStopping(metric="m", patience=2, **rule), Count()
    for step, value in enumerate(scores, 1):
        # Each twice, as after a restart.
        for _ in range(2):
            count = count_score(rule, count, step, value, "")
    assert (count.last_step if verdict(rule, count) else None, count.best and count.best.step) == (stops_at, best_step)


@given(st.sets(st.integers(0, 20), min_size=1), st.lists(st.integers(0, 20), max_size=3))
def test_whatever_a_return_to_a_checkpoint_makes_the_best_is_kept(steps, checkpoints):
    highs = tuple(High(step, -step, "") for step in sorted(steps))
    kept = highs_to_keep(highs, checkpoints)
    assert len(kept) <= 1 + 2 * len(checkpoints)
    for bound in (20, *checkpoints, *(each - 1 for each in checkpoints)):
        assert [each for each in kept if each.step <= bound][-1:] == [each for each in highs if each.step <= bound][-1:]
