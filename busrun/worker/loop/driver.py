"""Whoever runs a worker's loop: the script itself, a Trainer or an Evaluator, a framework, or a federation."""

import enum
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

from busrun.checkpoint.files import Checkpoint, Enclose
from busrun.protocol.errors import BusrunError
from busrun.state.staging import Staging
from busrun.worker.identity import Described
from busrun.worker.requests import ScriptRequests

PARKED: Final = object()
"""Comes in place of an epoch or a batch when the loop is to hand its thread back. Ask again to go on."""


class Answer(enum.Enum):
    """What a safe point tells the driver. At the run's end it raises `Leave`."""

    GO_ON = enum.auto()
    UNWIND = enum.auto()
    """Leave the loop, to go back to a checkpoint or to drop an evaluation."""
    PARK = enum.auto()
    RAN_OUT = enum.auto()
    """There is no further epoch, or a `skip` has used this one's batches up."""


class Leave(BaseException):
    """Carries the loop from a safe point to the end of the `with` block. `except Exception` does not stop it."""


class LoopDriver:
    """As it stands, a script's own loop. Its methods are called on the training thread, at a safe point."""

    lacks: frozenset[str] = frozenset()
    """Commands that it cannot carry out, and "mirror" if its checkpoint directory is not all of its state."""
    key = ""
    """Of a piece of state that is its own, and not the script's."""
    makes_steps = False
    """Whether the step is its own, and clears the gradients first. Its state can then be captured with no disk."""
    waits_for_scores = False
    """Whether each step waits for the score of the one before."""
    may_reopen = False
    """Whether another loop may begin after the run has completed."""
    has_later_stage = False
    """Whether an earlier process has gone on from this run's end to another."""

    def __init__(self) -> None:
        self.asked = ScriptRequests()
        self.carried: Checkpoint | None = None
        """Where an earlier loop of this process left off. It takes the place of the checkpoints on disk."""
        self.description: dict[str, Described] | None = None
        """Of its first run. What the script changes between runs is no edit."""

    # For a Trainer, whose script calls on it while it runs

    def has_requests(self) -> bool:
        return False

    def serve_requests(self) -> None:
        """In order, up to the first that asks for a command."""

    def catch_up_to_abort(self) -> None:
        """At the start of each round: serve requests now if an abort is among them."""

    def note_refusal(self, error: BusrunError) -> None:
        """Of the command that it has asked for."""

    def note_restart(self) -> None:
        """It goes on where an earlier process was stopped."""

    def note_hold(self, holds: bool) -> bool:
        """True if it has run hooks for that, in which the script may have asked for something."""
        return False

    def has_raised(self, error: BusrunError) -> bool:
        """Whether that came out of such a hook, and so is no refusal of a command."""
        return False

    def scorer(self, split: str, steps: int) -> Callable[[], object] | None:
        """A site's local evaluation, after that many steps of fine-tuning."""
        return None

    # For a framework that has checkpoints of its own

    def choose(self, head: Checkpoint | None, at_or_before: Callable[[int], Checkpoint | None]) -> Checkpoint | None:
        """On rank 0: busrun's checkpoint for the place that the framework starts from."""
        return head

    def shown_as(self, checkpoint: Path) -> Path:
        """In a snapshot."""
        return checkpoint

    def enclose(self, staging: Staging) -> Enclose | None:
        """On all ranks, once the state is copied: what writes the framework's own file into that checkpoint."""
        return None

    def verified_state(self) -> dict[str, Any]:
        """What it saves by itself and any two runs have alike, by name, for `busrun verify`."""
        return {}
