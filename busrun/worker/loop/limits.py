"""What a limit of epochs or steps means for a run that has been somewhere already, in a loop or in a Trainer."""

import math
from typing import Literal

from busrun.checkpoint.files import Checkpoint
from busrun.gate import NEVER
from busrun.notices import say, warn
from busrun.protocol.errors import START_OVER, BusrunError
from busrun.state.progress import Progress

Unit = Literal["epochs", "steps"]


def check_is_ahead(progress: Progress, unit: Unit, limit: int) -> None:
    done = progress.step if unit == "steps" else progress.epoch + (progress.batch > 0)
    if limit < done:
        raise BusrunError(why_behind(done, unit, limit, START_OVER))


def why_behind(done: int, unit: str, limit: int, way_back: str) -> str:
    return (
        f"this run has reached {done} {unit} already, so it cannot end at {limit}. "
        f"Ask for {done} or more, or {way_back}."
    )


def say_completed(step: int, unit: str) -> None:
    say(
        f"this run completed at step {step}, so it trains no further. "
        f"Give it more {unit} to continue it, or {START_OVER}."
    )


def say_terminated(step: int, reason: str | None) -> None:
    say(
        f"this run was terminated at step {step} ({reason}), so it trains no further. "
        f'Continue it with --resume (resume="always"), or {START_OVER}.'
    )


def say_stage_has_ended(step: int) -> None:
    say(f"this stage had ended at step {step}, and the script goes on from there.")


def has_more_to_do(checkpoint: Checkpoint, completed: bool, unit: Unit, limit: int, has_schedule: bool) -> bool:
    """For the loop in which the checkpoint was made. Says what the user should know of a yes."""
    position = checkpoint.position
    assert position["limit"] is not None
    change = f"from {position['limit']} to {limit} {unit}"
    if completed and limit <= position["limit"]:
        return False
    if position["limit"] < limit < NEVER and has_schedule:
        warn(
            f"the run is extended {change}, but keeps its saved learning rate schedule. Check that one which was "
            "laid out for the shorter run has not decayed to nothing."
        )
    if position["changed_after_loop"]:
        warn("the script changed the weights after its loop had ended, and the run continues from those.")
    if limit != position["limit"] and position["loop"] and not checkpoint.outcome:
        warn(
            f"this resume may not be exact: the end of the loop that it stopped in has moved {change}. "
            "Work that out from fixed numbers, not from run.step or run.epoch."
        )
    return True


def planned_steps(
    progress: Progress, accumulate: int, epochs: int | None, until_step: int | None, most: int
) -> int | None:
    """Where the loop will end, if the epochs to come are as long as this one."""
    length, total = progress.epoch_length, until_step
    if until_step is None and length is not None and epochs is not None:
        this_epoch = math.ceil(max(length - progress.batch, 0) / accumulate)
        total = progress.step + this_epoch + (epochs - progress.epoch - 1) * math.ceil(length / accumulate)
    total = most if total is None else min(total, most)
    # `epochs(sys.maxsize)` means for ever, and the product would not fit in a message.
    return total if total < NEVER else None
