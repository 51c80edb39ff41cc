"""The rule of early stopping. Nothing here knows where scores come from, or where weights go."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct, structs

from busrun.protocol.settings import EarlyStopping


class High(NamedTuple):
    """A score that was the best when it came."""

    step: int
    value: float
    name: str
    """Of its weights."""


class Count(Struct, frozen=True):
    last_step: int = -1
    """Of the last score. A step counts once."""
    mark_to_beat: float | None = None
    """It trails the best by less than `min_delta`, so that many small gains add up to an improvement."""
    stale: int = 0
    highs: tuple[High, ...] = ()

    @property
    def best(self) -> High | None:
        return self.highs[-1] if self.highs else None


def count_score(rule: EarlyStopping, count: Count, step: int, value: float, name: str) -> Count:
    if step <= count.last_step or verdict(rule, count):
        return count
    count = structs.replace(count, last_step=step)
    if step < rule.warm_up:
        return count

    def beats(other: float | None, margin: float) -> bool:
        gain = math.inf if other is None else value - other if rule.mode == "max" else other - value
        return math.isfinite(value) and gain > margin

    if beats(count.best.value if count.best else None, 0):
        count = structs.replace(count, highs=(*count.highs, High(step, value, name)))
    if beats(count.mark_to_beat, rule.min_delta):
        return structs.replace(count, mark_to_beat=value, stale=0)
    return structs.replace(count, stale=count.stale + 1)


def verdict(rule: EarlyStopping, count: Count) -> str | None:
    """Why the run is to stop, if it is."""
    if count.stale < rule.patience:
        return None
    margin = f" by more than {rule.min_delta:g}" if rule.min_delta else ""
    best = f"The best was {count.best.value:.5g}, at step {count.best.step}" if count.best else "None was finite"
    scores = "score" if count.stale == 1 else f"{count.stale} scores"
    return f"early stopping: {rule.metric} did not improve{margin} in the {scores} up to step {count.last_step}. {best}"


def highs_to_keep(highs: tuple[High, ...], checkpoint_steps: Iterable[int]) -> tuple[High, ...]:
    """The best, and each that would be the best again after a return to one of these checkpoints."""
    kept = set(highs[-1:])
    for step in checkpoint_steps:
        # A score of the checkpoint's own step may have come before it or after it.
        for bound in (step - 1, step):
            kept.update([each for each in highs if each.step <= bound][-1:])
    return tuple(sorted(kept))
