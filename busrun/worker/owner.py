"""What a worker's loop has in addition when a Trainer, an Evaluator or a framework runs it."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Final, Literal

from busrun.protocol.errors import BusrunError
from busrun.state.checkpoint import Checkpoint, Enclose
from busrun.worker.gate import NEVER
from busrun.worker.identity import Described

PARKED: Final = object()
"""Comes in place of an epoch or a batch when the loop is to hand its thread back. Ask again to go on."""


class Owner:
    """Its methods are called on the training thread, at a safe point."""

    can_abort = True

    def __init__(self) -> None:
        self.carried: Checkpoint | None = None
        """Where an earlier loop of this process left off. It takes the place of the checkpoints on disk."""
        self.description: dict[str, Described] | None = None
        """Of its first run. What the script changes between runs is no edit."""
        self.command: Literal["abort", "checkpoint"] | None = None
        self.refusal: BusrunError | None = None
        self.why_park: str | None = None
        self.why_leave: str | None = None
        """Set to end the loop as a signal would."""
        self.scorer: Callable[[str, int], Callable[[], object]] | None = None
        """Makes a site's local evaluation, from the name of a split and the steps of fine-tuning before it."""
        self.park_at = NEVER
        self.is_parked = False
        self.parking = threading.Lock()
        """Held to change `is_parked`, and to act on it from another thread."""

    def has_requests(self) -> bool:
        return False

    def serve_requests(self) -> None:
        """In order, up to the first that sets `command`."""

    def catch_up_to_abort(self) -> None:
        """At the start of each round: serve requests now if an abort is among them."""

    def save_natively(self, is_complete: bool) -> tuple[Enclose | None, Callable[[Path], Path]]:
        """Before each checkpoint, for a framework that has a format of its own.

        It returns what goes into the checkpoint, and a function from that to the path that the framework resumes from.
        """
        return None, lambda path: path

    def note_changed(self, keys: list[str]) -> None:
        """A command has changed these keys of the state, and a checkpoint is next."""

    def hold_begins(self) -> None:
        pass

    def hold_ends(self) -> None:
        pass
