"""Features that know nothing of frameworks work under them."""

from pathlib import Path

import pytest

import busrun
from tests.faults.conftest import checkpoint_steps


@pytest.mark.parametrize("framework", ["ignite", "lightning"])
def test_a_pin_is_not_pruned(jobs, live, framework):
    bus, _ = live.client, jobs.held(framework, {"keep": 1})
    bus.step("trainer", 2)
    [pinned] = bus.pin("trainer", "warm")
    bus.resume("trainer")
    bus.wait("trainer", state="completed")
    assert checkpoint_steps(live.path / "checkpoints" / "trainer") == [2, 12]
    assert Path(pinned.checkpoint).exists()


def test_a_transformers_job_refuses_a_pin_that_its_trainer_could_delete(jobs, live):
    jobs.held("transformers")
    with pytest.raises(busrun.BusrunError, match="does not take 'pin'"):
        live.client.pin("trainer", "warm")
