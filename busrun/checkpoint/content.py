"""What is in `state.pt`. These keys are a stored format. Each feature adds one more, for its own section."""

from typing import Any, NotRequired, TypedDict

FOUND = "found"
"""The section of found state. The first release's checkpoints have none."""


class SavedPosition(TypedDict):
    step: int
    epoch: int
    batch: int
    epoch_length: int | None
    mid_epoch: bool
    loop: int
    """Which of the script's loops it was in."""
    limit: int | None
    loop_start: NotRequired[list[int]]
    """The step and the epoch at which that loop had begun."""
    loop_range: NotRequired[list[int] | None]
    """The start and the step of the range that it went through."""
    counts_steps: NotRequired[bool]
    """Whether that range is all that it has for batches, as in `steps`."""
    changes: int
    """How many times `set` and `skip` had been applied."""
    to_skip: NotRequired[int]
    changed_after_loop: bool


class Content(TypedDict):
    """What has the type `Any` is frozen, and has to be thawed."""

    position: SavedPosition
    time: NotRequired[float]
    """When it was taken, by the clock of files."""
    description: dict[str, Any]
    devices: NotRequired[list[str]]
    """The GPUs that this rank's modules were on."""
    state: dict[str, Any]
    params: Any
    rates: dict[str, tuple[float, float | None]]
    numbers: NotRequired[dict[str, Any]]
    random: Any
    epoch_random: Any
    epoch_groups: Any
    epoch_weights: NotRequired[dict[str, Any]]
    """The modules of `state` as the epoch's batches began, if its opening code may leave the loop by them."""
    data: Any
    seen: NotRequired[list[Any] | None]
    """In mid-epoch with a DistributedSampler: how far all ranks together have come."""
    records: Any
    undelivered: Any


def section_of(content: Content, key: str) -> Any:
    """A feature's, or None."""
    return content.get(key)
