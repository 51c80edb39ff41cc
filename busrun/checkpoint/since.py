"""The commands that a restart makes again, in a file beside the checkpoints."""

import contextlib
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import msgspec

from busrun.checkpoint.manifest import FORMAT, Damaged, check_format
from busrun.files import FULL, MISSING, overwrite, read_patiently, replacing, sync
from busrun.protocol.model import JsonTable, Model, defaults_of

SINCE = "since.json"
SPARE = "since.spare"
"""A copy, with blanks after it. It stands in for a damaged one, and its room takes a terminate on a full disk."""
_SPARE_ROOM = 32 * 1024

Position = tuple[int, int, bool]
"""The step, the epoch, and whether that epoch's batches have begun."""


class Change(Model):
    """One `set` or `skip`, and the safe point at which it was applied."""

    number: int
    position: Position
    params: JsonTable
    rates: dict[str, tuple[float, float | None]]
    skip: int = 0


class Since(Model):
    """What was acknowledged without a checkpoint, and must survive a kill all the same."""

    format: int = FORMAT
    changes: list[Change] = []
    terminated: str | None = None
    """The reason, for a run that was terminated without a checkpoint."""
    breaks: list[tuple[int, int]] = []
    """The serial number and the step of the checkpoint after each command that cannot be made again."""
    checksum: int | None = None

    def with_change(self, change: Change, saved: int) -> Self:
        """`change` is numbered after the last one that was applied. The first `saved` may be in a checkpoint.

        Any with later numbers were lost in a kill and are still to be made again, but for the values that this sets.
        """
        made = [each for each in self.changes if each.number < change.number]
        if (
            made
            and made[-1].position == change.position
            and made[-1].number > saved
            and not (change.skip or made[-1].skip)
        ):
            last = made.pop()
            change = change.replace(params=last.params | change.params, rates=last.rates | change.rates)
        coming = [
            Change(
                number=each.number + 1,
                position=each.position,
                skip=each.skip,
                params={key: value for key, value in each.params.items() if key not in change.params},
                rates={key: value for key, value in each.rates.items() if key not in change.rates},
            )
            for each in self.changes
            if each.number >= change.number
        ]
        return self.replace(changes=[*made, change, *coming])

    def from_step(self, step: int) -> Self:
        changes = [each for each in self.changes if each.position[0] >= step]
        return self.replace(changes=changes, breaks=[each for each in self.breaks if each[1] >= step])

    def up_to(self, step: int, serial: int, saved: int = 0) -> Self:
        """For going to that step from that checkpoint, which has the first `saved` changes in it."""
        changes = [each for each in self.changes if each.number <= saved or each.position[0] < step]
        return self.replace(changes=changes, breaks=[each for each in self.breaks if each[0] <= serial])


def read_since(directory: Path) -> Since:
    damaged = []
    for path in (directory / SINCE, directory / SPARE):
        with contextlib.suppress(*MISSING):
            content = read_patiently(path, Path.read_bytes)
            with contextlib.suppress(ValueError):
                since = Since.from_json(content)
                if since.checksum is None or since.checksum == _checksum_of(content):
                    check_format(path, since.format)
                    return since
            damaged.append(path)
    if directory / SINCE in damaged:
        raise Damaged(f"{directory / SINCE} is damaged, and may have had a `set` or a terminate that was acknowledged")
    return Since()


@contextlib.contextmanager
def writing_since(directory: Path, since: Since) -> Iterator[None]:
    """It takes effect after the block. Raises an OSError, before the block if the disk is full."""
    with replacing(directory / SINCE, _encode(since)):
        yield
    write_spare(directory, since)


def write_since(directory: Path, since: Since, may_use_spare: bool) -> None:
    try:
        with writing_since(directory, since):
            pass
    except OSError as error:
        if not (may_use_spare and error.errno in FULL and (directory / SPARE).exists()):
            raise
        overwrite(directory / SPARE, _encode(since))
        (directory / SPARE).replace(directory / SINCE)
        sync(directory)


def write_spare(directory: Path, since: Since) -> None:
    path = directory / SPARE
    try:
        path.touch(0o600)
        with path.open("r+b") as file:
            file.write(_encode(since) + b" " * _SPARE_ROOM)
            file.truncate()
    except OSError:
        # One that is out of date must not stand in.
        with contextlib.suppress(OSError):
            path.unlink()


def _encode(since: Since) -> bytes:
    return since.replace(checksum=_checksum_of(since.to_json())).to_json().encode()


def _checksum_of(content: str | bytes) -> int:
    """Of the fields that differ from their defaults, as compact JSON with each number spelled as the file has it."""
    fields = json.loads(content, parse_float=msgspec.Raw, parse_constant=msgspec.Raw)
    changes = [
        {key: value for key, value in each.items() if (key, value) != ("skip", 0)} for each in fields.get("changes", ())
    ]
    fields = {**fields, "changes": changes, "checksum": None}
    differing = {key: fields[key] for key, default in defaults_of(Since).items() if fields.get(key, default) != default}
    return zlib.crc32(msgspec.json.encode(differing))
