"""Weights in files that need no busrun to read."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from busrun.checkpoint.files import read_checkpoint
from busrun.checkpoint.manifest import MANIFEST, Damaged
from busrun.checkpoint.store import read_newest
from busrun.notices import warn
from busrun.protocol.errors import BusrunError, UsageError
from busrun.protocol.names import listing, model_key
from busrun.state.registry import NATIVE
from busrun.state.shards import laid_out


def weights_in_checkpoint(path: Path) -> dict[str, Any]:
    """`path` is a checkpoint, or a directory of them."""
    try:
        checkpoint = read_checkpoint(path) if (path / MANIFEST).exists() else read_newest(path)[0]
    except Damaged as error:
        raise BusrunError(f"the checkpoint {path} is damaged: {error}.") from None
    if checkpoint is None:
        raise UsageError(f"{path} is neither a checkpoint nor a directory of checkpoints.")
    if checkpoint.content["state"].get("model", {}).get("kind") == NATIVE:
        raise BusrunError(
            f"the weights of {checkpoint.path} are in its framework's own checkpoint. Load that with the framework, "
            "or export from the worker's name while it runs."
        )
    modules = {key: piece["saved"] for key, piece in checkpoint.content["state"].items() if piece["kind"] == "module"}
    return laid_out(modules[model_key(list(modules))]["weights"], {})


def write_safetensors(weights: Mapping[str, Any], path: Path, metadata: Mapping[str, str] | None = None) -> None:
    # Each name of a tied weight gets its own copy, so that a strict `load_state_dict` finds them all.
    tensors, storages = {}, set()
    for key, value in weights.items():
        if isinstance(value, torch.Tensor):
            dense = value.to_dense().resolve_conj().resolve_neg().contiguous()
            storage = dense.untyped_storage()
            is_alone = storage.data_ptr() not in storages and storage.nbytes() == dense.nbytes
            tensors[key] = dense if is_alone else dense.clone()
            storages.add(storage.data_ptr())
    if left_out := weights.keys() - tensors.keys():
        warn(f"safetensors holds only tensors, so this is left out: {listing(left_out)}.")
    partial = path.parent / f".{path.name}.partial"
    try:
        save_file(tensors, partial, metadata={"format": "pt", **(metadata or {})})
        partial.replace(path)
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise BusrunError(f"cannot write {path} as safetensors: {error}") from None


def read_safetensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"{path} is not a safetensors file ({error}). `busrun export` writes one.") from None


def read_round(path: Path) -> int:
    with safe_open(path, "pt") as file:
        text = (file.metadata() or {}).get("round", "0")
    if not text.isdecimal():
        raise UsageError(f"the round in {path} is {text!r:.40}, which is no whole number.")
    return int(text)
