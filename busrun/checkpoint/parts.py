"""A rank's part of a checkpoint: what it shares with rank 0 is left out, and so is what is sharded."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash

from busrun.state.plain import TAG, dtype_named, tagged
from busrun.state.shards import SHARDS, Shard, Stored
from busrun.state.weights import bytes_of

_LEAST_SHARED_BYTES = 64


def take_out_shards(content: Any) -> tuple[Any, dict[str, Shard]]:
    shards = {}

    def take(value: Any, place: str) -> Any:
        if not isinstance(value, Shard):
            return value
        shards[place] = value
        return tagged("sharded", key=place, shape=list(value.shape), dtype=str(value.dtype))

    return _walk(content, take), shards


def digests_of(content: Any) -> dict[str, bytes]:
    digests = {}

    def note(value: Any, place: str) -> Any:
        if digest := _digest(value):
            digests[place] = digest
        return value

    _walk(content, note)
    return digests


def without_repeats(content: Any, leaders: Mapping[str, bytes]) -> Any:
    """By content and not by kind, since no wrapper tells for sure what is replicated: DDP's buffers may not be."""

    def spare(value: Any, place: str) -> Any:
        return tagged("shared") if place in leaders and _digest(value) == leaders[place] else value

    return _walk(content, spare)


def filled_in(content: Any, leaders_content: Any, checkpoint: Path) -> Any:
    shared: dict[str, Any] = {}
    _walk(leaders_content, lambda value, place: shared.setdefault(place, value))

    def fill(value: Any, place: str) -> Any:
        if not isinstance(value, dict):
            return value
        if value[TAG] == "shared":
            return shared[place]
        return Stored(checkpoint / SHARDS, value["key"], torch.Size(value["shape"]), dtype_named(value["dtype"]))

    return _walk(content, fill)


def _digest(value: Any) -> bytes | None:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_quantized:
        return None
    if value.nbytes < _LEAST_SHARED_BYTES:
        return None
    digest = xxhash.xxh3_128(repr((value.dtype, value.shape, value.stride())).encode())
    digest.update(bytes_of(value))
    return digest.digest()


def _walk(value: Any, change: Callable[[Any, str], Any], place: str = "") -> Any:
    """A copy of the containers, with each tensor, or what stands for one, changed."""
    if isinstance(value, torch.Tensor | Shard) or (type(value) is dict and value.get(TAG) in ("shared", "sharded")):
        return change(value, place)
    if type(value) is dict:
        return {key: _walk(item, change, f"{place}/{key!r}") for key, item in value.items()}
    if type(value) in (list, tuple) and not set(map(type, value)) <= {int, float}:
        return type(value)(_walk(item, change, f"{place}/{index}") for index, item in enumerate(value))
    return value
