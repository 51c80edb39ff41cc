"""The sample is of two sites and their federation, preempted in round 2: site-0 at step 6, and site-1 at its end."""

import shutil

import torch

from tests.federation import jobs
from tests.support import ROOT


def test_a_federation_of_format_1_continues_in_mid_round(federation):
    stored = ROOT / "tests" / "formats" / "1" / "federated"
    shutil.copytree(stored, federation.live.path / "checkpoints", dirs_exist_ok=True)
    federation.site(0, resume="always"), federation.site(1, resume="always")
    federation.bus.federate("site-*", 3, 4, strategy="fedprox", settings={"mu": 0.5}, min_sites=2)
    assert federation.live.steps("site-0")[-6:] == list(range(7, 13))
    torch.testing.assert_close(federation.model(), jobs.plainly([(0, 1)] * 3, 4, mu=0.5))
