"""Each stored run continues to the bits that its release gave it unbroken. record.py says how each was steered."""

import sys

import pytest
from safetensors.torch import load_file

from tests.formats import jobs
from tests.formats.reading import exact_records, printed, there
from tests.support import cli

CONTINUING = "continuing from step 7 (epoch 1, batch 2)"
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="its output_dir is under /proc/self/cwd")


@pytest.mark.parametrize(
    "job",
    ["loop", "ddp", "fsdp", "trainer", "ignite", "monai", "lightning", pytest.param("transformers", marks=needs_proc)],
)
def test_a_killed_run_continues_with_the_sets_since_its_checkpoint(stored, ranks, job):
    unbroken = stored.copy(job)
    before = printed(stored.bus, "history")
    assert sorted({each["step"] for each in before}) == list(range(1, 12))

    bus, started = stored.serve(), jobs.start(ranks, job, bus=stored.bus)
    assert started.results() == unbroken["results"]
    assert CONTINUING in started.output()
    assert "is not exact" not in started.output()
    assert exact_records(bus) == unbroken["records"]
    assert {each.step for each in bus.metrics(abandoned=True)} == {8, 9, 10, 11}
    assert {(each.params["scale"], each.params["shift"]) for each in bus.status()} == {(2.0, 3.0)}


@pytest.mark.parametrize("has_sets", [True, False])
def test_checkpoints_need_no_bus_and_the_result_depends_on_their_sets(stored, ranks, has_sets):
    unbroken = stored.copy("loop")
    if not has_sets:
        (stored.checkpoints / "since.json").unlink()
    started = jobs.start(ranks, "loop", checkpoint_dir=stored.checkpoints)
    assert (started.results() == unbroken["results"]) == has_sets
    assert CONTINUING in started.output()


@pytest.mark.parametrize("job", ["loop", "ddp", "fsdp"])
def test_a_checkpoint_exports_the_weights_that_its_run_continues_with(stored, ranks, job):
    stored.copy(job)
    [checkpoint] = printed(stored.bus, "checkpoints")
    done = cli("export", checkpoint["path"], "model.safetensors")
    assert done.returncode == 0, done.stderr

    bus, started = stored.serve(), jobs.start(ranks, job, bus=stored.bus, start_interrupted=True)
    there(bus, started, "trainer", "interrupted")
    assert jobs.listed(bus.weights("trainer")) == jobs.listed(load_file("model.safetensors"))


def test_a_trainer_continues_from_its_state_bytes(stored, ranks):
    unbroken = stored.copy("trainer")
    assert jobs.start(ranks, "trainer", load=True).results() == unbroken["from_bytes"]


def test_a_run_that_was_terminated_with_no_checkpoint_stays_so_until_it_is_resumed(stored, ranks):
    unbroken, bus = stored.copy("terminated"), stored.serve()
    assert [(each.state, each.step) for each in bus.status()] == [("terminated", 11)]
    [result] = jobs.start(ranks, "loop", bus=stored.bus).results()
    assert (result["outcome"], result["step"]) == ("terminated", 7)

    assert jobs.start(ranks, "loop", bus=stored.bus, resume="always").results() == unbroken["results"]
    assert exact_records(bus) == unbroken["records"]
