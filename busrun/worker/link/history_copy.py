"""A copy of a rank's records in its checkpoint directory, for a mirror. They go with the machine otherwise."""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

from busrun.checkpoint.manifest import HISTORY
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Records
from busrun.protocol.names import new_id
from busrun.transport.spill import Segment, write_segment
from busrun.worker.link.outbox import SEGMENT_BYTES
from busrun.worker.worker import Worker


class HistoryCopy:
    def __init__(self, worker: Worker, directory: Callable[[], Path]) -> None:
        self._worker, self._directory = worker, directory
        self._unsaved: list[Records] = []
        self._bytes = 0
        self._writing = threading.Lock()

    def open(self) -> None:
        if self._worker.link:
            self._worker.link.outbox.listeners.append(self._note)

    def save_soon(self) -> None:
        """All up to this step, and before the checkpoint that is being begun appears."""
        self._worker.recorder.flush(self._worker.progress.step, wait=True)
        self._worker.disk_thread.do(self._save)

    def close(self) -> None:
        if self._worker.options.role == "trainer":
            self._worker.recorder.flush(self._worker.progress.step, wait=False)
        self._save()

    def _note(self, records: Records) -> None:
        self._unsaved.append(records)
        self._bytes += len(records.rows)
        # An evaluator has no checkpoints to go by.
        if self._bytes > SEGMENT_BYTES or self._worker.options.role == "evaluator":
            self._bytes = 0
            threading.Thread(target=self._save, name="busrun-history", daemon=True).start()

    def _save(self) -> None:
        """What a disk does not take is tried again with the next."""
        with self._writing, contextlib.suppress(OSError, BusrunError):
            if messages := self._unsaved[:]:
                snapshot = self._worker.snapshot(wait_for_values=False)
                segment = Segment(time=time.time(), incarnation=new_id(), snapshot=snapshot, messages=[*messages])
                write_segment(self._directory() / HISTORY, 0, segment)
                del self._unsaved[: len(messages)]
                self._bytes = 0
