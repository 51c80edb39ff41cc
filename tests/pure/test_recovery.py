"""What a site does about NaN in the pieces of its state that are no weights."""

import collections
import math

import numpy as np
import pytest
import torch

from busrun.state.exchange import ALONE
from busrun.state.registry import Registry
from busrun.state.staging import copy_to_cpu
from busrun.worker.features.site.recovery import SiteRecovery


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Extra(torch.nn.Linear):
    mean = 1.0

    def get_extra_state(self):
        return self.mean

    def set_extra_state(self, state):
        self.mean = state


def begin_round(model=None, **others):
    """Its end is as after a restart."""
    registry = Registry({"model": model or torch.nn.Linear(1, 1), **others})
    first, second = SiteRecovery(registry), SiteRecovery(registry)
    first.remember([])
    second.load_state_dict(copy_to_cpu(first.state_dict(), "site"), [])
    return lambda: second.recover(ALONE, [])


@pytest.mark.parametrize("make", [float, torch.tensor, np.float32, np.array, lambda each: collections.deque([each])])
def test_only_the_pieces_with_nan_are_put_back(make):
    base, holder, sound = {"mean": make(1.0), "count": 1, "best": math.inf}, Holder(make(1.0)), {"count": 1}
    recover = begin_round(base=base, holder=holder, sound=sound)
    base.update(mean=make(math.nan), count=2)
    holder.value, sound["count"] = make(math.nan), 2
    assert len(recover()) == 2
    assert (base, holder.value, sound) == ({"mean": make(1.0), "count": 1, "best": math.inf}, make(1.0), {"count": 2})


def test_arrays_and_extra_state_are_put_back():
    model, array, base = Extra(1, 1), np.ones(1), {"mean": torch.ones(1)}
    recover = begin_round(model, array=array, base=base)
    model.mean, array[0], base["mean"][0] = math.nan, math.inf, math.inf
    recover()
    assert model.mean == array[0] == base["mean"] == 1


@pytest.mark.parametrize("has_diverged", [False, True])
def test_infinities_that_may_be_meant_are_no_damage(has_diverged):
    model, old, new = torch.nn.Linear(1, 1), {"mask": torch.tensor(-math.inf), "last": math.nan}, {"best": 1.0}
    recover = begin_round(model, old=old, new=new)
    old["count"] = 1
    new.update(best=math.inf, mask=torch.tensor(-math.inf))
    if has_diverged:
        model.bias.data.fill_(math.nan)
    recover()
    assert (old["count"], new["best"]) == (1, 1.0 if has_diverged else math.inf)


def test_a_piece_that_has_the_model_in_it_does_not_hide_a_bad_update():
    model = torch.nn.Linear(1, 1)
    recover = begin_round(model, watched={"bias": model.bias})
    model.bias.data.fill_(math.nan)
    recover()
    assert model.bias.isnan().all()


def test_busruns_own_pieces_are_never_taken_back():
    own = type("Position", (Holder,), {"__module__": "busrun.adapters.ignite_position"})(1.0)
    recover = begin_round(engine=own)
    own.value = math.nan
    assert recover() == []


def test_a_piece_that_cannot_be_saved_or_an_older_checkpoint_does_not_fail_the_round():
    assert begin_round(odd={"value": object(), "last": math.nan})() == []
    recovery = SiteRecovery(Registry({"model": torch.nn.Linear(1, 1), "base": {"mean": math.nan}}))
    recovery.load_state_dict({"tensors": {}, "scalers": {}}, [])
    assert recovery.recover(ALONE, []) == []
