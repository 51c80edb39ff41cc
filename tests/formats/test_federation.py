"""A federation that was stored in round 2 of 3, with one site in the middle of its steps and one at their end."""

import pytest
from safetensors.torch import load_file

from tests.formats import jobs
from tests.formats.reading import exact_records
from tests.support import PATIENCE


@pytest.mark.parametrize("strategy", jobs.ROUNDS)
def test_an_open_round_continues_to_the_bits_of_an_unbroken_federation(stored, ranks, strategy):
    """FedProx has state on the sites, and FedAvgM in the federation."""
    unbroken, bus = stored.copy(strategy), stored.serve()
    sites = [
        jobs.start(ranks, "loop", bus=stored.bus, name=f"site-{index}", start_interrupted=True) for index in (0, 1)
    ]
    bus.federate("site-*", **jobs.ROUNDS[strategy], timeout=PATIENCE)

    assert jobs.listed(load_file(stored.bus / "federation.safetensors")) == unbroken["model"]
    assert {name: exact_records(bus, name) for name in unbroken["records"]} == unbroken["records"]
    assert "continuing from step 6" in sites[0].output()
    assert "continuing from step 8" in sites[1].output()
    assert bus.metrics(abandoned=True) == []
