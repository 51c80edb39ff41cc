"""What a stage of a framework's job keeps in its checkpoint directory."""

import contextlib
from pathlib import Path

from busrun.checkpoint.manifest import STAGE
from busrun.protocol.model import Invalid, Model


class Site(Model):
    """Hashes of what a call is known by."""

    lines: str
    """Those that led to it."""
    counters: str
    """The variables of the loops around those that are the same in every process, as of a `range`."""
    values: str
    """All their variables."""


class StageNote(Model):
    site: Site
    sources: dict[str, str]
    """The hashes of the files with those lines."""
    run: str | None = None
    """Which run of it has ended, if one has."""
    failure: str | None = None
    """Likewise, if one has failed and its framework has tried again."""


def read_stage_note(directory: Path) -> StageNote | None:
    with contextlib.suppress(OSError, Invalid):
        return StageNote.from_json((directory / STAGE).read_bytes())
    return None
