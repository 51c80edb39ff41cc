import pytest

from tests.adapters.conftest import jobs  # noqa: F401
from tests.adapters.test_trainers import each_framework
from tests.support import assert_identical

pytestmark = pytest.mark.gpu


@each_framework
def test_a_job_that_is_steered_offloaded_and_preempted_equals_the_bare_one(jobs, live, framework):  # noqa: F811
    bus, job = live.client, jobs.held(framework, device="cuda", events={6: "SIGTERM"})
    assert bus.step("trainer", 3)[0].gpu_memory
    bus.load_weights("trainer", bus.weights("trainer"))
    bus.interrupt("trainer", offload=True)
    bus.checkpoint("trainer")
    bus.resume("trainer")
    assert job.exit_codes() == [143], job.output()
    job = jobs.held(framework, device="cuda")
    bus.resume("trainer")
    assert_identical(job.results()[0]["weights"], jobs.bare(framework, device="cuda")["weights"])
    assert [each.step for each in bus.metrics("trainer") if "loss" in each.values] == list(range(1, 13))
    assert "exact" not in job.output()
