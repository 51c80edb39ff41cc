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
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler, SequentialSampler

from busrun.notices import say
from busrun.protocol.errors import UsageError
from busrun.protocol.names import listing, unknown
from busrun.state.data.indexed import Columns

_QUIET_SECONDS = 2.0


@dataclass(frozen=True)
class Loading:
    """For data that is not a loader yet."""

    batch_size: int
    shuffle: bool
    num_workers: int

    def loader(self, source: Any, trains: bool) -> Any:
        shuffle = self.shuffle and trains
        if _is_arrays(source):
            columns = Columns(_as_tensors(source))
            order = (RandomSampler if shuffle else SequentialSampler)(columns)
            return DataLoader(columns, batch_size=None, sampler=BatchSampler(order, self.batch_size, drop_last=False))
        # torch takes anything with these two methods as a data set. A list or a tensor is one of batches.
        is_indexed = hasattr(source, "__getitem__") and hasattr(source, "__len__") and not hasattr(source, "__iter__")
        if isinstance(source, Dataset) or is_indexed or hasattr(source, "__getitems__"):
            shuffle = shuffle and not isinstance(source, IterableDataset)
            return DataLoader(source, self.batch_size, shuffle, num_workers=self.num_workers)
        if isinstance(source, str | bytes | Mapping) or not hasattr(source, "__iter__"):
            raise UsageError(
                f"data is a DataLoader, a Dataset, a dict of arrays or an iterable of batches, not {source!r:.80}."
            )
        return source


class Splits:
    def __init__(self, data: Any, default: str, loading: Loading) -> None:
        """Data that is not in a dict of splits becomes the split `default`."""
        self._default = default
        self._loading = loading
        self._loaders: dict[tuple[str, bool], Any] = {}
        self._sources = None if data is None else self._by_name(data)

    def build(self, builder: Callable[[], Any]) -> None:
        if self._sources is None:
            self._sources = self._by_name(_one_process_at_a_time(builder))

    def names(self) -> list[str]:
        return list(self._sources or ())

    def loader(self, split: Any, trains: bool) -> Any:
        """`split` is a name, or data."""
        if not isinstance(split, str):
            return self._loading.loader(split, trains)
        if not self._sources:
            raise UsageError("there is no data. Pass data=, or override build_data. A terminate drops it.")
        if split not in self._sources:
            raise UsageError(unknown("split", split, self._sources))
        if (split, trains) not in self._loaders:
            self._loaders[split, trains] = self._loading.loader(self._sources[split], trains)
        return self._loaders[split, trains]

    def drop(self) -> None:
        self._sources, self._loaders = None, {}

    def _by_name(self, data: Any) -> dict[str, Any]:
        if isinstance(data, Mapping) and not _is_arrays(data):
            return {name: source for name, source in data.items() if source is not None}
        return {} if data is None else {self._default: data}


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
    return is_table and all(isinstance(each, np.ndarray | torch.Tensor) for each in source.values())


def _as_tensors(arrays: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    lengths = {key: len(array) if array.ndim else 0 for key, array in arrays.items()}
    if len(set(lengths.values())) > 1 or not all(lengths.values()):
        found = listing(f"{key} has {length}" for key, length in lengths.items())
        raise UsageError(f"the arrays of a split need the same number of samples, and at least one: {found}.")
    return {key: array if isinstance(array, torch.Tensor) else _from_numpy(key, array) for key, array in arrays.items()}


def _from_numpy(key: str, array: np.ndarray) -> torch.Tensor:
    try:
        tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    except (TypeError, ValueError) as error:
        raise UsageError(f"the array {key!r} cannot become a tensor: {error}") from None
    # NumPy's defaults are not those that torch's layers and losses take.
    return tensor.to(
        {torch.float64: torch.get_default_dtype(), torch.int32: torch.int64}.get(tensor.dtype, tensor.dtype)
    )
