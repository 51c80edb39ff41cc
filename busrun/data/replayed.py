"""Entering the epoch of any other iterable at a later batch: by going through the earlier ones under the same seeds."""

import copy
import itertools
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

from torch.utils.data import DataLoader

from busrun.data.indexed import draws_nothing, is_stock
from busrun.data.survey import reachable
from busrun.notices import say
from busrun.protocol.errors import START_OVER, BusrunError
from busrun.state.accelerators import backend_in_use, devices_in_use
from busrun.state.randomness import GLOBAL_GENERATORS, Generators, derive_seed

_PROGRESS_SECONDS = 2.0
_END = object()


def inner_loaders(loader: object) -> list[DataLoader[Any]]:
    return [each for _, each in reachable({"loader": loader}) if issubclass(type(each), DataLoader)]  # type: ignore[misc]


def seeded_batches(
    loader: Any, private: dict[str, Any], seed: int, first_number: int, doubt: Callable[[str], None]
) -> Generator[Any, None, None]:
    if is_stock(loader) and loader.num_workers:
        # New workers for each epoch: ones that stay would carry their random state over from the last.
        loader = copy.copy(loader)
        vars(loader).update(persistent_workers=False, in_order=True)
    inner = inner_loaders(loader)
    # A wrapper may augment on the GPU.
    on_gpus = dict(zip(map(str, devices_in_use()), getattr(backend_in_use(), "default_generators", ()), strict=False))
    generators = Generators(GLOBAL_GENERATORS | on_gpus | private)
    source: Iterator[Any] | None = None

    def fetch() -> Any:
        nonlocal source
        # Started under the first batch's seed and not one of its own: a wrapper's thread may draw at any time between.
        source = iter(loader) if source is None else source
        return next(source, _END)

    threads = _foreign_threads()
    try:
        for number in itertools.count(first_number):
            batch = generators.call_seeded(derive_seed(seed, number), fetch)
            if batch is _END:
                return
            if number == first_number and _foreign_threads() - threads and _loads_in_this_process(inner):
                doubt(
                    "the loader fetches on a thread of its own. If loading draws random numbers there, it races with "
                    "the training step for them. Load in worker processes (num_workers > 0) instead."
                )
            yield batch
    finally:
        if source is not loader and (close := getattr(source, "close", None)):
            close()


def replay(batches: Iterator[Any], start: int, done: int) -> None:
    """Consume batches, of which `done` are gone already, until `start` is next."""
    next_report = time.monotonic() + _PROGRESS_SECONDS
    for number in range(done, start):
        if next(batches, _END) is _END:
            raise BusrunError(
                f"the checkpoint is at batch {start} of its epoch, but the data now ends after {number}. "
                f"Restore the data, or {START_OVER}."
            )
        if time.monotonic() > next_report:
            next_report = time.monotonic() + _PROGRESS_SECONDS
            say(f"going through the data to where the run stopped: batch {number + 1} of {start}")


def _foreign_threads() -> set[threading.Thread]:
    """One of busrun's own may start at any time, as for a checkpoint that is being written."""
    return {each for each in threading.enumerate() if not each.name.startswith("busrun-")}


def _loads_in_this_process(inner: list[DataLoader[Any]]) -> bool:
    return any(not each.num_workers and not draws_nothing(each) for each in inner)
