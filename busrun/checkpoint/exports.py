"""Weights in files that need no busrun to read."""

import contextlib
import shutil
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from busrun.checkpoint.files import read_checkpoint
from busrun.checkpoint.manifest import MANIFEST, SCORE, Damaged, entries_in
from busrun.checkpoint.store import read_newest
from busrun.files import write_atomically
from busrun.notices import warn
from busrun.protocol.errors import BusrunError, UsageError
from busrun.protocol.messages import PeftAdapter
from busrun.protocol.names import listing, model_key
from busrun.state.lora import stored_name
from busrun.state.registry import NATIVE
from busrun.state.shards import laid_out

_MODEL, _ADAPTER, _ADAPTER_CONFIG = "model.safetensors", "adapter_model.safetensors", "adapter_config.json"


class Export(NamedTuple):
    weights: dict[str, Any]
    peft: PeftAdapter | None

    def write(self, path: Path) -> list[Path]:
        """Into a file or a folder. PEFT's `from_pretrained` takes the folder."""
        peft = self.peft
        if peft is None:
            write_safetensors(self.weights, file := path / _MODEL if path.is_dir() else path)
            return [file]
        file = path / _ADAPTER if path.is_dir() or not path.suffix else path
        files = [file, *[file.with_name(_ADAPTER_CONFIG)] * (file.name == _ADAPTER)]
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_safetensors({stored_name(key, peft): each for key, each in self.weights.items()}, file)
            for config in files[1:]:
                write_atomically(config, peft.config.encode())
                shutil.copymode(file, config)
        except OSError as error:
            raise BusrunError(f"cannot write in {file.parent}: {error.strerror}.") from None
        return files


def weights_in_checkpoint(path: Path) -> Export:
    """`path` is a checkpoint, or a directory of them, or one of best weights."""
    if (path / SCORE).exists():
        best = read_best(path)
        return Export(weights := best[model_key(list(best))], _adapter_beside(path, weights))
    try:
        checkpoint = read_checkpoint(path) if (path / MANIFEST).exists() else read_newest(path)[0]
    except Damaged as error:
        raise BusrunError(f"the checkpoint {path} is damaged: {error}.") from None
    if checkpoint is None:
        raise UsageError(f"{path} is neither a checkpoint nor a directory of checkpoints.")
    if checkpoint.content["state"].get("model", {}).get("kind") == NATIVE:
        raise BusrunError(
            f"an earlier release has left the weights of {checkpoint.path} to its framework's own checkpoint. Load "
            "that with the framework, or export from the worker's name while it runs."
        )
    modules = {key: piece["saved"] for key, piece in checkpoint.content["state"].items() if piece["kind"] == "module"}
    saved = modules[model_key(list(modules))]
    return Export(laid_out(saved["weights"], {}), PeftAdapter.parse(saved["peft"]) if "peft" in saved else None)


def read_best(folder: Path) -> dict[str, dict[str, torch.Tensor]]:
    return {urllib.parse.unquote(path.stem): read_safetensors(path) for path in folder.glob("*.safetensors")}


def _adapter_beside(best: Path, weights: Mapping[str, Any]) -> PeftAdapter | None:
    """Best weights have no note of it, and the checkpoints of their run do."""
    is_adapted = any(".lora_" in key or "prompt_encoder." in key for key in weights)
    homes = [each for each in best.absolute().parents[:2] if entries_in(each)] if is_adapted else []
    return weights_in_checkpoint(homes[0]).peft if homes else None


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


def file_in(folder: Path) -> Path | None:
    """That `export` or PEFT has written there."""
    return next((each for each in (folder / _ADAPTER, folder / _MODEL) if each.is_file()), None)


def read_round(path: Path) -> int:
    with safe_open(path, "pt") as file:
        text = (file.metadata() or {}).get("round", "0")
    if not text.isdecimal():
        raise UsageError(f"the round in {path} is {text!r:.40}, which is no whole number.")
    return int(text)
