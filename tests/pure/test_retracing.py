"""A stream that is replayed gets the random numbers that it had between the steps."""

import itertools
import random

import numpy as np
import pytest
import torch

from busrun.data import retracing
from busrun.data.feed import Notes
from busrun.notices import BusrunWarning
from busrun.state.randomness import generator_states, restore_global_states

DRAWS = {"torch": lambda n: int(torch.randint(n, ())), "numpy": np.random.randint, "python": random.randrange}


def buffered(draw):
    waiting = []
    for item in itertools.count():
        waiting.append(item)
        if len(waiting) == 200:
            yield waiting.pop(draw(200))


def in_shards(draw):
    for first in itertools.count(0, 50):
        yield from sorted(range(first, first + 50), key=lambda _: draw(1000))


def replayed_and_unbroken(stream, draw, steps):
    noted, notes = retracing.Retracing(), Notes(None, None)
    source = stream(draw)
    for _ in itertools.islice(noted.noting(source, 0, notes, is_plain=False, is_stream=True), steps):
        draw(7)
    saved, at_checkpoint = noted.capture(is_placed=False), generator_states()
    unbroken = list(itertools.islice(source, 60))
    source = retracing.Retracing(saved).replay(lambda: stream(draw), steps, Notes(None, None), notes)
    restore_global_states(at_checkpoint)
    return list(itertools.islice(source, 60)), unbroken


@pytest.mark.parametrize("stream", [buffered, in_shards])
@pytest.mark.parametrize("generator", DRAWS)
def test_a_buffer_comes_out_as_it_was(stream, generator):
    replayed, unbroken = replayed_and_unbroken(stream, DRAWS[generator], 320)
    assert replayed == unbroken


def test_one_that_is_older_than_the_notes_is_said_to_differ(monkeypatch):
    monkeypatch.setattr(retracing, "_FETCHES_OF_A_STREAM", 20)
    torch.manual_seed(0)
    with pytest.warns(BusrunWarning, match="not exact: the stream keeps"):
        replayed_and_unbroken(buffered, DRAWS["torch"], 320)


def test_nothing_is_noted_of_a_generator_that_the_steps_leave_alone():
    noted = retracing.Retracing()
    for _ in itertools.islice(noted.noting(buffered(random.randrange), 0, Notes(None, None), False, True), 100):
        torch.rand(())
    assert noted.capture(is_placed=False)["before_fetches"].nbytes < 4000
