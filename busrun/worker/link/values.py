"""Turning what the user logs into floats, without waiting for a GPU and without keeping a graph alive."""

import collections
import numbers
from typing import Any, NamedTuple

import numpy as np
import torch

from busrun.state.shards import is_partial

_spare_events: dict[torch.device, list[torch.Event]] = collections.defaultdict(list)
"""Destroying one on the link thread would give the process a CUDA context on that thread's device, GPU 0."""


class InFlight:
    """A number on its way from an accelerator. The copy is queued behind the work that computes it."""

    __slots__ = ("_copied", "_copy", "_spare")

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = tensor.detach().to("cpu", non_blocking=True)
        spare = _spare_events[tensor.device]
        self._copied = spare.pop() if spare else torch.Event(tensor.device)
        self._spare = spare
        self._copied.record(torch.accelerator.current_stream(tensor.device))

    def __del__(self) -> None:
        if hasattr(self, "_spare"):
            self._spare.append(self._copied)

    def has_arrived(self) -> bool:
        """Never, on a device that has failed. The loop meets that error by itself, and has to be able to report it."""
        try:
            return self._copied.query()
        except RuntimeError:
            return False

    def __float__(self) -> float:
        self._copied.synchronize()
        return float(self._copy.item())


Number = float | InFlight


class Share(NamedTuple):
    """One term of a mean."""

    total: Number
    weight: Number


def to_number(value: Any) -> Number:
    """Raises ValueError, with the cause, for anything but a single real number."""
    if isinstance(value, torch.Tensor):
        if value.numel() != 1 or value.is_complex() or value.is_meta:
            raise ValueError(f"it is a tensor of shape {list(value.shape)} and {value.dtype}, not one real number")
        if type(value) is not torch.Tensor and is_partial(value):
            raise ValueError("each rank has only a part of it; log its full_tensor() on all ranks")
        return float(value.item()) if value.is_cpu else InFlight(value)
    if isinstance(value, np.ndarray | np.generic) and value.size == 1 and value.dtype.kind in "biuf":
        return float(value.item())
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, InFlight):
        return value
    raise ValueError(f"it is a {type(value).__name__}, not a number")


def has_arrived(value: Number | Share) -> bool:
    if isinstance(value, Share):
        return all(map(has_arrived, value))
    return isinstance(value, float) or value.has_arrived()
