# Written by bin/write_stubs.py, from busrun/protocol/arguments.py.

from busrun.client.commands import Target
from busrun.protocol.snapshot import Snapshot

class PlainCommands:
    def interrupt(
        self, target: Target, checkpoint: bool = False, offload: bool = False, *, timeout: float | None = None
    ) -> list[Snapshot]:
        """Hold at the next safe point. `offload` frees the GPU until the worker is resumed."""
    def resume(self, target: Target, *, timeout: float | None = None) -> list[Snapshot]:
        """Go on with the next batch."""
    def step(self, target: Target, n: int = 1, *, timeout: float | None = None) -> list[Snapshot]:
        """Make exactly `n` more steps, and return when the worker holds again."""
    def terminate(
        self, target: Target, checkpoint: bool = True, *, force: bool = False, timeout: float | None = None
    ) -> list[Snapshot]:
        """End the run. Returns once its checkpoint is on disk. `force` ends its processes at once, with none."""
    def abort(self, target: Target, to: int | str | None = None, *, timeout: float | None = None) -> list[Snapshot]:
        """Have a trainer go back to its last checkpoint, or the one whose step or label is `to`, and hold.

        An evaluator drops the evaluation in progress.
        """
    def rollback(self, target: Target, to: int | str | None = None, *, timeout: float | None = None) -> list[Snapshot]:
        """Have a trainer go back to any step since its oldest checkpoint, or to a label, and hold.

        By default it goes to its newest checkpoint with finite weights. A later step than the present one brings back
        what was discarded. A time-out or Ctrl-C takes the rollback back.
        """
    def skip(self, target: Target, n: int = 1, *, timeout: float | None = None) -> list[Snapshot]:
        """Pass over the batches of the next `n` steps. A loop that draws its own gets other random numbers."""
    def checkpoint(self, target: Target, *, timeout: float | None = None) -> list[Snapshot]:
        """Write a checkpoint. Returns once it is safe on disk; training goes on meanwhile."""
    def pin(
        self, target: Target, label: str, step: int | None = None, *, timeout: float | None = None
    ) -> list[Snapshot]:
        """Give a label to a new checkpoint, or to the one that is kept of `step`. It is then never pruned."""
    def unpin(self, target: Target, label: str, *, timeout: float | None = None) -> list[Snapshot]:
        """Take a label away. Its checkpoint is then pruned like any other."""
