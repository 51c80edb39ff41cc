"""Where `abort` takes a Trainer that has no checkpoint directory: a copy of its state in memory."""

from busrun.checkpoint.files import Checkpoint
from busrun.protocol.errors import BusrunError
from busrun.state.staging import Staging
from busrun.worker.run_state import RunState


class RestorePoint:
    def __init__(self, wanted: bool) -> None:
        self.is_wanted = wanted
        self._checkpoint: Checkpoint | None = None
        self._why_none = "it has none yet"

    def take(self, state: RunState) -> None:
        self.is_wanted, self._checkpoint = False, None
        try:
            self._checkpoint = Checkpoint(None, state.capture(Staging()))
        except BusrunError as error:
            # Most runs are never aborted, and should not fail for want of it.
            self._why_none = str(error)

    def read(self, step: int | str | None) -> Checkpoint:
        if self._checkpoint is None:
            raise BusrunError(f"there is no restore point: {self._why_none}")
        if step not in (None, self._checkpoint.step):
            raise BusrunError(f"with no checkpoint_dir, the only restore point is at step {self._checkpoint.step}")
        return self._checkpoint
