"""A site's score of the federation's average, on a split of its own."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from busrun.protocol.scores import SAMPLES
from busrun.trainer.driver import Driver
from busrun.trainer.fine_tuning import FineTuner
from busrun.trainer.ranks import place_among_ranks

if TYPE_CHECKING:
    from busrun.trainer.trainer import Trainer


def make_scorer(trainer: "Trainer", driver: Driver, tuner: FineTuner, split: str, steps: int) -> Callable[[], object]:
    tuner.splits.loader(split, False)

    def score() -> dict[str, float]:
        count = tuner.count
        try:
            with driver.aside():
                if steps:
                    trainer.fine_tune(steps=steps)
                tuner.training.share_buffers()
                scores = _evaluate_and_count(trainer, split)
        finally:
            # It seeds later fine-tunings, and a round may be scored twice.
            tuner.count = count
        # Where each rank has scored the whole split, its samples count once.
        return {} if place_among_ranks()[0] and not tuner.splits.is_taken_as_it_is(split) else scores

    return score


def _evaluate_and_count(trainer: "Trainer", split: str) -> dict[str, float]:
    sizes: list[int] = []

    def count(_trainer: object) -> None:
        sizes.append(trainer.samples)

    trainer.add_hook("batch_end", count, "evaluate")
    try:
        scores = trainer.evaluate(split)
    finally:
        trainer.remove_hook("batch_end", count, "evaluate")
    # An `evaluate` of a subclass's own may fire no hook.
    return {**scores, SAMPLES: sum(sizes)} if sizes else scores
