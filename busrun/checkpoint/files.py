"""One checkpoint on disk: a directory that appears whole or not at all."""

import contextlib
import pickle
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch.utils.serialization import config as serialization_config

from busrun.checkpoint.content import Content, SavedPosition, section_of
from busrun.checkpoint.manifest import MANIFEST, STATE, Damaged, Manifest, digest, read_manifest
from busrun.checkpoint.parts import digests_of, filled_in, take_out_shards, without_repeats
from busrun.files import MISSING, Unreadable, read_patiently, sync, syncing
from busrun.protocol.errors import BusrunError
from busrun.protocol.lifecycle import Finish
from busrun.state.exchange import ALONE, Exchange
from busrun.state.shards import SHARDS, Shard, write_shards

Result = TypeVar("Result")

Enclose = Callable[[Path], Iterable[Path]]
"""Puts a framework's own files into a checkpoint's directory, on rank 0, and returns them."""

PARTIAL = ".partial-"


class CannotWrite(BusrunError):
    """The disk refused. Nothing is wrong with the state, so trying again later can work."""

    remedy = "Make room"


class CannotCapture(CannotWrite):
    """The state could not be copied."""

    remedy = "See to that"


@dataclass(frozen=True)
class Checkpoint:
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


@dataclass(frozen=True)
class Writers:
    """The ranks that write a checkpoint together."""

    exchange: Exchange = ALONE
    group: Any = None
    """For sharded state: a process group that nothing else uses."""


def write_checkpoint(
    path: Path,
    content: Content,
    occasion: Occasion,
    writers: Writers,
    enclose: Enclose | None = None,
) -> None:
    """All ranks call it. The checkpoint gets its name only when every rank's part is on disk."""
    partial, ranks = path.with_name(PARTIAL + path.name), writers.exchange
    finite, position = _all_finite(_parameters_in(content)), content["position"]
    content, shards = take_out_shards(content) if writers.group else (content, {})

    def begin() -> dict[str, bytes]:
        path.parent.mkdir(exist_ok=True)
        partial.mkdir()
        return digests_of(content) if ranks.size > 1 else {}

    def write_part() -> dict[str, str]:
        name = _part_name(ranks.rank)
        # Through a file object, since only then does torch pass on what the disk said.
        with (partial / name).open("wb") as file, _without_zip_checksums():
            torch.save(content if ranks.leads else without_repeats(content, leaders), file)
        own = [
            *partial.glob(f"{SHARDS}/__{ranks.rank}_*"),
            *(partial.glob(f"{SHARDS}/.metadata") if ranks.leads else ()),
        ]
        with syncing(partial / name):
            # Before this one can push an older one out.
            _load(partial / name)
            return {str(each.relative_to(partial)): digest(each) for each in (partial / name, *own)}

    def commit() -> None:
        files = {name: checksum for _, checksums in reports for name, checksum in checksums.items()}
        for each in enclose(partial) if enclose else ():
            sync(each)
            files[str(each.relative_to(partial))] = digest(each)
        manifest = Manifest(
            step=position["step"],
            epoch=position["epoch"],
            batch=position["batch"],
            time=time.time(),
            finite=all(is_finite for is_finite, _ in reports),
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
    manifest = read_manifest(path)
    for name, checksum in {STATE: manifest.state_checksum, **manifest.parts}.items():
        try:
            if read_patiently(path / name, digest) != checksum:
                raise Damaged(f"its {name} does not match its checksum")
        except MISSING as error:
            raise Damaged(f"its {name} cannot be read ({error.strerror})") from None
    return read_part(path, 0, manifest.ranks)


def read_part(path: Path, rank: int, ranks: int) -> Checkpoint:
    """With another number of ranks than it has, each gets rank 0's."""
    manifest, content = read_manifest(path), _load(path / STATE)
    if manifest.parts:
        own = _load(path / _part_name(rank)) if rank and ranks == manifest.ranks else content
        content = filled_in(own, content, path)
    return Checkpoint(path, cast(Content, content), manifest.outcome, manifest.reason, manifest.ranks)


def at_epoch_start(content: Content) -> Content:
    """For going on with data that may be another, or that cannot be read again."""
    return {
        **content,
        "position": {**content["position"], "batch": 0, "mid_epoch": False},
        "data": {**content["data"], "notes": None, "mid_epoch": False},
    }


def _without_zip_checksums() -> contextlib.AbstractContextManager[object]:
    """torch never reads them, and they take far longer than the manifest's.

    In older releases the setting is not per thread, and would reach the user's own `torch.save`.
    """
    if torch.__version__ < "2.13":
        return contextlib.nullcontext()
    return serialization_config.patch({"save.compute_crc32": False})  # type: ignore[attr-defined,no-any-return]


def _part_name(rank: int) -> str:
    return f"rank-{rank}.pt" if rank else STATE


def _load(file: Path) -> dict[str, Any]:
    """Its checksum has matched, so no failure here is a sign of damage."""

    def load(_: Path) -> dict[str, Any]:
        content: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
        return content

    try:
        return read_patiently(file, load)
    except pickle.UnpicklingError:
        names = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(file)) or "what busrun never saves"
        raise Unreadable(f"{file} is refused, since it has {names}, which could run code.") from None
    except (*MISSING, RuntimeError) as error:
        raise Unreadable(f"cannot load {file}: {error}. Nothing was changed.") from error


def _parameters_in(content: Content) -> list[torch.Tensor]:
    # Not buffers: an attention mask may hold infinities on purpose.
    saved = [piece["saved"] for piece in content["state"].values() if piece["kind"] == "module"]
    weights = [
        module["weights"][key] for module in saved for key in module["requires_grad"] if key in module["weights"]
    ]
    return [each.local if isinstance(each, Shard) else each for each in weights]


def _all_finite(tensors: Sequence[torch.Tensor]) -> bool:
    # A sum needs no temporary of the tensor's size, and is finite only if every term is.
    floating = (tensor for tensor in tensors if tensor.is_floating_point() and tensor.element_size() > 1)
    return all(
        bool(tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32)).isfinite()) for tensor in floating
    )
