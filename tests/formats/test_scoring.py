"""Stored weights that wait for their scores, and the best ones."""

import json
import shutil

import pytest
from safetensors.torch import load_file

from tests.formats import jobs
from tests.formats.reading import exact_records, there
from tests.support import eventually


def best_on_disk(stored):
    folder = stored.checkpoints / "best"
    step = json.loads((folder / "score.json").read_text())["step"]
    return {"step": step, "weights": jobs.listed(load_file(folder / "model.safetensors"))}


def test_early_stopping_keeps_its_best_weights_and_its_count(stored, ranks):
    [unbroken] = stored.copy("best")["results"]
    assert (unbroken["outcome"], unbroken["step"], unbroken["best"]["step"]) == ("terminated", 13, 5)
    assert (stored.checkpoints / "best").is_symlink()
    assert jobs.start(ranks, "stopping", checkpoint_dir=stored.checkpoints).results() == [unbroken]
    assert best_on_disk(stored) == unbroken["best"]


@pytest.mark.parametrize("has_journal", [True, False], ids=["whole", "checkpoints alone"])
def test_an_evaluator_that_was_behind_scores_every_step_and_finds_the_best(stored, ranks, has_journal):
    unbroken = stored.copy("waiting")
    if not has_journal:
        # Steps 4 to 7 are then nowhere but in waiting/.
        (stored.bus / "journal.sqlite").unlink()
        shutil.rmtree(stored.bus / "weights")
    bus, trainer = stored.serve(), jobs.start(ranks, "judged", bus=stored.bus, start_interrupted=True)
    # Otherwise the judge may score steps that the restart is about to abandon, or be too late to be waited for.
    there(bus, trainer, "trainer", "interrupted")
    judge = jobs.start(ranks, "judge", bus=stored.bus)
    there(bus, judge, "judge", "waiting", "running")
    bus.resume("trainer")

    assert trainer.results() == unbroken["results"]
    judge.results()
    assert exact_records(bus, "judge") == unbroken["scores"][0 if has_journal else 3 :]
    assert best_on_disk(stored) == unbroken["results"][0]["best"]
    assert not list(stored.checkpoints.glob("waiting/step-*"))


def test_an_evaluator_goes_on_from_the_weights_of_the_bus_with_no_trainer(stored, ranks):
    unbroken = stored.copy("waiting")
    shutil.rmtree(stored.checkpoints)
    bus = stored.serve()
    assert exact_records(bus, "judge") == unbroken["scores"][:3]
    there(bus, jobs.start(ranks, "judge", bus=stored.bus), "judge", "waiting", "running")
    eventually(lambda: len(bus.metrics("judge")) == 11, "the scores of all that waited")
    assert exact_records(bus, "judge") == unbroken["scores"][:11]
