"""The weighted mean of the sites' weights."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from busrun.federation.stored import SLICE, form_of, slice_of, slices
from busrun.protocol.errors import UsageError

_of_thread = threading.local()


@dataclass(frozen=True)
class Update:
    """What one site has handed in at the end of a round."""

    site: str
    samples: int
    """How many it trained on in the round."""
    weights: Mapping[str, torch.Tensor]
    """Its shared weights after the round. Each look-up reads that tensor from the disk."""


def average(updates: Sequence[Update], name: str) -> torch.Tensor:
    """The mean of one tensor, weighted by samples. Floats come back in at least fp32, and others in their own type."""
    if not updates:
        raise UsageError("an average takes at least one update.")
    dtype, shape = form_of(updates[0].weights, name)
    return average_into(torch.zeros(shape, dtype=at_least_fp32(dtype), device="cpu"), updates, name)


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _room_for(dtype: torch.dtype) -> torch.Tensor:
    """For a slice's sum and its next term. New memory for each slice would take longer than the arithmetic."""
    rooms: dict[Any, torch.Tensor] = vars(_of_thread)
    if dtype not in rooms:
        with torch.inference_mode(False):
            rooms[dtype] = torch.empty(2, SLICE, dtype=dtype, device="cpu")
    return rooms[dtype]


def average_into(result: torch.Tensor, updates: Sequence[Update], name: str) -> torch.Tensor:
    """Summed in float64 and in the order of the sites' names. A flag on which they are split evenly stays as it is."""
    ordered = sorted(updates, key=lambda update: update.site)
    samples, flat = float(sum(update.samples for update in ordered)), result.view(-1)
    wide = torch.complex128 if result.is_complex() else torch.float64
    # float64 has room to spare for the other types, whose equal values then average to themselves.
    is_as_wide = result.dtype in (torch.int64, torch.uint64, torch.float64, torch.complex128)
    room = _room_for(wide)
    for start, stop in slices(len(flat)):
        total, term = room[:, : stop - start]
        parts = (slice_of(update.weights, name, start, stop) for update in ordered)
        first = next(parts)
        total.copy_(first).mul_(float(ordered[0].samples))
        agreed = torch.ones_like(first, dtype=torch.bool) if is_as_wide else None
        for update, part in zip(ordered[1:], parts, strict=True):
            # Not `add_(alpha=)`, which rounds once or twice depending on the processor.
            total.add_(term.copy_(part).mul_(float(update.samples)))
            if agreed is not None:
                agreed &= part.to(first.dtype) == first
        mean = total.div_(samples)
        if result.dtype == torch.bool:
            mean = torch.where(mean == 0.5, flat[start:stop], mean > 0.5)
        elif not (result.is_floating_point() or result.is_complex()):
            mean = mean.round_()
        flat[start:stop] = mean if agreed is None else torch.where(agreed, first.to(flat.dtype), mean.to(flat.dtype))
    return result
