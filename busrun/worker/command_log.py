"""A trainer's record of the commands that a restart makes again: each `set`, and a terminate with no checkpoint."""

import contextlib
import threading
from typing import Any

from busrun.notices import warn
from busrun.protocol.errors import START_OVER, BusrunError
from busrun.state.checkpoint import CannotWrite
from busrun.state.manifest import Damaged
from busrun.state.shelf import Shelf
from busrun.state.since import SINCE, SPARE, Change, Position, Since, read_since, write_since, write_spare
from busrun.worker.member import Member
from busrun.worker.tuning import Rate


class CommandLog:
    """All ranks have the same. What it is given is on disk when it returns, or it raises on all and is as before."""

    def __init__(self, member: Member) -> None:
        self.since = Since()
        self.shelf: Shelf | None = None
        self._member = member
        self._writing = threading.RLock()
        self._is_as_stored = False

    def read(self) -> None:
        assert self.shelf
        crew, path = self._member.crew, self.shelf.path

        def read() -> str:
            try:
                since, self._is_as_stored = read_since(path), True
                return since.model_dump_json()
            except Damaged as error:
                if self._member.options.resume != "always":
                    raise BusrunError(
                        f'{error}. Continue without those with --resume (resume="always"), or {START_OVER}.'
                    ) from None
                warn(f"{error}. The run continues without those.")
                return Since().model_dump_json()

        self.since = Since.model_validate_json(crew.decide("the commands", read))

    def forget(self) -> None:
        self.since, self._is_as_stored = Since(), False

    def open(self) -> None:
        """Once the run is certain to go on: whatever the file had that is not this run's goes."""

        def write() -> None:
            if self.shelf and (self.shelf.path / SINCE).exists() and not self._is_as_stored:
                self._write(self.since, may_use_spare=True)
            elif self.shelf:
                write_spare(self.shelf.path, self.since)

        self._member.crew.decide("the commands", write)

    def to_repeat(self, applied: int) -> list[Change]:
        return [change for change in self.since.changes if change.number > applied]

    def add_set(
        self, number: int, saved: int, position: Position, params: dict[str, Any], rates: dict[str, Rate]
    ) -> None:
        since = self.since.with_change(Change(number=number, position=position, params=params, rates=rates), saved)

        def write() -> int:
            # No restart and no abort goes back further than the oldest checkpoint.
            oldest = min((entry.step for entry in self.shelf.entries()), default=0) if self.shelf else 0
            # The spare room is for the terminate that is the way out of a full disk.
            self._write(since.between(first_step=oldest), may_use_spare=False)
            return oldest

        self.since = since.between(first_step=self._member.crew.decide("set", write))

    def note_ending(self, reason: str | None) -> None:
        """With no reason, the run is continued after all."""
        since = self.since.model_copy(update={"terminated": reason})
        self._member.crew.decide("the end", lambda: self._write(since, may_use_spare=True))
        self.since = since

    def note_forced_ending(self, reason: str) -> None:
        """For any thread. The ranks do not meet."""
        self._write(self.since.model_copy(update={"terminated": reason}), may_use_spare=True)

    def put_back(self) -> None:
        """For any thread, should its file have been deleted with the checkpoints."""
        with self._writing, contextlib.suppress(BusrunError):
            if self.shelf and self._member.crew.leads and not (self.shelf.path / SPARE).exists():
                self._write(self.since, may_use_spare=False)

    def _write(self, since: Since, may_use_spare: bool) -> None:
        if self.shelf and self._member.crew.leads:
            with self._writing:
                try:
                    write_since(self.shelf.path, since, may_use_spare)
                    self.since = since
                except OSError as error:
                    raise CannotWrite(f"cannot write {self.shelf.path / SINCE}: {error.strerror}") from error
