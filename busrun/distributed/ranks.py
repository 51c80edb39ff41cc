"""A worker's ranks as its safe point sees them."""

import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from busrun.gate import Gate
from busrun.state.exchange import Exchange


def launched_ranks() -> int:
    """By what torchrun and its like have put in the environment."""
    return int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1


def slurm_task() -> tuple[int, int] | None:
    """Its number and their count, for one of several that `srun` has started with no torchrun."""
    number, count = os.environ.get("SLURM_PROCID", ""), os.environ.get("SLURM_STEP_NUM_TASKS", "")
    is_one_of_several = number.isdecimal() and count.isdecimal() and int(count) > 1 and "RANK" not in os.environ
    return (int(number), int(count)) if is_one_of_several else None


def is_in_group() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


class Ranks(Exchange):
    """This one is for a worker of one rank, whose every safe point is a sync."""

    def __init__(self, gate: Gate) -> None:
        self.disk = Exchange()
        """For the thread that writes checkpoints."""
        self.waiting_for: str | None = None
        self._gate = gate

    def schedule(self) -> None:
        """Have the next safe point be a sync. All ranks call this at the same place."""

    def should_sync(self) -> bool:
        """Whether this safe point is a sync."""
        return True

    def sync(self, requests: Callable[[], Any]) -> list[Any]:
        """Each rank's requests. That begins a sync, or its next round."""
        return [requests()]

    def wait(self) -> None:
        """In a sync, until there may be something new."""
        self._gate.wait()

    def end_sync(self) -> None:
        pass

    def request_weights(self, keys: list[str]) -> None:
        """From inside a decision: have the other ranks help to gather these modules' weights."""

    def collectives(self) -> int | None:
        """How many this rank has begun. It shows which rank is behind when all are in the same step."""
        return None

    def finish_collectives(self) -> None:
        """On all ranks: wait for those that the script has begun and left running."""

    def blame(self, patience: float) -> tuple[int, str] | None:
        """The other rank that has broken the group, and how."""
        return None

    def fail(self, reason: str) -> None:
        """Tell the others at once."""

    def wait_for_goodbyes(self) -> None:
        """Wait until all have said goodbye: a launcher ends them as soon as one has exited with a code."""

    def close(self) -> None:
        pass
