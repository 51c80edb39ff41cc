"""Entering the epoch of a map-style DataLoader at any batch, without loading the samples before it.

Each batch is loaded under a seed of its own, around the user's data set and collate function. So it does not matter
which process loads it, or what was loaded before.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgpack
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
    get_worker_info,
)

from busrun.data.survey import private_generators
from busrun.loader_shield import raise_shield
from busrun.notices import warn
from busrun.state.randomness import GLOBAL_GENERATORS, Generators, derive_seed
from busrun.torch_compat.loaders import ITERATION_METHODS

# Indices are drawn this many batches at a time. Seeding for each batch would make skipping slow, and drawing the
# whole epoch would never end for an endless sampler.
_BATCHES_PER_DRAW = 256

Task = tuple[int, Any]


class Columns(Dataset[dict[str, torch.Tensor]]):
    """Tensors of one length, by name. It takes a whole batch's indices at once."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self._tensors = tensors

    def __len__(self) -> int:
        return len(next(iter(self._tensors.values())))

    def __getitem__(self, indices: list[int]) -> dict[str, torch.Tensor]:
        rows = torch.tensor(indices)
        return {key: tensor[rows] for key, tensor in self._tensors.items()}


def is_stock(loader: object) -> bool:
    """Whether it iterates the way DataLoader itself does. Accelerate's loader is a DataLoader by type only."""
    kind = type(loader)
    return issubclass(kind, DataLoader) and all(
        getattr(kind, method) is getattr(DataLoader, method) for method in ITERATION_METHODS
    )


def is_indexed(loader: Any) -> bool:
    return is_stock(loader) and not isinstance(loader.dataset, IterableDataset)


def draws_nothing(loader: DataLoader[Any]) -> bool:
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    is_plain = type(dataset) in (TensorDataset, list, range, torch.Tensor) and loader.collate_fn is default_collate
    return is_plain or type(dataset) is Columns


def index_source(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def sampler_generators(loader: DataLoader[Any]) -> Generators:
    return Generators(private_generators({"sampler": index_source(loader)}, skip=loader.dataset))


class Draws:
    """The indices of an epoch's batches."""

    def __init__(self, loader: DataLoader[Any], shared_seed: int, private_seed: int) -> None:
        self._shared, self._private = Generators(GLOBAL_GENERATORS), sampler_generators(loader)
        self._seeds, self._sampler = (shared_seed, private_seed), index_source(loader)
        # torch's own batching is done here, so that skipping need not build the batches that it skips.
        self._is_unbatched = type(self._sampler) is BatchSampler
        self._source: Iterator[Any] | None = None
        self._count, self._is_over = 0, False
        self._ahead: collections.deque[Any] = collections.deque()
        self._in_flight: collections.deque[Any] = collections.deque()
        """Given to loader workers, and not yet to the loop."""

    def go_to(self, start: int, saved: Mapping[str, Any] | None) -> list[Any]:
        """With as much drawn from the sampler as when that was `saved`. Returns the first batch's, if there is one."""
        first_number, offset = divmod(start, _BATCHES_PER_DRAW)
        drawn = first = self._draw()
        while self._count < (saved["count"] if saved else first_number + 1):
            later = self._draw(is_wanted=self._count >= first_number)
            drawn = later if self._count <= first_number + 1 else drawn + later
        is_skipped = self._count <= first_number
        self._ahead.extend(
            msgpack.unpackb(saved["ahead"]) if saved and saved["ahead"] else () if is_skipped else drawn[offset:]
        )
        return first[:1]

    def __iter__(self) -> Iterator[Any]:
        while self._ahead or not self._is_over:
            if self._ahead:
                self._in_flight.append(self._ahead[0])
                yield self._ahead.popleft()
            else:
                self._ahead.extend(self._draw())

    def note_delivery(self) -> None:
        self._in_flight.popleft()

    def capture(self) -> dict[str, Any] | None:
        """A sampler of the script's may adapt to training, and would then draw other indices the next time."""
        ahead, inner = None, self._sampler.sampler if self._is_unbatched else self._sampler
        if not type(inner).__module__.startswith(("torch.", "builtins")):
            with contextlib.suppress(TypeError, OverflowError):
                ahead = msgpack.packb([*self._in_flight, *self._ahead], strict_types=True)
        return {"count": self._count, "ahead": ahead} if self._count else None

    def _draw(self, is_wanted: bool = True) -> list[Any]:
        shared_seed, private_seed = (derive_seed(seed, self._count) for seed in self._seeds)
        privately = functools.partial(self._private.call_seeded, private_seed, lambda: self._take(is_wanted))
        drawn = self._shared.call_seeded(shared_seed, privately)
        self._count, self._is_over = self._count + 1, is_wanted and len(drawn) < _BATCHES_PER_DRAW
        return drawn

    def _take(self, is_wanted: bool) -> list[Any]:
        sampler = self._sampler
        per_batch = sampler.batch_size if self._is_unbatched else 1
        if self._source is None:
            self._source = iter(sampler.sampler if self._is_unbatched else sampler)
        drawn = itertools.islice(self._source, _BATCHES_PER_DRAW * per_batch)
        if not is_wanted:
            collections.deque(drawn, maxlen=0)
            return []
        if not self._is_unbatched:
            # Copied, for a sampler that yields one list again and again.
            return [list(each) if type(each) is list else each for each in drawn]
        batches = iter(lambda: list(itertools.islice(drawn, per_batch)), [])
        return [batch for batch in batches if len(batch) == per_batch or not sampler.drop_last]


class _Fetcher(Dataset[Any]):
    """A data set whose items are whole batches of the user's."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset = loader.dataset
        self._collate = loader.collate_fn
        self._batched = loader.batch_sampler is not None
        self._needs_seeding = not draws_nothing(loader)
        self._user_init = loader.worker_init_fn
        self._generators: Generators | None = None

    def start_worker(self, worker_id: int) -> None:
        raise_shield()
        # The user's code expects to find its own data set there. The record is frozen.
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        if self._user_init:
            self._user_init(worker_id)

    def __getitem__(self, task: Task) -> Any:
        seed, indices = task
        if not self._needs_seeding:
            return self._fetch(indices)
        if self._generators is None:
            return self._fetch_first(task)
        if get_worker_info() is None:
            return self._generators.call_seeded(seed, lambda: self._fetch(indices))
        self._generators.seed(seed)
        return self._fetch(indices)

    def _fetch_first(self, task: Task) -> Any:
        roots = {"dataset": self.dataset, "collate_fn": self._collate}
        found = private_generators(roots)
        self._generators = Generators(GLOBAL_GENERATORS | found)
        batch = self[task]
        if late := private_generators(roots).keys() - found.keys():
            warn(
                f"a resume may not be exact: the data set creates the random generator {min(late)} while it loads, too "
                "late for busrun to seed it. Create it in __init__, or seed it from the sample's index."
            )
        return batch

    def _fetch(self, indices: Any) -> Any:
        if not self._batched:
            return self._collate(self.dataset[indices])
        fetch_many = getattr(self.dataset, "__getitems__", None)
        return self._collate(fetch_many(indices) if fetch_many else [self.dataset[index] for index in indices])


class _Tasks:
    """A sampler whose content is set anew for each epoch, so that persistent workers can stay."""

    current: Iterator[Task] = iter(())

    def __iter__(self) -> Iterator[Task]:
        return self.current


def _unchanged(batch: Any) -> Any:
    return batch


def batch_loader(loader: DataLoader[Any]) -> Callable[[Iterator[Task], int], Iterator[Any]]:
    """A function from an epoch's tasks and seed to its batches, loaded with the settings of `loader`."""
    fetcher = _Fetcher(loader)
    if not loader.num_workers and not loader.pin_memory:
        return lambda tasks, _seed: map(fetcher.__getitem__, tasks)
    sampler = _Tasks()
    # Its own, because starting a DataLoader draws a seed for its workers.
    generator = torch.Generator()
    shadow = DataLoader(
        fetcher,
        batch_size=None,
        sampler=sampler,
        collate_fn=_unchanged,
        generator=generator,
        worker_init_fn=fetcher.start_worker,
        num_workers=loader.num_workers,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor if loader.num_workers else None,
        persistent_workers=loader.persistent_workers,
    )

    def load(tasks: Iterator[Task], seed: int) -> Iterator[Any]:
        sampler.current = tasks
        generator.manual_seed(seed)
        return iter(shadow)

    return load
