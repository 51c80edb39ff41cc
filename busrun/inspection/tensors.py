"""Summaries of tensors, arrays and modules. They are read in pieces, so that a full GPU has room for it."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from busrun.found import arrays
from busrun.state.shards import is_sharded

_PIECE = 2**22


def summarize_array(value: Any, most_read: int, most_shown: int) -> dict[str, Any]:
    """Of a sharded tensor, the range is that of this rank's part."""
    if torch.is_tensor(value) and (nn.parameter.is_lazy(value) or value.is_nested):
        return {}
    device = str(value.device) if torch.is_tensor(value) else "cpu"
    summary: dict[str, Any] = {
        "shape": list(value.shape),
        "dtype": str(value.dtype).removeprefix("torch."),
        "device": device,
    }
    count = math.prod(value.shape)
    # Not every type and layout has these operations.
    with contextlib.suppress(RuntimeError, TypeError, ValueError):
        if 0 < count <= most_read and (pieces := [*map(_statistics, _pieces(value))]):
            lows, highs, nans, infinite = zip(*pieces, strict=True)
            summary |= {"min": min(lows), "max": max(highs)} if min(lows) <= max(highs) else {}
            summary |= {"nan": sum(nans), "infinite": sum(infinite)}
            summary |= {"value": value.tolist()} if count <= most_shown and not is_sharded(value) else {}
    return summary


def summarize_module(module: nn.Module, most_read: int) -> dict[str, Any]:
    parameters = [each for each in nn.Module.parameters(module) if not nn.parameter.is_lazy(each)]
    count = sum(each.numel() for each in parameters)
    parts = [summarize_array(each, most_read if count <= most_read else 0, 0) for each in parameters]
    summary: dict[str, Any] = {"parameters": count}
    for key in ("dtype", "device") if parts else ():
        summary[key] = ", ".join(sorted({each[key] for each in parts}))
    for key, combine in (("min", min), ("max", max), ("nan", sum), ("infinite", sum)):
        if numbers := [each[key] for each in parts if key in each]:
            summary[key] = combine(numbers)
    # Not for the range, since a mask has infinities and a counter may be far off.
    if nans := sum(summarize_array(each, most_read, 0).get("nan", 0) for each in nn.Module.buffers(module)):
        summary["nan"] = summary.get("nan", 0) + nans
    return summary


def _pieces(value: Any) -> Iterator[torch.Tensor]:
    value = value.detach() if torch.is_tensor(value) else value
    value = value.to_local() if is_sharded(value) else value
    count = math.prod(value.shape)
    if not (count and arrays.is_readable(value)):
        return
    if count > _PIECE:
        rows = _PIECE * len(value) // count
        for start in range(0, len(value), rows or 1):
            yield from _pieces(value[start : start + rows] if rows else value[start])
        return
    with warnings.catch_warnings(action="ignore"):
        tensor = value if torch.is_tensor(value) else torch.from_numpy(np.array(value))
    if tensor.is_complex():
        raise TypeError("complex numbers have no range")
    yield tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def _statistics(piece: torch.Tensor) -> tuple[float, float, int, int]:
    """The range is that of the finite values."""
    low, high = (each.item() for each in torch.aminmax(piece))
    if math.isfinite(low) and math.isfinite(high):
        return low, high, 0, 0
    nans, finite = int(piece.isnan().sum()), piece[piece.isfinite()]
    low, high = (finite.min().item(), finite.max().item()) if len(finite) else (math.inf, -math.inf)
    return low, high, nans, piece.numel() - len(finite) - nans
