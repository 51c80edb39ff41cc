"""Taking one of a script's folders under runs/, so that no other process does."""

import contextlib
import itertools
import shutil
from pathlib import Path
from typing import Self

from filelock import Timeout

from busrun.checkpoint.manifest import entries_in
from busrun.locks import Lock
from busrun.notices import printable, say
from busrun.protocol.errors import BusrunError
from busrun.protocol.settings import Resume
from busrun.run_folders import choosing
from busrun.run_folders.record import RunRecord, folder_name, number_of, read_record
from busrun.transport.directory import RUNS, BusDirectory

RUN_LOCK = "run.lock"


class RunFolder:
    def __init__(self, path: Path, record: RunRecord, is_new: bool = False) -> None:
        """Raises Timeout if its run is live, and OSError if it cannot be written."""
        self.directory = BusDirectory(path.absolute())
        self.record, self._is_new = record, is_new
        self._lock = Lock(self.directory.path / RUN_LOCK, patience=0)

    @classmethod
    def new(cls, record: RunRecord) -> Self:
        RUNS.mkdir(exist_ok=True)
        last = max((number_of(each, record.script) or 0 for each in RUNS.iterdir()), default=0)
        for number in itertools.count(last + 1):
            path = RUNS / folder_name(record.script, number)
            # Of two copies that start at once, one makes it.
            with contextlib.suppress(FileExistsError):
                path.mkdir(mode=0o700)
                break
        try:
            (folder := cls(path, record, is_new=True)).note_start()
        except OSError:
            shutil.rmtree(path, ignore_errors=True)
            raise
        return folder

    def note_start(self) -> None:
        self.record.write(self.directory.path)

    def close(self, is_finished: bool) -> None:
        if is_finished:
            with contextlib.suppress(OSError):
                self.record.replace(finished=True).write(self.directory.path)
        self._lock.release()

    def give_up(self) -> None:
        """The run was refused before it began."""
        self._lock.release()
        if self._is_new:
            shutil.rmtree(self.directory.path, ignore_errors=True)


def take_folder(wanted: RunRecord, mode: Resume, named: Path | None) -> RunFolder:
    """Says which it is. Raises OSError if there can be none."""
    folders = [each for each in RUNS.iterdir() if number_of(each, wanted.script)] if RUNS.is_dir() else []
    records = {each: record for each in folders if (record := read_record(each))}
    earlier, live = [named] if named else choosing.to_continue(records, wanted, mode), set()
    if wanted.checkpoint_dir and not (named or entries_in(Path(wanted.checkpoint_dir))):
        earlier = []
    for path in earlier:
        try:
            folder = RunFolder(path, wanted)
        except Timeout:
            live.add(path)
            continue
        except OSError:
            continue
        # It may have finished since it was read.
        is_its_own = wanted.checkpoint_dir or (
            wanted.mirror and path in records and records[path].mirror == wanted.mirror
        )
        if mode == "auto" and not is_its_own and (now := read_record(path)) and now.finished:
            records[path] = now
            folder.close(is_finished=False)
            continue
        say(printable(f"continuing the run {path}. BUSRUN_RESUME=never starts a new one."))
        return folder
    if earlier and mode == "always":
        problem = "is live. End it first" if live else "cannot be written. Mend that"
        raise BusrunError(f"the run to continue, {earlier[0]}, {problem}, or leave BUSRUN_RESUME out for a new run.")
    folder = RunFolder.new(wanted)
    path = RUNS / folder.directory.path.name
    if wanted.mirror and mode != "never":
        say(printable(f"this run is kept in {path}, and continues from its mirror if that has one."))
    else:
        say(printable(f"this is a new run, {path}.{choosing.why_new(records, wanted, mode, live)}"))
    return folder
