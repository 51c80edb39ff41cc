"""One checkpoint on disk: a directory that appears whole or not at all."""

import pickle
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from busrun.files import sync
from busrun.protocol.errors import BusrunError
from busrun.state.manifest import MANIFEST, STATE, Damaged, Ending, Manifest, digest, read_manifest

PARTIAL = ".partial-"


class CannotWrite(BusrunError):
    """The disk refused. Nothing is wrong with the state, so trying again later can work."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path | None
    """None for one that is in memory only."""
    content: dict[str, Any]
    outcome: Ending | None = None
    reason: str | None = None

    @property
    def step(self) -> int:
        return int(self.content["position"]["step"])


def write_checkpoint(path: Path, content: dict[str, Any], outcome: Ending | None, reason: str | None) -> None:
    partial = path.with_name(PARTIAL + path.name)
    try:
        partial.mkdir(parents=True)
        # Through a file object, since only then does torch pass on what the disk said.
        with (partial / STATE).open("wb") as file:
            torch.save(content, file)
        sync(partial / STATE)
        # Before this one can push an older one out.
        _load(partial)
        position = content["position"]
        manifest = Manifest(
            step=position["step"],
            epoch=position["epoch"],
            batch=position["batch"],
            time=time.time(),
            finite=_all_finite(_parameters_in(content)),
            outcome=outcome,
            reason=reason,
            sha256=digest(partial / STATE),
        )
        (partial / MANIFEST).write_bytes(manifest.encode())
        sync(partial / MANIFEST)
        sync(partial)
        partial.rename(path)
        sync(path.parent)
    except (OSError, RuntimeError, Damaged) as error:
        shutil.rmtree(partial, ignore_errors=True)
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise CannotWrite(f"cannot write a checkpoint in {path.parent}: {getattr(cause, 'strerror', cause)}") from error


def read_checkpoint(path: Path) -> Checkpoint:
    manifest = read_manifest(path)
    try:
        if digest(path / STATE) != manifest.sha256:
            raise Damaged(f"its {STATE} does not match its checksum")
    except OSError as error:
        raise Damaged(f"its {STATE} cannot be read ({error.strerror})") from None
    return Checkpoint(path, _load(path), manifest.outcome, manifest.reason)


def _load(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = torch.load(path / STATE, map_location="cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, pickle.UnpicklingError) as error:
        raise Damaged(f"its {STATE} cannot be loaded ({error})") from None
    return content


def _parameters_in(content: dict[str, Any]) -> list[torch.Tensor]:
    # Not buffers: an attention mask may hold infinities on purpose.
    saved = [piece["saved"] for piece in content["state"].values() if piece["kind"] == "module"]
    return [module["weights"][key] for module in saved for key in module["requires_grad"] if key in module["weights"]]


def _all_finite(tensors: Sequence[torch.Tensor]) -> bool:
    # A sum needs no temporary of the tensor's size, and is finite only if every term is.
    floating = (tensor for tensor in tensors if tensor.is_floating_point() and tensor.element_size() > 1)
    return all(
        bool(tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32)).isfinite()) for tensor in floating
    )
