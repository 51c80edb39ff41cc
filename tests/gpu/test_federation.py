import pytest
import torch

from tests.federation import jobs
from tests.federation.conftest import federation  # noqa: F401

pytestmark = pytest.mark.gpu


def test_fedprox_and_fine_tuning_on_a_gpu_are_close_to_the_cpus(federation):  # noqa: F811
    for index in (0, 1):
        federation.site(index, jobs.trainer_site)
    options = {"strategy": "fedprox", "settings": {"mu": 2.0}, "evaluate": "val", "fine_tune": 2}
    assert all(each.gpu_memory for each in federation.bus.federate("site-*", 2, 4, **options))
    torch.testing.assert_close(federation.model(), jobs.plainly([(0, 1)] * 2, 4, mu=2.0), rtol=1e-3, atol=1e-4)
