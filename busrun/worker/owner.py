"""What a worker's loop has in addition when a Trainer or an Evaluator runs it, and not the user's own `for`."""

import threading
from typing import Final

from busrun.state.checkpoint import Checkpoint
from busrun.worker.gate import NEVER

PARKED: Final = object()
"""Comes in place of an epoch or a batch when the loop is to hand its thread back. Ask again to go on."""


class Owner:
    """Its methods are called on the training thread, at a safe point."""

    def __init__(self, carried: Checkpoint | None = None, may_abort: bool = False) -> None:
        self.may_abort = may_abort
        self.carried = carried
        """Where an earlier loop of this process left off. It takes the place of the checkpoints on disk."""
        self.why_park: str | None = None
        self.why_leave: str | None = None
        """Set to end the loop as a signal would."""
        self.park_at = NEVER
        self.is_parked = False
        self.parking = threading.Lock()
        """Held to change `is_parked`, and to act on it from another thread."""

    def at_safe_point(self) -> None:
        pass

    def hold_begins(self) -> None:
        pass

    def hold_ends(self) -> None:
        pass
