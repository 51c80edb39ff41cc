"""How many samples a trainer has trained on: told by its loader or declared, and never guessed from a batch's shape."""

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, default_collate

from busrun.torch_compat.loader_iterators import LOADER_ITERATORS, collation_of

SizeOf = Callable[[Any], int | None]


class IndexSizes:
    """The lengths of batches of indices, which loader workers take long before their batches come out."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        # Without batching, an item of the data set may be a sample or a whole batch.
        self._are_batches = loader.batch_sampler is not None or isinstance(loader.sampler, BatchSampler)
        self._sizes: collections.deque[int | None] = collections.deque()

    def note(self, indices: Any) -> Any:
        self._sizes.append(len(indices) if self._are_batches and hasattr(indices, "__len__") else None)
        return indices

    def take(self, _batch: object) -> int | None:
        return self._sizes.popleft()


def collated_size(loader: object) -> SizeOf | None:
    """For a loader whose indices cannot be seen."""
    if type(loader) is enumerate and type(source := loader.__reduce__()[1][0]) in LOADER_ITERATORS:
        return (lambda pair: _stacked_length(pair[1])) if collation_of(source) is default_collate else None
    if not isinstance(loader, DataLoader):
        return None
    if loader.collate_fn is default_collate:
        return _stacked_length
    return (lambda _: loader.batch_size) if loader.drop_last else None


def _stacked_length(batch: Any) -> int | None:
    """torch's own collation stacks the samples along the first dimension."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return len(batch) if batch.ndim else None
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    if parts and all(isinstance(each, str | bytes) for each in parts):
        return len(parts)
    return next((length for each in parts if (length := _stacked_length(each)) is not None), None)


class SampleCount:
    def __init__(self) -> None:
        self.is_wanted = False
        """Only a site reads it, from its first round on."""
        self._counted: int | None = 0
        self._declared: int | None = None
        self._last = 0
        self._is_counting = True

    @property
    def total(self) -> int | None:
        """Since `start`. None if that is not known."""
        return self._counted if self._declared is None else self._declared

    def start(self) -> None:
        self._counted, self._declared, self.is_wanted = 0 if self._is_counting else None, None, True

    def declare(self, count: int) -> None:
        self._declared = (self._declared or 0) + count

    def add(self, size: int | None) -> None:
        self._last = size or 0
        self._counted = None if size is None or self._counted is None else self._counted + size

    def through(self, batches: Iterator[Any], size_of: SizeOf | None) -> Iterator[Any]:
        self._is_counting = size_of is not None
        if size_of is None:
            self._counted = None
            return batches

        def count(batch: Any) -> Any:
            if self.is_wanted:
                self.add(size_of(batch))
            return batch

        # Not a generator, which would keep the last batch alive during a hold.
        return map(count, batches)

    def take_back_last(self) -> None:
        if self._counted:
            self._counted -= self._last

    def capture(self) -> list[int | None]:
        return [self._counted, self._declared]

    def restore(self, saved: list[int | None]) -> None:
        (self._counted, self._declared), self.is_wanted = saved, True
