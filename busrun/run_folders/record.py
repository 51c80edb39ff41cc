"""`run.json`: how a run was started, and whether it has come to its end."""

import contextlib
import re
from pathlib import Path

from busrun.checkpoint.manifest import FORMAT
from busrun.checkpoint.since import read_since
from busrun.files import write_even_if_full
from busrun.protocol.errors import BusrunError
from busrun.protocol.model import Invalid, Model
from busrun.transport.directory import BusDirectory

RECORD = "run.json"


class RunRecord(Model, kw_only=True):
    format: int = FORMAT
    script: str
    """Its name, which is that of its first folder."""
    part: str
    """Which of the runs of one start it is, for a script that has several."""
    worker: str
    checkpoint_dir: str | None
    """The script's own."""
    mirror: str | None = None
    """A checksum of its URL, which may have a password."""
    start: dict[str, dict[str, str]]
    """All that must be as it was for the run to be continued, by its kind."""
    opened: float
    finished: bool = False

    def write(self, folder: Path) -> None:
        write_even_if_full(folder / RECORD, self.to_json(indent=1).encode())


def folder_name(script: str, number: int) -> str:
    return script if number == 1 else f"{script}-{number}"


def number_of(folder: Path, script: str) -> int | None:
    match = re.fullmatch(rf"{re.escape(script)}(?:-([1-9][0-9]{{0,8}}))?", folder.name)
    return int(match[1] or 1) if match else None


def read_record(folder: Path) -> RunRecord | None:
    """None for a folder that is something else's, and so is left alone."""
    try:
        record = RunRecord.from_json((folder / RECORD).read_bytes())
    except (OSError, Invalid):
        return None
    if not (record.finished or record.checkpoint_dir):
        # A terminate by force leaves the process no time to note that here.
        with contextlib.suppress(BusrunError, OSError):
            if read_since(BusDirectory(folder).checkpoints(record.worker)).terminated is not None:
                record = record.replace(finished=True)
    return record if record.format == FORMAT else None
