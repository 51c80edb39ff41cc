"""What a federation is asked to do, and what a site says of its round."""

import contextlib
import os
from typing import Annotated, Any

from msgspec import Meta

from busrun.protocol.errors import UsageError
from busrun.protocol.inputs import Before, keys_of, parse_input
from busrun.protocol.model import Invalid, JsonTable, Model
from busrun.protocol.names import unknown
from busrun.protocol.settings import SENDABLE, CheckedName, EarlyStopping, Positive, parse_duration

ABORTED = "aborted"
"""The result with which a site refuses a round whose update an operator has discarded."""

UNSAVED = "it stays a site until it can write a checkpoint"
"""How the refusal of a dismissal begins that would not have survived a kill."""


def _seconds(value: object) -> float:
    if isinstance(value, str):
        # Its own complaint speaks of steps, which a deadline does not count.
        with contextlib.suppress(ValueError):
            return parse_duration(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < float("inf"):
        raise ValueError(f"{value!r} is neither a number of seconds above 0 nor a duration such as '10m'")
    return float(value)


def _samples_per_step(value: object) -> int | dict[str, int]:
    counts = value.values() if isinstance(value, dict) else [value]
    if not (isinstance(value, int | dict) and all(type(each) is int and each > 0 for each in counts)):
        raise ValueError(f"{value!r} is neither a whole number above 0 nor a table of those by site")
    return value


Whole = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Patterns = Annotated[
    list[Annotated[str, Meta(min_length=1, max_length=256), SENDABLE]],
    Before(lambda value: [value] if isinstance(value, str) else value),
]


class Plan(Model, forbid_unknown_fields=True):
    """docs/federation.md describes these options."""

    rounds: Whole
    steps: Positive | None = None
    epochs: Positive | None = None
    strategy: str = "fedavg"
    settings: JsonTable = {}
    share: Annotated[float, Meta(gt=0, le=1)] = 1.0
    seed: Whole = 0
    private: Patterns | None = None
    reset_optimizer: bool = False
    samples_per_step: Annotated[int | dict[str, int], Before(_samples_per_step)] | None = None
    deadline: Annotated[float, Before(_seconds)] | None = None
    min_sites: Positive | None = None
    evaluate: Annotated[str, Meta(min_length=1, max_length=100), SENDABLE] | None = None
    fine_tune: Whole = 0
    early_stopping: EarlyStopping | None = None
    site_checkpoints: bool = True
    name: CheckedName = "federation"
    out: Annotated[str, Before(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)] | None = (
        None
    )

    def __post_init__(self) -> None:
        Model.__post_init__(self)
        if (self.steps is None) == (self.epochs is None) and (self.rounds or self.steps):
            raise ValueError("give a round's length either in steps or in epochs")
        if self.fine_tune and not self.evaluate:
            raise ValueError("fine_tune is for the sites' local evaluation, so give evaluate the name of a split too")

    def essence(self) -> dict[str, str]:
        """The options that decide what is computed."""
        fields = ("steps", "epochs", "strategy", "settings", "share", "seed", "private", "reset_optimizer")
        return {field: repr(getattr(self, field)) for field in fields}


def parse_plan(options: dict[str, Any]) -> Plan:
    if strangers := options.keys() - set(keys_of(Plan)):
        raise UsageError(f"federate: {unknown('option', min(strangers), keys_of(Plan))}")
    try:
        return parse_input(Plan, options)
    except Invalid as error:
        raise UsageError(f"federate: {error}.") from None


class Account(Model):
    """The result of a `round`. It comes from another site, so nothing in it is taken on trust."""

    number: int
    steps: int
    samples: int | None
    is_last: bool = False
    """The site has run out of epochs, and leaves once it is dismissed."""
