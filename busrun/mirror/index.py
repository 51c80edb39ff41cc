"""What a mirror has, whose it is, and what a start does about it. Pure."""

import re
from collections.abc import Collection, Iterable
from typing import Annotated, Literal

from busrun.checkpoint.manifest import FORMAT, MANIFEST
from busrun.protocol.model import After, Model
from busrun.protocol.records import Id
from busrun.protocol.snapshot import Count

_NAME = r"[\w%@+=~-][\w%@+=~.-]*"
_CHECKPOINT = r"(?:discarded/)?([0-9]{6,18})-step-([0-9]{1,18})"
# A checkpoint may hold a framework's file, under any name that its job has chosen.
_PATHS = re.compile(rf"{_CHECKPOINT}(?:/(?:[^./\0][^/\0]*|\.metadata))+|(?:bests|waiting)(?:/{_NAME})+|since\.json")

Plan = Literal["keep", "fetch", "refuse"]


def _check_paths(paths: Collection[str]) -> Collection[str]:
    """Whoever can write to the bucket must not be able to write anywhere on a machine that reads it."""
    for path in paths:
        if not _PATHS.fullmatch(path):
            raise ValueError(f"{path!r:.200} is no file of a checkpoint directory")
    return paths


def _check_best(name: str) -> str:
    _check_paths([f"bests/{name}"])
    return name


class File(Model):
    size: Count
    checksum: str | None = None
    """Files that have the same are uploaded once."""


class Contents(Model):
    """A checkpoint directory at one instant."""

    files: Annotated[dict[str, File], After(_check_paths)] = {}
    """These never change under their names."""
    texts: Annotated[dict[str, str], After(_check_paths)] = {}
    """Small files that do change, and so are kept in the index itself."""
    best: Annotated[str | None, After(_check_best)] = None

    def checkpoints(self) -> list[str]:
        """Their folders, with the head last."""
        folders = (each.removesuffix(f"/{MANIFEST}") for each in self.files if each.endswith(f"/{MANIFEST}"))
        return sorted((each for each in folders if each == checkpoint_of(each)), key=_order_of)

    def pinned(self) -> set[str | None]:
        return {checkpoint_of(each) for each in self.texts} - {None}

    def lasting(self) -> "Contents":
        """What is meant to be kept for good: pinned checkpoints and best weights."""
        kept = self.without(set(self.checkpoints()) - self.pinned())
        files = {path: each for path, each in kept.files.items() if not path.startswith("waiting/")}
        return Contents(files=files, texts={path: "" for path in kept.texts if checkpoint_of(path)}, best=self.best)

    def over(self, other: "Contents") -> "Contents":
        return Contents(files=other.files | self.files, texts=other.texts | self.texts, best=self.best or other.best)

    def head_step(self) -> int | None:
        return next((numbers_of(each)[1] for each in reversed(self.checkpoints())), None)

    def without(self, checkpoints: Iterable[str]) -> "Contents":
        left_out = set(checkpoints)
        files = {path: each for path, each in self.files.items() if checkpoint_of(path) not in left_out}
        texts = {path: each for path, each in self.texts.items() if checkpoint_of(path) not in left_out}
        return Contents(files=files, texts=texts, best=self.best)


class Home(Model, kw_only=True):
    """`mirrored.json` in a checkpoint directory."""

    format: int = FORMAT
    run: Id
    directory: Id
    """Another for each directory that the run has been in."""


class Index(Model, kw_only=True):
    """Only what the newest index lists counts. It is written last, so nothing shows by half."""

    format: int = FORMAT
    home: Home | None = None
    """Of the directory that it is a copy of."""
    writer: Id
    """The one process that may write the next."""
    serial: Count = 0
    """The highest number of a checkpoint that anyone has begun to upload."""
    contents: Contents = Contents()
    rescued: Contents = Contents()
    """The part of that which has outlived a deletion of the directory."""


def plan_start(index: Index | None, home: Home | None, ours: int, starts_over: bool) -> Plan:
    """`home` is the directory's note, and `ours` the highest number that a checkpoint in it has had, or 0."""
    if starts_over or index is None or index.home is None:
        return "keep"
    theirs = max((numbers_of(each)[0] for each in index.contents.checkpoints()), default=0)
    if home is None or home.run != index.home.run:
        return "fetch" if not ours else "refuse" if theirs else "keep"
    # The run has gone on elsewhere, or this disk is an old image.
    has_moved_on = home.directory != index.home.directory or theirs > ours
    return "fetch" if has_moved_on and (theirs or not ours) else "keep"


def next_contents(local: Contents, mirrored: Contents) -> Contents:
    """With the newest checkpoint that the mirror lacks, and all that are pinned. So a slow bucket still gets those."""
    lacking = [each for each in local.checkpoints() if f"{each}/{MANIFEST}" not in mirrored.files]
    return local.without(set(lacking[:-1]) - local.pinned())


def is_mirrored(path: str) -> bool:
    return bool(_PATHS.fullmatch(path))


def checkpoint_of(path: str) -> str | None:
    match = re.match(rf"{_CHECKPOINT}(?=/|$)", path)
    return match[0] if match else None


def numbers_of(checkpoint: str) -> tuple[int, int]:
    """Its serial number and its step."""
    match = re.fullmatch(_CHECKPOINT, checkpoint)
    assert match
    return int(match[1]), int(match[2])


def _order_of(checkpoint: str) -> tuple[bool, int]:
    return "/" not in checkpoint, numbers_of(checkpoint)[0]
