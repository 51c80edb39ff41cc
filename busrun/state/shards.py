"""Tensors of which each rank holds a part, as under `fully_shard`. torch.distributed.checkpoint stores them."""

import dataclasses
import functools
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct

from busrun.protocol.errors import START_OVER, BusrunError
from busrun.state.unpickling import Refused

SHARDS = "shards"

_WAY_OUT = f"Put a copy that you trust in its place, move it away to use the one before, or {START_OVER}."


def is_sharded(value: object) -> bool:
    # Not imported here: that takes a while, and a script that has such tensors has done it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_partial(value: Any) -> bool:
    return is_sharded(value) and not all(each.is_replicate() for each in value.placements)


class Shard:
    """This rank's part, copied out of the loop's way. It tells the checkpointer where it belongs as a DTensor does."""

    def __init__(self, tensor: Any, copy: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype
        self.local = copy(tensor.to_local())
        [self._item] = tensor.__create_write_items__("", tensor)

    def __create_write_items__(self, key: str, _self: object) -> list[Any]:
        return [dataclasses.replace(self._item, index=dataclasses.replace(self._item.index, fqn=key))]


class Stored(Struct, frozen=True):
    """A whole sharded tensor in a checkpoint, of which only the part that is needed is ever read."""

    folder: Path
    key: str
    shape: torch.Size
    dtype: torch.dtype

    def __post_init__(self) -> None:
        # So it is refused as the checkpoint is opened, before anything is restored from it or moved aside for it.
        _index_of(self.folder)


def _index_of(folder: Path) -> Any:
    path = folder / ".metadata"
    try:
        status = path.stat()
        return _checked_index(path.absolute(), (status.st_ino, status.st_size, status.st_ctime_ns))
    except (Refused, OSError) as error:
        cause = f"cannot be read ({error.strerror})" if isinstance(error, OSError) else error
        raise BusrunError(
            f"the checkpoint {folder.parent} is not opened: the index of its shards {cause}. {_WAY_OUT}"
        ) from None


@functools.lru_cache(maxsize=1)
def _checked_index(path: Path, _version: object) -> Any:
    from busrun.state.shard_index import pickled_keys, read_index

    index = read_index(path)
    if keys := pickled_keys(index):
        raise Refused(f"has {keys[0]!r:.200} as a pickle, and not as a tensor")
    return index


def _read_into(blanks: Mapping[str, torch.Tensor], folder: Path) -> None:
    import torch.distributed.checkpoint as checkpointer

    from busrun.torch_compat.shard_index import load_alone

    index = _index_of(folder)

    class Reader(checkpointer.FileSystemReader):
        def read_metadata(self, *_arguments: Any, **_keywords: Any) -> Any:
            return index

    try:
        # It reads each tensor with `weights_only`.
        load_alone(dict(blanks), Reader(folder))
    except checkpointer.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        named = re.search(r"GLOBAL (\S+)", str(cause))
        problem = f"one of them names {named[1]}, which is no part of a tensor" if named else f"{cause!r:.300}"
        raise BusrunError(
            f"the shards of the checkpoint {folder.parent} are not loaded: {problem}. {_WAY_OUT}"
        ) from None


def write_shards(shards: Mapping[str, Shard], folder: Path, group: Any) -> None:
    """All ranks call it."""
    import torch.distributed.checkpoint as checkpointer

    class Planner(checkpointer.DefaultSavePlanner):
        def lookup_object(self, index: Any) -> torch.Tensor:
            return shards[index.fqn].local

    try:
        # No copying ahead: that is for tensors on a GPU, and would use one from this thread.
        writer = checkpointer.FileSystemWriter(folder, per_thread_copy_ahead=0)
        checkpointer.save(dict(shards), storage_writer=writer, planner=Planner(), process_group=group)
    except checkpointer.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise RuntimeError(str(cause)) from (cause if isinstance(cause, OSError) else cause.__context__)


def laid_out(values: Mapping[Any, Any], templates: Mapping[Any, Any]) -> dict[Any, Any]:
    """The values, sharded as their templates are, and whole where there is none. No rank needs another for it."""
    result = dict(values)
    to_read: dict[Stored, torch.Tensor] = {}
    for key, value in values.items():
        template: Any = templates.get(key)
        is_parted = is_sharded(template) and getattr(value, "shape", None) == template.shape
        if isinstance(value, Stored):
            blank = (
                torch.empty_like(template, dtype=value.dtype)
                if is_parted
                else torch.empty(value.shape, dtype=value.dtype)
            )
            result[key] = to_read.setdefault(value, blank)
        elif isinstance(value, Shard):
            if not (is_parted and template.to_local().shape == value.local.shape):
                raise BusrunError(
                    "a sharded state loads only on the rank that it is from. Use a checkpoint to move it."
                )
            result[key] = torch.empty_like(template, dtype=value.dtype)
            result[key].to_local().copy_(value.local)
        elif is_parted and not is_sharded(value):
            from torch.distributed.tensor import DTensor

            # From a whole copy on each rank, that only cuts.
            whole = DTensor.from_local(value.to(template.device), template.device_mesh)
            result[key] = whole.redistribute(placements=template.placements)
    if to_read:
        _read_into({each.key: blank for each, blank in to_read.items()}, next(iter(to_read)).folder)
    return result


def made_whole(weights: Mapping[str, Any], keep: bool = True) -> dict[str, Any]:
    """All ranks call it, on their training thread. One tensor at a time is whole on the GPU."""
    whole = {}
    for key, value in weights.items():
        tensor = value.full_tensor() if is_sharded(value) else value
        if keep:
            whole[key] = tensor.cpu() if is_sharded(value) else tensor
    return whole
