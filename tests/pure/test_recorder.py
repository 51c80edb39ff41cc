import math
import random

import pytest

from busrun.gate import Gate
from busrun.protocol.records import unpack_rows
from busrun.state.progress import Progress
from busrun.worker.link.recorder import Recorder


def rows_of(logs, through, has_listener):
    """A listener needs each row as an object, and so turns the quick way for a series off."""
    progress, batches = Progress(), []
    recorder = Recorder(progress, Gate(), batches.append, branches=True)
    if has_listener:
        recorder.listen(lambda _: None)
    for progress.filing_step, values in logs:
        recorder.log(dict(values))
    progress.step, seen = progress.filing_step, []
    for limit in (through, math.inf):
        recorder.flush(limit, wait=False)
        by_step = {}
        for step, when, values in (row for batch in batches for row in unpack_rows(batch.rows)):
            assert when > 1e9
            by_step.setdefault(step, {}).update(values)
        seen.append(ascii((by_step, recorder.latest, recorder.not_finite())))
    return seen


@pytest.mark.parametrize("seed", range(12))
def test_a_long_series_of_one_key_gives_the_same_rows_as_any_other_way(seed):
    draw = random.Random(seed)
    first = draw.choice([1, 300, 2**16 - 3000, 2**32 - 5000])
    logs = [(first + number, {"loss": draw.choice([0.0, draw.random()])}) for number in range(9000)]
    for place in sorted(draw.sample([0, 1999, 2000, 2001, 3999, 4000, 5000], draw.randrange(3)), reverse=True):
        logs.insert(place, (logs[place][0], draw.choice([{"loss": 1.0}, {"other": 2.0}, {"loss": 3, "other": 4.0}])))
    if seed % 3 == 0:
        logs[5500:] = [(step, {"loss": math.nan}) for step, _ in logs[5500:]]
    through = first + draw.choice([1998, 3000, 4000, 9000])
    assert rows_of(logs, through, has_listener=False) == rows_of(logs, through, has_listener=True)
