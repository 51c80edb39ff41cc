"""The index of a folder that torch.distributed.checkpoint has written. torch itself unpickles it with no limits."""

import pathlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import metadata

from busrun.state.unpickling import AllowList, Refused, Unpickler
from busrun.torch_compat.shard_index import MAKERS, StorageInfo

_RECORDS = (
    *(metadata.Metadata, metadata.MetadataIndex, metadata.StorageMeta, StorageInfo),
    *(metadata.TensorStorageMetadata, metadata.BytesStorageMetadata),
    *(metadata.TensorProperties, metadata.ChunkStorageMetadata),
)


class _IndexTypes(AllowList):
    def may_call(self, function: object, arguments: Sequence[object] | None = None) -> bool:
        is_maker = any(function is each for each in MAKERS) and (arguments is None or len(arguments) == 1)
        return is_maker or function is pathlib.PosixPath

    def may_rebuild(self, kind: object) -> bool:
        return any(kind is each for each in _RECORDS)

    def may_hold(self, value: object) -> bool:
        return isinstance(value, torch.dtype)


def read_index(path: Path) -> Any:
    """Raises Refused for one that would have torch run code, or read outside the folder."""
    with path.open("rb") as file:
        index = Unpickler(file, _IndexTypes()).load()
    tables = [getattr(index, name, None) for name in ("state_dict_metadata", "storage_data")]
    if type(index) is not metadata.Metadata or not all(type(each) is dict for each in tables):
        raise Refused("is no index of shards")
    places = list(index.storage_data.values())
    if not all(type(each) is StorageInfo and type(vars(each).get("relative_path")) is str for each in places):
        raise Refused("is no index of shards")
    if any(vars(each).get("transform_descriptors") for each in places):
        raise Refused("asks for a transform of its shards")
    for name in {each.relative_path for each in places}:
        if "\0" in name or (path.parent / name).resolve().parent != path.parent.resolve():
            raise Refused(f"names the file {name!r:.200}, which is not in its folder")
    return index


def pickled_keys(index: Any) -> list[str]:
    """Of the items that are no tensors, which torch unpickles with no limits too."""
    return [key for key, each in index.state_dict_metadata.items() if type(each) is not metadata.TensorStorageMetadata]
