"""What a run under `busrun verify` leaves in its scratch directory, for the launcher to read."""

from typing import Literal, NamedTuple

from busrun.protocol.model import Model

LIVE = "live"
"""All that outlasts a process: the checkpoints, and the files that the script has written."""
STOPS = "stops"
"""A copy of `LIVE` for each stop."""
TRACES = "traces"
"""A file of looks for each rank, and the marks."""
GAVE_UP = "gave-up"
ENDED_EARLY = "ended-early"
AFTER_THE_BLOCK = "busrun: the block has ended."
"""A line of the output."""

BATCH = "the batch"

Stop = Literal["edge", "between", "middle", "kill", "later"]
Kind = Literal["training", "carried", "ignored", "environment"]
"""Training is what no clock may change: the data, the random state, the weights and their optimizers."""


class Place(NamedTuple):
    """They sort in the order in which a run comes by them."""

    block: int
    is_end: bool
    step: int
    loop: int
    epoch: int
    is_in_batches: bool


class Look(Model):
    """One rank's fingerprints at a safe point. Causes come before their effects."""

    place: Place
    values: dict[str, tuple[Kind, int]]
    as_if_bare: dict[str, int] = {}
    """In the loader's own order: what has to be as in the script run bare."""
    unsaved: dict[str, str] = {}
    seed: int = 0
    """torch's, as the block began."""
    stop: Stop | None = None
    """The one that was made here."""
