"""A trainer's record of the commands that a restart makes again: `set`, `skip`, and `terminate --no-checkpoint`."""

import contextlib
import threading
from pathlib import Path

from busrun.checkpoint.claim import Claim
from busrun.checkpoint.files import CannotWrite
from busrun.checkpoint.manifest import Damaged, entries_in
from busrun.checkpoint.since import SINCE, SPARE, Change, Since, read_since, write_since, write_spare
from busrun.checkpoint.store import directory_of
from busrun.gate import NEVER
from busrun.notices import warn
from busrun.protocol.errors import START_OVER, BusrunError
from busrun.worker.worker import Worker


class CommandLog:
    """All ranks have the same. What it is given is on disk when it returns, or it raises on all and is as before."""

    def __init__(self, worker: Worker, claim: Claim | None) -> None:
        self.since = Since()
        self._worker, self._claim = worker, claim
        self._writing = threading.RLock()
        self._is_as_stored = False

    @property
    def _path(self) -> Path:
        assert self._claim
        return directory_of(self._claim)

    def read(self) -> None:
        ranks, path = self._worker.ranks, self._path

        def read() -> str:
            try:
                since, self._is_as_stored = read_since(path), True
                return since.to_json()
            except Damaged as error:
                if self._worker.options.resume != "always":
                    raise BusrunError(
                        f'{error}. Continue without those with --resume (resume="always"), or {START_OVER}.'
                    ) from None
                warn(f"{error}. The run continues without those.")
                return Since().to_json()

        self.since = Since.from_json(ranks.decide("the commands", read))

    def forget(self) -> None:
        self.since, self._is_as_stored = Since(), False

    def open(self) -> None:
        """Once the run is certain to go on: whatever the file had that is not this run's goes."""

        def write() -> None:
            if self._claim and (self._path / SINCE).exists() and not self._is_as_stored:
                self._write(self.since, may_use_spare=True)
            elif self._claim:
                write_spare(self._path, self.since)

        self._worker.ranks.decide("the commands", write)

    def to_repeat(self, applied: int) -> list[Change]:
        return [change for change in self.since.changes if change.number > applied]

    def add(self, change: Change, saved: int) -> None:
        """The first `saved` changes may be in a checkpoint."""
        self._store(self.since.with_change(change, saved))

    def add_break(self) -> None:
        """After the checkpoint of a command that cannot be made again, which is what counts."""
        if self._claim:
            serial, step = self._worker.ranks.decide("a change", lambda: entries_in(self._path)[-1][:2])
            with contextlib.suppress(CannotWrite):
                self._store(self.since.replace(breaks=[*self.since.breaks, (serial, step)]))

    def _store(self, since: Since) -> None:
        def write() -> int:
            # No restart and no abort goes back further than the oldest checkpoint.
            oldest = min((entry.step for entry in entries_in(self._path)), default=0) if self._claim else 0
            # The spare room is for the terminate that is the way out of a full disk.
            self._write(since.from_step(oldest), may_use_spare=False)
            return oldest

        self.since = since.from_step(self._worker.ranks.decide("set", write))

    def note_ending(self, reason: str | None) -> None:
        """With no reason, the run is continued after all."""
        since = self.since.replace(terminated=reason)
        self._worker.ranks.decide("the end", lambda: self._write(since, may_use_spare=True))
        self.since = since

    def note_forced_ending(self, reason: str) -> None:
        """For any thread. The ranks do not sync."""
        self._write(self.since.replace(terminated=reason), may_use_spare=True)

    def forget_after(self, number: int) -> None:
        """The ranks do not sync."""
        self._write(self.since.up_to(0, NEVER, number), may_use_spare=True)

    def put_back(self) -> None:
        """For any thread, should its file have been deleted with the checkpoints."""
        with self._writing, contextlib.suppress(BusrunError):
            if self._claim and self._worker.ranks.leads and not (self._path / SPARE).exists():
                self._write(self.since, may_use_spare=False)

    def _write(self, since: Since, may_use_spare: bool) -> None:
        if self._claim and self._worker.ranks.leads:
            with self._writing:
                try:
                    write_since(self._path, since, may_use_spare)
                    self.since = since
                except OSError as error:
                    raise CannotWrite(f"cannot write {self._path / SINCE}: {error.strerror}") from error
