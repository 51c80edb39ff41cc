"""How far a Trainer's run is to go. Unlike a loop's limit, that can be a number of epochs and of steps at once."""

from typing import NamedTuple

from busrun.gate import NEVER
from busrun.protocol.errors import UsageError
from busrun.worker.loop.limits import why_behind
from busrun.worker.loop.stepper import check_count


class Position(NamedTuple):
    epoch: int
    step: int
    is_in_epoch: bool


class RunLimit(NamedTuple):
    epochs: int = NEVER
    steps: int = NEVER

    def lies_beyond(self, position: Position) -> bool:
        return position.epoch < self.epochs and position.step < self.steps

    def refuse_if_behind(self, position: Position) -> None:
        for unit, limit, done in (
            ("epochs", self.epochs, position.epoch + position.is_in_epoch),
            ("steps", self.steps, position.step),
        ):
            if limit < done:
                raise UsageError(why_behind(done, unit, limit, "count from 0 again with restart=True (--fresh)"))


def limit_of(max_epochs: int | None, max_steps: int | None, steps_keyword: str = "max_steps") -> RunLimit | None:
    limits = {"max_epochs": max_epochs, steps_keyword: max_steps}
    for name, limit in limits.items():
        if limit is not None:
            check_count(name, limit, least=0)
    if max_epochs is None and max_steps is None:
        return None
    return RunLimit(*(NEVER if limit is None else min(int(limit), NEVER) for limit in limits.values()))
