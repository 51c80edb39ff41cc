"""Finding NaN and infinities in tensors of any type and layout, and in the containers around them."""

import collections
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from busrun.state.shards import is_sharded
from busrun.torch_compat.objects import sparse_values

NAN, INFINITY, ARRAY = "NaN", "infinity", "array"


def is_spoilt(value: object) -> bool:
    """Whether there is NaN or an infinity in it. A plain number may be infinite on purpose, as a best loss so far."""
    if isinstance(value, torch.Tensor):
        numbers = numbers_in(value)
        # A sum needs no temporary of the tensor's size, but can overflow by itself.
        return not (numbers.sum().isfinite() or numbers.isfinite().all())
    if isinstance(value, Mapping | list | tuple):
        return any(map(is_spoilt, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, float) and math.isnan(value)


def has_gone_bad(before: torch.Tensor, now: torch.Tensor) -> bool:
    """A mask holds infinities on purpose, and an observer's bounds begin as such."""
    if not is_spoilt(now):
        return False
    return not is_spoilt(before) or bool(numbers_in(now).isnan().any() and not numbers_in(before).isnan().any())


def numbers_in(tensor: Any) -> torch.Tensor:
    own: torch.Tensor = (tensor.to_local() if is_sharded(tensor) else tensor).detach()
    if not (own.is_floating_point() or own.is_complex()):
        return torch.zeros(0)
    if own.layout != torch.strided:
        own = sparse_values(own)
    return own.float() if own.element_size() == 1 else own


def marks_in(value: object, place: tuple[object, ...] = ()) -> Iterator[tuple[object, str]]:
    """Where it has NaN, infinities and arrays."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from marks_in(item, (*place, key))
    elif isinstance(value, list | tuple | set | frozenset | collections.deque):
        for index, item in enumerate(value):
            # The items of the others have no place that lasts.
            yield from marks_in(item, (*place, index) if isinstance(value, list | tuple) else place)
    elif isinstance(value, torch.Tensor):
        yield place, ARRAY
        if is_spoilt(value):
            numbers = numbers_in(value)
            yield from (
                (place, mark) for mark, has in ((NAN, numbers.isnan()), (INFINITY, numbers.isinf())) if has.any()
            )
    elif isinstance(value, np.ndarray | np.inexact | complex) or (
        isinstance(value, float) and not math.isfinite(value)
    ):
        if isinstance(value, np.ndarray):
            yield place, ARRAY
        if (array := np.asarray(value)).dtype.kind in "fc":
            yield from ((place, mark) for mark, test in ((NAN, np.isnan), (INFINITY, np.isinf)) if test(array).any())
