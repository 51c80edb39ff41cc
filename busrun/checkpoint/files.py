"""One checkpoint on disk: a directory that appears whole or not at all."""

import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from msgspec import Struct

from busrun.checkpoint.content import Content, SavedPosition, section_of
from busrun.checkpoint.finite import is_finite
from busrun.checkpoint.frozen import FrozenFiles, with_frozen
from busrun.checkpoint.manifest import (
    FROZEN_FORMAT,
    MANIFEST,
    MANIFEST_FORMAT,
    PARTIAL,
    STATE,
    Damaged,
    Manifest,
    check_files,
    digest,
    frozen_among,
    read_manifest,
)
from busrun.checkpoint.parts import digests_of, filled_in, take_out_shards, without_repeats
from busrun.checkpoint.tensor_files import load_file, write_file
from busrun.files import Unreadable, sync
from busrun.protocol.errors import BusrunError
from busrun.protocol.lifecycle import Finish
from busrun.state.exchange import ALONE, Exchange
from busrun.state.kept_buffers import Large
from busrun.state.shards import SHARDS, write_shards

Result = TypeVar("Result")

Enclose = Callable[[Path], Iterable[Path]]
"""Puts a framework's own files into a checkpoint's directory, on rank 0, and returns them."""


class CannotWrite(BusrunError):
    """The disk refused. Nothing is wrong with the state, so trying again later can work."""

    remedy = "Make room"


class CannotCapture(CannotWrite):
    """The state could not be copied."""

    remedy = "See to that"


class Checkpoint(Struct, frozen=True):
    path: Path | None
    """None for one that is in memory only."""
    content: Content
    outcome: Finish | None = None
    reason: str | None = None
    ranks: int = 1

    @property
    def step(self) -> int:
        return self.position["step"]

    @property
    def position(self) -> SavedPosition:
        return self.content["position"]

    def section(self, key: str) -> Any:
        return section_of(self.content, key)


class Occasion(NamedTuple):
    """Why a checkpoint is written, as its manifest has it."""

    outcome: Finish | None = None
    reason: str | None = None
    after_command: bool = False


class Writers(Struct, frozen=True):
    """The ranks that write a checkpoint together."""

    exchange: Exchange = ALONE
    group: Any = None
    """For sharded state: a process group that nothing else uses."""
    frozen: FrozenFiles | None = None
    """Rank 0's."""


def write_checkpoint(
    path: Path,
    content: Content,
    large: Mapping[int, Large],
    occasion: Occasion,
    writers: Writers,
    enclose: Enclose | None = None,
) -> None:
    """All ranks call it. The checkpoint gets its name only when every rank's part is on disk."""
    partial, ranks = path.with_name(PARTIAL + path.name), writers.exchange
    finite, position = is_finite(content, large), content["position"]
    content, shards = take_out_shards(content) if writers.group else (content, {})

    def begin() -> dict[str, bytes]:
        path.parent.mkdir(exist_ok=True)
        partial.mkdir()
        return digests_of(content) if ranks.size > 1 else {}

    def write_part() -> dict[str, str]:
        file = partial / _part_name(ranks.rank)
        if writers.frozen:
            files = writers.frozen.write(file, content, large)
        else:
            files = {file.name: write_file(file, content if ranks.leads else without_repeats(content, leaders))}
        own = [
            *partial.glob(f"{SHARDS}/__{ranks.rank}_*"),
            *(partial.glob(f"{SHARDS}/.metadata") if ranks.leads else ()),
        ]
        return files | {str(each.relative_to(partial)): digest(each) for each in own}

    def commit() -> None:
        files = {name: checksum for _, checksums in reports for name, checksum in checksums.items()}
        version = FROZEN_FORMAT if frozen_among(files) else MANIFEST_FORMAT
        for each in enclose(partial) if enclose else ():
            sync(each)
            files[str(each.relative_to(partial))] = digest(each)
        manifest = Manifest(
            format=version,
            step=position["step"],
            epoch=position["epoch"],
            batch=position["batch"],
            time=time.time(),
            finite=all(each for each, _ in reports),
            **occasion._asdict(),
            state_checksum=files.pop(STATE),
            ranks=ranks.size,
            parts=files,
        )
        (partial / MANIFEST).write_bytes(manifest.encode())
        for each in (partial / MANIFEST, *partial.glob(SHARDS), partial):
            sync(each)
        partial.rename(path)
        sync(path.parent)

    def explained(work: Callable[[], Result]) -> Result:
        try:
            return work()
        except (OSError, RuntimeError, Damaged, Unreadable) as error:
            cause = next((each for each in (error.__cause__, error.__context__) if isinstance(each, OSError)), error)
            raise CannotWrite(
                f"cannot write a checkpoint in {path.parent}: {getattr(cause, 'strerror', cause)}"
            ) from error

    try:
        leaders = ranks.decide("a checkpoint's start", lambda: explained(begin))
        if writers.group:
            ranks.together(
                "its shards", lambda: explained(lambda: write_shards(shards, partial / SHARDS, writers.group))
            )
        reports = ranks.gather("its files", (finite, ranks.together("its parts", lambda: explained(write_part))))
        ranks.decide("its end", lambda: explained(commit))
    except CannotWrite:
        if ranks.leads:
            shutil.rmtree(partial, ignore_errors=True)
        raise


def read_checkpoint(path: Path) -> Checkpoint:
    """Rank 0's part, after a check of all of them."""
    return read_part(path, 0, check_files(path).ranks)


def read_part(path: Path, rank: int, ranks: int) -> Checkpoint:
    """With another number of ranks than it has, each gets rank 0's."""
    manifest = read_manifest(path)
    content = with_frozen(load_file(path / STATE), path, manifest)
    if manifest.parts:
        own = load_file(path / _part_name(rank)) if rank and ranks == manifest.ranks else content
        content = filled_in(own, content, path)
    return Checkpoint(path, cast(Content, content), manifest.outcome, manifest.reason, manifest.ranks)


def at_epoch_start(content: Content) -> Content:
    """For going on with data that may be another, or that cannot be read again."""
    return {
        **content,
        "position": {**content["position"], "batch": 0, "mid_epoch": False},
        "data": {**content["data"], "notes": None, "mid_epoch": False},
        "seen": None,
    }


def _part_name(rank: int) -> str:
    return f"rank-{rank}.pt" if rank else STATE
