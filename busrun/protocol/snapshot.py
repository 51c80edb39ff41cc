"""Where a rank stands."""

from typing import Annotated

from msgspec import Meta

from busrun.protocol.errors import BusrunError
from busrun.protocol.lifecycle import Role, State
from busrun.protocol.model import JsonTable, Model
from busrun.protocol.names import NAME_PATTERN

Name = Annotated[str, Meta(pattern=NAME_PATTERN)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class Best(Model):
    """The best score that early stopping has seen."""

    metric: str
    value: float
    step: Count
    path: str | None = None
    """The directory with those weights."""


class Mirrored(Model):
    """How far a worker's mirror has come."""

    step: Count | None = None
    """Of its newest checkpoint."""
    uploading: Count | None = None
    """The step of the one that is on its way."""
    problem: str | None = None
    since: float | None = None
    """When it fell behind."""


class Parent(Model):
    """Where a fork comes from."""

    source: Name
    step: Count


class NotFinite(Model):
    """A loss that has been NaN or infinite for several steps."""

    metric: str
    since: Count


class Follower(Model):
    name: Name
    every: Annotated[int, Meta(gt=0)] | None
    modules: list[str] | None
    """None for one that has not joined yet, and may want any."""
    scores_all: bool = False

    def wants(self, key: str) -> bool:
        return self.modules is None or key in self.modules


class Snapshot(Model, kw_only=True):
    """A small record of where one rank of a worker stands. Every acknowledgement carries one."""

    worker: Name
    role: Role
    rank: Count = 0
    world_size: Count = 1
    state: State
    epoch: Count = 0
    """The epoch in progress, from 0. For an evaluator, the number of evaluations that it has finished."""
    step: Count = 0
    """Steps completed."""
    batch: Count = 0
    """Batches completed in this epoch."""
    epoch_length: Count | None = None
    total_steps: Count | None = None
    """The step at which the present loop will end, if that is known."""
    steps_per_second: float | None = None
    seconds_left: float | None = None
    """Of running, until `total_steps` or the end of an evaluation."""
    stalled_seconds: float | None = None
    """For a loop that is far overdue: how long it has not moved."""
    place: str | None = None
    """Where a loop stands that has not moved for unusually long. It need not have stalled: it may compile."""
    metrics: dict[str, float] = {}
    params: JsonTable = {}
    checkpoint: str | None = None
    """The absolute path of the checkpoint that the worker would continue from."""
    reason: str | None = None
    """Why it holds, waits or has ended."""
    traceback: str | None = None
    signal: Count | None = None
    """For one that has ended: the number of the preempting signal that it got."""
    forced: bool = False
    """Whether its process was ended with no checkpoint, and without the rest of its script."""
    blames: Count | None = None
    """For a rank that has failed because another has: that one."""
    collectives: Count | None = None
    """How many it has begun, while it runs."""
    behind_seconds: float | None = None
    """For a rank that the others wait for: how long it has not moved."""
    best: Best | None = None
    mirror: Mirrored | None = None
    parent: Parent | None = None
    not_finite: NotFinite | None = None
    follows: Name | None = None
    weights_step: Count | None = None
    """For an evaluator: the trainer's step of the weights that it is scoring, or scored last."""
    round: Count | None = None
    """For a site: the round that it is in, or whose update it stands by."""
    memory: Count | None = None
    """Resident bytes of the process."""
    gpu_memory: Count | None = None
    """Bytes that torch has reserved on GPUs."""
    dropped_records: Count = 0
    """Records that were given up because neither the coordinator nor a disk took them."""
    host: str
    pid: Count

    @property
    def has_attached(self) -> bool:
        """Or else it is its launcher's word. Only the worker itself knows its memory."""
        return self.memory is not None


TIMELESS = dict.fromkeys(("steps_per_second", "seconds_left", "stalled_seconds", "place"))
"""What no longer holds of a worker that cannot be heard."""


def name_taken(holder: Snapshot) -> BusrunError:
    return BusrunError(
        f"the name {holder.worker!r} is taken by a live worker on this bus (pid {holder.pid} on {holder.host}, "
        f"{holder.state}). Choose another name, or end that one with `busrun terminate {holder.worker}`."
    )
