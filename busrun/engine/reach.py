"""How far a Trainer's run is to go, and what another call of `run` means for one that has gone somewhere."""

from typing import NamedTuple

from busrun.protocol.errors import UsageError
from busrun.worker.gate import NEVER
from busrun.worker.stepper import check_count


class Reach(NamedTuple):
    epochs: int = NEVER
    steps: int = NEVER


class Position(NamedTuple):
    epoch: int
    step: int
    is_in_epoch: bool


def reach_of(max_epochs: int | None, max_steps: int | None) -> Reach | None:
    limits = {"max_epochs": max_epochs, "max_steps": max_steps}
    for name, limit in limits.items():
        if limit is not None:
            check_count(name, limit, least=0)
    if max_epochs is None and max_steps is None:
        return None
    return Reach(*(NEVER if limit is None else min(int(limit), NEVER) for limit in limits.values()))


def check_is_ahead(reach: Reach, position: Position) -> None:
    for unit, limit, done in (
        ("epochs", reach.epochs, position.epoch + position.is_in_epoch),
        ("steps", reach.steps, position.step),
    ):
        if limit < done:
            raise UsageError(
                f"this run has reached {done} {unit} already, so it cannot end at max_{unit}={limit}. "
                f"Ask for {done} or more, or count from 0 again with restart=True (--fresh)."
            )


def has_more_to_do(reach: Reach, position: Position) -> bool:
    return position.epoch < reach.epochs and position.step < reach.steps
