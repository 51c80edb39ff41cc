"""A worker's counters. Only the training thread writes them."""

import operator
from dataclasses import dataclass


@dataclass(slots=True)
class Progress:
    step: int = 0
    epoch: int = 0
    batch: int = 0
    epoch_length: int | None = None
    total_steps: int | None = None
    weights_step: int | None = None
    to_skip: int = 0
    """How many steps' batches are still to be passed over."""
    ends_step: bool = True
    filing_step: int = 0
    """The step under which a value that is logged now is filed."""


SHOWN = ("step", "epoch", "batch", "epoch_length", "total_steps", "weights_step")
# One call into C, so that another thread never sees half of an update.
read_shown = operator.attrgetter(*SHOWN)
