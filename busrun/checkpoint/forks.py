"""Two notes beside a worker's checkpoints: how its process was started, and for a fork where it comes from."""

import contextlib
import os
from pathlib import Path

import xxhash

from busrun.checkpoint.manifest import FORMAT, check_format
from busrun.files import MISSING, read_patiently, write_atomically
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Score
from busrun.protocol.model import Invalid, JsonTable, Model
from busrun.protocol.records import Mark
from busrun.protocol.settings import LaunchNote
from busrun.protocol.snapshot import Parent

COMMAND, FORK = "command.json", "fork.json"


class CommandLine(Model, kw_only=True):
    format: int = FORMAT
    command: list[str]
    """Empty for a notebook."""
    directory: str
    variables: dict[str, str]
    ranks: int | None
    """If torchrun is to start them."""
    note: LaunchNote
    sources: dict[str, str]
    """The checksums of the script, its own modules and the config files among its arguments, by path."""
    earlier_stages: list[str | None] = []
    """The checkpoint directories of the script's stages before this one."""


class ForkNote(Model, kw_only=True):
    format: int = FORMAT
    parent: Parent
    epoch: int
    """It has its values from the first safe point at that step and in this epoch or a later one."""
    at: int | str | None
    """As it was asked for."""
    values: JsonTable
    scores: list[Score]
    """The source's, of the steps that the fork makes again with no evaluator."""
    lineage: list[Mark]
    """Of the source's records."""
    has_begun: bool = False


def checksum_of(source: Path) -> str:
    return xxhash.xxh3_64_hexdigest(source.read_bytes())


def read_command_line(directory: Path) -> CommandLine:
    path = directory / COMMAND
    try:
        # It is run, and its directory is named by a worker.
        if path.stat().st_uid != os.getuid():
            raise BusrunError(f"{path} is another user's, so its command is not run")
        line = CommandLine.from_json(read_patiently(path, Path.read_bytes))
    except (*MISSING, Invalid):
        raise BusrunError(
            f"{directory} has no note of how its worker was started. A later stage has none under ddp_spawn, or "
            "after one that its script has continued. Nor has a run of an earlier release until it is started again"
        ) from None
    check_format(path, line.format)
    return line


def read_fork_note(directory: Path) -> ForkNote | None:
    with contextlib.suppress(*MISSING, Invalid):
        return ForkNote.from_json(read_patiently(directory / FORK, Path.read_bytes))
    return None


def write_note(directory: Path, note: CommandLine | ForkNote) -> None:
    write_atomically(directory / (FORK if isinstance(note, ForkNote) else COMMAND), note.to_json().encode())
