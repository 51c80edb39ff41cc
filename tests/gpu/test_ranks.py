"""One GPU is enough: NCCL gets one rank, and gloo lets several share the device."""

import pytest

from tests.ranks import jobs
from tests.ranks.test_fence import at_one_step, held
from tests.support import assert_identical

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("backend", "size", "wrap"), [("nccl", 1, "ddp"), ("nccl", 1, "fsdp"), ("gloo", 3, "ddp")])
def test_ranks_that_are_steered_and_preempted_equal_unbroken_ones(live, ranks, backend, size, wrap):
    bus, keywords = live.client, {"backend": backend, "wrap": wrap, "device": "cuda"}
    unbroken = ranks(size, jobs.train, **keywords)
    first = held(live, ranks, size, events=[(size - 1, 6, "SIGTERM")], **keywords)
    assert at_one_step(bus.step("trainer", 3), size) == 3
    assert list(bus.weights("trainer")) == list(jobs.new_model().state_dict())
    if wrap == "ddp":
        bus.interrupt("trainer", offload=True)
    bus.resume("trainer")
    assert first.exit_codes() == [143] * size, first.output()
    second = ranks(size, jobs.train, bus=live.path, **keywords)
    for result, expected in zip(second.results(), unbroken.results(), strict=True):
        assert_identical(result["weights"], expected["weights"])


def test_trainer_classes_share_the_gpu_and_resume_exactly(ranks):
    expected = ranks(2, jobs.trainer_class).results()
    assert ranks(2, jobs.trainer_class, stop=5, checkpoint_dir="saved").exit_codes() == [143] * 2
    for result in ranks(2, jobs.trainer_class, checkpoint_dir="saved").results():
        assert_identical(result["weights"], expected[0]["weights"])
        assert result["metrics"] == expected[0]["metrics"]
