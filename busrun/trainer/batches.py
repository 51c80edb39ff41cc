"""What the default step assumes of a batch."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from busrun.protocol.errors import UsageError
from busrun.protocol.names import listing

PAIRS = (list, tuple)
_INPUT_KEYS = ("x", "input", "inputs", "image", "images", "features")
_TARGET_KEYS = ("y", "target", "targets", "label", "labels")


def inputs_and_targets(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, list | tuple) and len(batch) == 2:
        return batch[0], batch[1]
    if isinstance(batch, Mapping):
        inputs, targets = ([batch[key] for key in keys if key in batch] for keys in (_INPUT_KEYS, _TARGET_KEYS))
        if len(inputs) == len(targets) == 1:
            return inputs[0], targets[0]
        found = f"a dict of {listing(map(str, batch))}"
    else:
        found = f"a {type(batch).__name__}" + (f" of {len(batch)}" if isinstance(batch, list | tuple) else "")
    raise UsageError(
        f"a batch is {found}. The default step takes a pair, or a dict with one of {', '.join(_INPUT_KEYS)} and one "
        f"of {', '.join(_TARGET_KEYS)}. For any other, override on_forward, and split_batch if there are metrics."
    )


def count_samples(batch: Any) -> int | None:
    """The length of its first tensor."""
    first = batch[0] if type(batch) in PAIRS and batch else batch
    if isinstance(first, torch.Tensor) and (shape := first.shape):
        return shape[0]
    if dataclasses.is_dataclass(batch):
        batch = [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    for part in batch if isinstance(batch, list | tuple) else batch.values() if isinstance(batch, Mapping) else ():
        if (count := count_samples(part)) is not None:
            return count
    return None


def to_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=device.type not in ("cpu", "mps"))
    if hasattr(batch, "to"):
        return batch.to(device)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        fields = (field.name for field in dataclasses.fields(batch) if field.init)
        return dataclasses.replace(batch, **{name: to_device(getattr(batch, name), device) for name in fields})
    if isinstance(batch, Mapping):
        return {key: to_device(part, device) for key, part in batch.items()}
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))([to_device(part, device) for part in batch])
    return batch
