"""Moving a worker's records between its outbox and the disk, while the coordinator does not take them."""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

from busrun.notices import say
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Branch, Hello, Records
from busrun.protocol.snapshot import Snapshot
from busrun.transport import spill
from busrun.transport.directory import SPILL
from busrun.worker.link.outbox import SPILL_SECONDS, Outbox
from busrun.worker.options import Options


class Spiller:
    def __init__(self, outbox: Outbox, options: Options, rank: int, describe: Callable[[], Hello]) -> None:
        assert options.bus
        self._outbox, self._options, self._rank, self._describe = outbox, options, rank, describe
        self._bus = options.bus.directory
        self._lock = threading.Lock()
        self._serial = 0
        self._kept: set[str] = set()
        """Files that could not be read. One in the bus directory has the history say so."""
        self._next_try = 0.0
        self._failure: OSError | None = None

    def take_over(self) -> None:
        """What earlier processes have left goes first."""
        found, name = [], self._options.name
        for folder in self._folders():
            with contextlib.suppress(OSError):
                found += spill.segments_in(folder, name, self._rank)
        for path in sorted(found, key=spill.serial_of):
            self._outbox.add(path)
            self._serial = spill.serial_of(path)

    def spill(self, everything: bool = False) -> None:
        with self._lock:
            while (everything or time.monotonic() > self._next_try) and (due := self._outbox.to_spill(everything)):
                if (path := self._write(due)) is None:
                    self._next_try = time.monotonic() + SPILL_SECONDS
                    self._drop_excess()
                    return
                self._outbox.note_spilled(due, path)

    def feed(self) -> bool:
        """Delete the files that the journal has, and give the outbox the next if that is due. True if it was."""
        if not self._outbox.has_had_files:
            return False
        with self._lock:
            self._remove_delivered()
            if path := self._outbox.next_file():
                self._outbox.load(path, self._read(self._present_place(path)))
            return path is not None

    def finish(self, unheard: Snapshot | None) -> None:
        """Leave all on disk that has not arrived, and say what becomes of it. That may be its last snapshot too."""
        self.spill(everything=True)
        with self._lock:
            if unheard and self._bus and self._bus.path.is_dir() and not self._rank:
                self._write([], unheard)
            self._remove_delivered()
            for folder in self._folders():
                with contextlib.suppress(OSError):
                    spill.clear_leftovers(folder, self._options.name, self._rank)
        if self._outbox.undelivered() or self._outbox.dropped_records:
            cause = self._failure.strerror if self._failure else "no disk took them"
            dropped = f" {count} were dropped." if (count := self._outbox.dropped_records) else ""
            say(f"some records reached neither the coordinator nor a disk ({cause}).{dropped}")
        if files := [each for each in map(self._present_place, self._outbox.files()) if each.exists()]:
            is_on_bus = self._bus and all(each.is_relative_to(self._bus.spill) for each in files)
            fate = "are part of the history" if is_on_bus else "join the history when this worker is started again"
            say(f"the last records have not reached the coordinator. They are in {files[-1].parent}, and {fate}.")

    def _folders(self) -> list[Path]:
        """The bus directory comes first, since there the records need no worker to deliver them."""
        own = self._options.checkpoint_directory()
        return [*([self._bus.spill] if self._bus else []), *([own / SPILL] if own else [])]

    def _present_place(self, path: Path) -> Path:
        """The bus directory may have been renamed."""
        places = (folder / path.parent.name / path.name for folder in self._folders())
        return next((each for each in places if each.exists()), path)

    def _write(self, messages: list[Records | Branch], snapshot: Snapshot | None = None) -> Path | None:
        hello, self._serial = self._describe(), self._serial + 1
        segment = spill.Segment(
            time=time.time(), incarnation=hello.incarnation, snapshot=snapshot or hello.snapshot, messages=messages
        )
        for folder in self._folders():
            try:
                if self._bus and folder.is_relative_to(self._bus.path):
                    self._bus.make()
                return spill.write_segment(folder, self._serial, segment)
            except OSError as error:
                self._failure = error
        return None

    def _read(self, path: Path) -> list[Records | Branch]:
        try:
            segment = spill.read_segment(path)
        except BusrunError as error:
            say(str(error))
            self._kept.add(path.name)
            return []
        # This process sends its own branches from memory, and an earlier one must not come after a later.
        kinds = Records if self._outbox.branch else Records | Branch
        return [each for each in (segment.messages if segment else ()) if isinstance(each, kinds)]

    def _remove_delivered(self) -> None:
        for path in self._outbox.take_delivered_files():
            if path.name not in self._kept:
                spill.remove_segment(self._present_place(path))

    def _drop_excess(self) -> None:
        had_dropped = self._outbox.dropped_records
        self._outbox.drop_excess()
        if self._outbox.dropped_records and not had_dropped:
            say("neither the coordinator nor a disk takes this worker's records. The oldest are being dropped.")
