"""Records that the coordinator has not taken, in files: a worker writes them, and whoever can delivers them."""

import contextlib
from pathlib import Path

import msgpack
import xxhash

from busrun.files import MISSING, read_patiently, write_atomically
from busrun.protocol.codec import pack
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Branch, Records
from busrun.protocol.model import Model
from busrun.protocol.names import new_id
from busrun.protocol.records import Id
from busrun.protocol.snapshot import Snapshot

FORMAT = 1
_SUFFIX = ".spill"
_CHECKSUM_BYTES = 8


class Segment(Model, kw_only=True):
    """One file. It is never changed, and is deleted once the journal has it."""

    format: int = FORMAT
    time: float
    incarnation: Id
    snapshot: Snapshot
    messages: list[Records | Branch]


class DamagedSegment(BusrunError):
    pass


def segments_in(folder: Path, worker: str = "*", rank: int | None = None) -> list[Path]:
    """Each rank's in the order of their writing."""
    return sorted(folder.glob(f"{worker}/{'[0-9]*' if rank is None else rank}-*{_SUFFIX}"))


def serial_of(path: Path) -> int:
    return int(path.name.split("-")[1])


def write_segment(folder: Path, serial: int, segment: Segment) -> Path:
    home = folder / segment.snapshot.worker
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    path, content = home / f"{segment.snapshot.rank}-{serial:09d}-{new_id()}{_SUFFIX}", pack(segment)
    write_atomically(path, xxhash.xxh3_64_digest(content) + content)
    return path


def read_segment(path: Path) -> Segment | None:
    """None if it is gone, as it is when someone else has delivered it."""
    try:
        stored = read_patiently(path, Path.read_bytes)
    except MISSING:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if xxhash.xxh3_64_digest(content) != checksum:
        raise DamagedSegment(f"{path} is damaged, so its records are missing from the history.")
    fields = msgpack.unpackb(content)
    if fields["format"] != FORMAT:
        raise BusrunError(f"{path} has format version {fields['format']}, and this busrun reads version {FORMAT}.")
    return Segment.parse(fields)


def remove_segment(path: Path, is_damaged: bool = False) -> None:
    # One that stays is delivered again, and the journal knows its records by their marks.
    with contextlib.suppress(OSError):
        if is_damaged:
            path.rename(path.with_suffix(".damaged"))
        else:
            path.unlink()


def clear_leftovers(folder: Path, worker: str, rank: int) -> None:
    """Of a write that was killed."""
    for path in folder.glob(f"{worker}/.{rank}-*"):
        path.unlink(missing_ok=True)
