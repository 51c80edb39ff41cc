"""A checkpoint's name and manifest: all that can be known of it without loading torch."""

import hashlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import Annotated, NamedTuple

import xxhash
from msgspec import Meta

from busrun.files import MISSING, read_patiently
from busrun.protocol.errors import BusrunError
from busrun.protocol.lifecycle import Finish
from busrun.protocol.model import After, Invalid, Model
from busrun.protocol.names import listing

FORMAT = 1
"""Of the files that lie beside the checkpoints."""
MANIFEST_FORMAT = 2
FROZEN_FORMAT = 3
"""Of a checkpoint that has tensors in frozen files, which a reader of version 2 would not look for."""
FROZEN = "frozen-"
MANIFEST = "manifest.json"
STATE = "state.pt"
BEST = "best"
EARLIER_BESTS = "bests"
SCORE = "score.json"
DISCARDED = "discarded"
EARLIER_RUNS = "earlier-runs"
HISTORY = "history"
"""With a mirror: a copy of the worker's records."""
MIRRORED = "mirrored.json"
STAGE = "stage.json"
PARTIAL = ".partial-"
PIN = "pin-"
"""Before a label, it names an empty file in the checkpoint that has that label."""


class Damaged(BusrunError):
    pass


def _lie_inside(files: dict[str, str]) -> dict[str, str]:
    if any(Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name for name in files):
        raise ValueError("it names a file outside the checkpoint")
    return files


class Manifest(Model, kw_only=True):
    format: int = MANIFEST_FORMAT
    step: int
    epoch: int
    batch: int
    time: float
    finite: bool
    """Whether no parameter is NaN or infinite."""
    outcome: Finish | None
    reason: str | None
    state_checksum: str
    ranks: Annotated[int, Meta(ge=1)] = 1
    after_command: bool = False
    """It was written only so that a command survives a kill. `keep` does not count it, and `abort` passes it over."""
    parts: Annotated[dict[str, str], After(_lie_inside)] = {}
    """The same for the other ranks' files, for frozen files, for shards and for a framework's own files, by name."""

    def frozen_files(self) -> dict[str, str]:
        return frozen_among(self.parts) if self.format == FROZEN_FORMAT else {}

    def encode(self) -> bytes:
        return _seal(self.as_dict())


def frozen_among(files: dict[str, str]) -> dict[str, str]:
    return {name: checksum for name, checksum in files.items() if re.fullmatch(rf"{FROZEN}[0-9]+\.pt", name)}


class Entry(NamedTuple):
    """A checkpoint's directory. The highest serial number is the head, whatever its step."""

    serial: int
    step: int
    path: Path


def entry_name(serial: int, step: int) -> str:
    return f"{serial:06d}-step-{step}"


def entries_in(directory: Path) -> list[Entry]:
    """Oldest first."""

    def read(_: Path) -> list[Entry]:
        # Not `glob`, which takes some errors for an empty directory.
        matches = ((re.fullmatch(r"([0-9]{6,})-step-([0-9]+)", path.name), path) for path in directory.iterdir())
        return sorted(Entry(int(match[1]), int(match[2]), path) for match, path in matches if match and path.is_dir())

    try:
        return read_patiently(directory, read)
    except MISSING:
        return []


def directory_with(checkpoint: str | None, otherwise: Path | None = None) -> Path | None:
    """That of a snapshot's checkpoint, if it is on this machine and has any."""
    latest = Path(checkpoint) if checkpoint else None
    # A snapshot may name a framework's file inside a checkpoint, or one that lies elsewhere.
    homes = [each.parent for each in (latest, latest.parent) if (each / MANIFEST).exists()] if latest else []
    # Or one that was pruned after the worker's last word.
    homes += [latest.parent] if latest and re.fullmatch(r"[0-9]+-step-[0-9]+", latest.name) else []
    return next(filter(entries_in, filter(None, [*homes, otherwise])), None)


def delete_checkpoint(path: Path) -> None:
    # Renamed first, so that a kill half-way does not leave what looks like a damaged checkpoint.
    shutil.rmtree(path.rename(path.with_name(PARTIAL + path.name.removeprefix(PARTIAL))))


def read_manifest(checkpoint: Path) -> Manifest:
    try:
        content = read_patiently(checkpoint / MANIFEST, Path.read_bytes)
        fields = json.loads(content)
    except (*MISSING, ValueError, RecursionError) as error:
        raise Damaged(f"its {MANIFEST} cannot be read ({getattr(error, 'strerror', 'not JSON')})") from None
    if not isinstance(fields, dict) or _seal(fields) != content:
        raise Damaged(f"its {MANIFEST} does not match its checksum")
    if fields.get("format") not in (MANIFEST_FORMAT, FROZEN_FORMAT):
        # Not Damaged: falling back to an older checkpoint would throw good work away.
        raise BusrunError(
            f"the checkpoint {checkpoint} has format version {fields.get('format')}, and this busrun reads "
            f"versions {MANIFEST_FORMAT} and {FROZEN_FORMAT}. Upgrade busrun."
        )
    try:
        return Manifest.parse(fields)
    except Invalid as error:
        raise Damaged(f"its {MANIFEST} is malformed ({error})") from None


def check_files(checkpoint: Path) -> Manifest:
    manifest = read_manifest(checkpoint)
    for name, checksum in {STATE: manifest.state_checksum, **manifest.parts}.items():
        try:
            if read_patiently(checkpoint / name, digest) != checksum:
                raise Damaged(f"its {name} does not match its checksum")
        except MISSING as error:
            raise Damaged(f"its {name} cannot be read ({error.strerror})") from None
    return manifest


def is_after_command(entry: Entry) -> bool:
    try:
        return read_manifest(entry.path).after_command
    except Damaged:
        return False


def labels_of(entry: Entry) -> list[str]:
    try:
        names = read_patiently(entry.path, os.listdir)
    except MISSING:
        return []
    return sorted(name.removeprefix(PIN) for name in names if name.startswith(PIN))


def pins_in(directory: Path) -> dict[str, Entry]:
    entries = (*entries_in(directory / DISCARDED), *entries_in(directory))
    return {label: entry for entry in entries for label in labels_of(entry)}


def find_pin(directory: Path, label: str) -> Entry:
    if label not in (pins := pins_in(directory)):
        raise BusrunError(f"no checkpoint has the label {label}; there are {listing(pins) if pins else 'no pins'}")
    return pins[label]


def check_format(path: Path, version: int) -> None:
    if version != FORMAT:
        raise BusrunError(
            f"{path} has format version {version}, and this busrun reads version {FORMAT}. Upgrade busrun."
        )


def digest(path: Path) -> str:
    # Against damage, not forgery. SHA-256 takes longer than the disk on a processor with no instruction for it.
    with path.open("rb") as file:
        return str(hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())


def _seal(fields: dict[str, object]) -> bytes:
    """The one spelling of these fields, with their checksum. So a change to any byte of the file shows."""
    content = {key: value for key, value in fields.items() if key != "checksum"}
    checksum = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    return json.dumps({**content, "checksum": checksum}, sort_keys=True, indent=2).encode() + b"\n"
