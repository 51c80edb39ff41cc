"""From what the user gives as data to one loader for each named split."""

import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from busrun.data.indexed import Columns
from busrun.distributed.shares import unpadded
from busrun.notices import say
from busrun.protocol.errors import UsageError
from busrun.protocol.names import listing, unknown
from busrun.trainer.ranks import place_among_ranks

Share = tuple[int, int]
"""A rank, and the number of ranks."""

_QUIET_SECONDS = 2.0


@dataclass(frozen=True)
class Loading:
    """For data that is not a loader yet."""

    batch_size: int
    shuffle: bool
    num_workers: int

    def loader(self, source: Any, trains: bool, share: Share) -> Any:
        shuffle = self.shuffle and trains
        if _is_arrays(source):
            columns = Columns(_as_tensors(source))
            batches = BatchSampler(_order(columns, shuffle, trains, share), self.batch_size, drop_last=False)
            return DataLoader(columns, batch_size=None, sampler=batches)
        if isinstance(source, IterableDataset):
            return DataLoader(source, self.batch_size, num_workers=self.num_workers)
        # torch takes anything with these two methods as a data set. A list or a tensor is one of batches.
        is_indexed = hasattr(source, "__getitem__") and hasattr(source, "__len__") and not hasattr(source, "__iter__")
        if isinstance(source, Dataset) or is_indexed or hasattr(source, "__getitems__"):
            order = _order(source, shuffle, trains, share)
            return DataLoader(source, self.batch_size, sampler=order, num_workers=self.num_workers)
        if isinstance(source, list) and source and _is_one_sample(source[0]):
            raise UsageError("a list is taken as batches, and this one holds single samples. Put it in a DataLoader.")
        if isinstance(source, str | bytes | Mapping) or not hasattr(source, "__iter__"):
            raise UsageError(
                f"data is a DataLoader, a Dataset, a dict of arrays or an iterable of batches, not {source!r:.80}."
            )
        if trains and share[0] == 0 < share[1] - 1 and type(getattr(source, "sampler", None)) is RandomSampler:
            say("every rank trains on the whole of its DataLoader. Pass the Dataset to have it dealt out among them.")
        return source if trains else unpadded(source, whole=share[1] == 1)


def _order(dataset: Any, shuffle: bool, trains: bool, share: Share) -> Any:
    rank, ranks = share
    if not trains:
        return range(rank, len(dataset), ranks)
    if ranks > 1:
        return DistributedSampler(dataset, ranks, rank, shuffle)
    return (RandomSampler if shuffle else SequentialSampler)(dataset)


def _is_one_sample(item: Any) -> bool:
    is_pair = isinstance(item, list | tuple) and len(item) == 2
    return is_pair and (isinstance(item[1], int | float) or getattr(item[1], "ndim", None) == 0)


class Splits:
    def __init__(self, data: Any, build: Callable[[], Any], default: str, loading: Loading) -> None:
        """Data that is not in a dict of splits becomes the split `default`."""
        self._build, self._default, self._loading = build, default, loading
        self._loaders: dict[tuple[str, bool, Share], Any] = {}
        self._sources = None if data is None else self._by_name(data)

    def names(self) -> list[str]:
        return list(self._built())

    def sources(self) -> Mapping[str, Any]:
        """Those that have been built."""
        return self._sources or {}

    def name_to_score(self) -> str:
        names = self.names()
        return names[0] if len(names) == 1 else "test" if "test" in names and "val" not in names else "val"

    def loader(self, split: Any, trains: bool, share: Share = (0, 1)) -> Any:
        """`split` is a name, or data."""
        if not isinstance(split, str):
            return self._loading.loader(split, trains, share)
        if not (sources := self._built()):
            raise UsageError(
                f"there is no data for the split {split!r}. Pass data=, or override build_data. A terminate drops "
                "the data, and only what comes from a function is built again."
            )
        if split not in sources:
            raise UsageError(unknown("split", split, sources))
        if (split, trains, share) not in self._loaders:
            self._loaders[split, trains, share] = self._loading.loader(sources[split], trains, share)
        return self._loaders[split, trains, share]

    def is_taken_as_it_is(self, split: str) -> bool:
        """Whether it is scored through the user's own loader, which may hold other samples on each rank."""
        return self._sources is not None and self.loader(split, False) is self._sources[split]

    def drop(self) -> None:
        self._sources, self._loaders = None, {}

    def _built(self) -> dict[str, Any]:
        if self._sources is None:
            self._sources = self._by_name(_one_process_at_a_time(self._build))
        return self._sources

    def _by_name(self, data: Any) -> dict[str, Any]:
        if isinstance(data, Mapping) and not _is_arrays(data):
            return {name: source for name, source in data.items() if source is not None}
        return {} if data is None else {self._default: data}


@dataclass
class TrainingData:
    """What a Trainer's run trains and validates on."""

    splits: Splits
    validate: str | bool
    is_new: bool = False
    """Whether the epoch's batches are to begin anew."""
    _source: Any = "train"
    _loader: Any = None

    def loader(self) -> Any:
        if self._loader is None:
            self._loader = self.splits.loader(self._source, True, place_among_ranks())
        return self._loader

    def use(self, data: Any) -> None:
        if data is not self._source and not (isinstance(data, str) and data == self._source):
            self._loader = self.splits.loader(data, True, place_among_ranks())
            self._source, self.is_new = data, True

    def validation_split(self) -> str | None:
        if self.validate is True:
            return "val" if "val" in self.splits.names() else None
        return self.validate or None

    def drop(self) -> None:
        self._source, self._loader = "train", None


def _one_process_at_a_time(builder: Callable[[], Any]) -> Any:
    # One lock for all of a user's jobs on this host: there is no telling which of them download to the same place.
    lock = FileLock(Path(tempfile.gettempdir(), f"busrun-data-{os.getuid()}.lock"), is_singleton=True)
    try:
        lock.acquire(timeout=_QUIET_SECONDS)
    except Timeout:
        say(f"waiting for another process on this host to finish building its data (the lock is {lock.lock_file}).")
        lock.acquire()
    try:
        return builder()
    finally:
        lock.release()


def _is_arrays(source: Any) -> bool:
    is_table = isinstance(source, Mapping) and bool(source)
    return is_table and any(isinstance(each, np.ndarray | torch.Tensor) for each in source.values())


def _as_tensors(arrays: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    tensors = {
        key: array if isinstance(array, torch.Tensor) else _from_numpy(key, array) for key, array in arrays.items()
    }
    lengths = {key: len(array) if array.ndim else 0 for key, array in tensors.items()}
    if len(set(lengths.values())) > 1 or not all(lengths.values()):
        found = listing(f"{key} has {length}" for key, length in lengths.items())
        raise UsageError(f"the arrays of a split need the same number of samples, and at least one: {found}.")
    return tensors


def _from_numpy(key: str, array: Any) -> torch.Tensor:
    try:
        tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    except (TypeError, ValueError) as error:
        raise UsageError(f"the array {key!r} cannot become a tensor: {error}") from None
    # NumPy's defaults are not those that torch's layers and losses take.
    return tensor.to(
        {torch.float64: torch.get_default_dtype(), torch.int32: torch.int64}.get(tensor.dtype, tensor.dtype)
    )
