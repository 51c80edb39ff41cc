import random

import numpy as np
import pytest
import torch

from busrun.state.randomness import GLOBAL_GENERATORS, Generators, randomness_kept
from busrun.state.twisters import note_state


class Loaded(random.Random):
    def getstate(self):
        return "its own"


def test_the_twisters_are_read_from_memory_on_this_python():
    assert all(map(note_state, (random, np.random)))


@pytest.mark.parametrize("draws", [0, 1, 2, 701])
def test_a_noted_state_is_the_one_that_the_generator_would_have_given(draws):
    private = {
        "python's": random.Random(1),
        "subclass": Loaded(1),
        "legacy": np.random.RandomState(2),
        "other bits": np.random.RandomState(np.random.PCG64(3)),
        "new": np.random.default_rng(4),
    }
    named = {key: each for key, each in (GLOBAL_GENERATORS | private).items() if key != "torch"}
    generators = Generators(named | {"torch": (tensors := torch.Generator())})

    def draw():
        # An odd number of normal deviates leaves one over.
        for each in named.values():
            (each.gauss if hasattr(each, "gauss") else each.normal)(0, 1)
        torch.rand(1, generator=tensors)

    with randomness_kept():
        for _ in range(draws):
            draw()
        expected, noted = generators.states(), generators.noted_states()
        draw()
    assert noted.pop("torch")().equal(expected.pop("torch"))
    np.testing.assert_equal({name: read() for name, read in noted.items()}, expected)
