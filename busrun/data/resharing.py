"""Dealing the rest of an epoch out to another number of ranks, so that each sample is seen once.

A DistributedSampler deals one order out in turns. So after each batch, the ranks have together seen a start of it.
"""

import contextlib
import functools
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from busrun.data import indexed, wrappers
from busrun.data.feed import Feed, Front, Notes
from busrun.state.instances import instances_of
from busrun.state.randomness import derive_seed
from busrun.torch_compat.loader_iterators import (
    ANY_LOADER_ITERATOR,
    LOADER_ITERATORS,
    index_source_of,
    loader_like,
    parts_of,
    place_of,
    remake,
    settings_of,
)


class Seen(NamedTuple):
    """How far the ranks have come through an epoch's order. It is a stored format."""

    samples: int
    shuffle: bool
    seed: int
    epoch: int
    done: int
    is_reshared: bool = False
    """Whether the rest is dealt out here, and not by the script's sampler."""


class Dealing(NamedTuple):
    rank: int
    ranks: int
    batch_size: int
    drops_samples: bool
    """The last few, if there is not one for each rank."""
    drops_batch: bool
    """The last, if it is short."""


def rounds_of(rest: Sequence[int], dealing: Dealing) -> list[Sequence[int]]:
    """The samples of each batch, for all ranks together. A sample is repeated only where a rank would have none."""
    ranks, full = dealing.ranks, dealing.ranks * dealing.batch_size
    rest = rest[: len(rest) - len(rest) % ranks] if dealing.drops_samples else rest
    starts = list(range(0, len(rest), full))
    lacking = ranks - (len(rest) - starts[-1]) if starts else 0
    if starts and dealing.drops_batch and len(rest) - starts[-1] < full:
        rest = rest[: starts.pop()]
    elif lacking > 0 and len(starts) > 1 and dealing.batch_size > 1:
        starts[-1] -= lacking
    elif lacking > 0:
        rest = [*rest, *itertools.islice(itertools.cycle(rest), lacking)]
    return [rest[start:stop] for start, stop in itertools.pairwise([*starts, len(rest)])]


def seen_of(feed: Feed, batch: int) -> Seen | None:
    """After that many batches. None if the loader has no DistributedSampler."""
    if feed.seen_after:
        return Seen(*feed.seen_after(batch))
    batches = _index_source(_unwrapped(feed.loader)[0])
    if type(batches) is not BatchSampler or not _is_distributed(batches.sampler):
        return None
    sampler: Any = batches.sampler
    samples = len(sampler.dataset)
    count = min(batch * batches.batch_size * sampler.num_replicas, samples)
    return Seen(samples, bool(sampler.shuffle), int(sampler.seed), int(sampler.epoch), count)


def rest_of_epoch(given: Any, seen: Seen, is_alone: bool) -> tuple[Feed, int] | None:
    """With the number of its first batch, which is such that the last has the number that it has in any epoch."""
    loader, first_number = _unwrapped(given)
    if (dealing := _dealing_of(_index_source(loader), is_alone)) is None:
        return None
    loader = loader_like(loader) if type(loader) in LOADER_ITERATORS else loader
    order: DistributedSampler[Any] = DistributedSampler(range(seen.samples), 1, 0, seen.shuffle, seen.seed)  # type: ignore[arg-type]
    order.set_epoch(seen.epoch)
    rounds = rounds_of(list(order)[seen.done :], dealing)
    start = max(len(loader) - len(rounds), 0)
    counts = list(itertools.accumulate(map(len, rounds), initial=seen.done))
    shares = [each[dealing.rank :: dealing.ranks] for each in rounds]
    seed, sizes = derive_seed(seen.seed, seen.epoch, "rank", dealing.rank), map(len, shares)

    def batches() -> Generator[Any, None, None]:
        tasks = ((derive_seed(seed, number), each) for number, each in enumerate(shares, start))
        loaded = indexed.batch_loader(loader)(tasks, seed)
        yield from loaded if first_number is None else enumerate(loaded, first_number + start)

    def seen_after(batch: int) -> Seen:
        return seen._replace(done=min(counts[batch - start], seen.samples), is_reshared=True)

    notes = Notes.of(loader, start + len(rounds))
    return Feed(given, notes, batches(), functools.partial(next, sizes), seen_after), start


@contextlib.contextmanager
def fitting_samplers(rank: int, ranks: int, old_ranks: int) -> Iterator[None]:
    """Around restoring rank 0's variables, which may have samplers that the loop had made, and iterators over any."""
    before = {each: (each.rank, each.num_replicas) for each in instances_of(DistributedSampler)}
    yield
    for sampler in instances_of(DistributedSampler):
        if before.get(sampler) != (sampler.rank, sampler.num_replicas) == (0, old_ranks):
            fitted: DistributedSampler[Any] = DistributedSampler(
                sampler.dataset, ranks, rank, drop_last=sampler.drop_last
            )
            for name in ("rank", "num_replicas", "num_samples", "total_size"):
                setattr(sampler, name, getattr(fitted, name))
    for iterator in instances_of(ANY_LOADER_ITERATOR):
        source = index_source_of(iterator)
        is_dealt = isinstance(getattr(source, "sampler", source), DistributedSampler)
        if is_dealt and type(iterator) in LOADER_ITERATORS and not (place := place_of(iterator))["is_over"]:
            # What it has left is rank 0's share.
            remake(iterator, parts_of(iterator), settings_of(iterator), derive_seed(place["seed"], rank), False)


def _unwrapped(given: Any) -> tuple[Any, int | None]:
    """With the number that an `enumerate` around it has come to."""
    given, number = wrappers.without_bars(given)[0], None
    if type(given) is enumerate:
        parts: Any = given.__reduce__()[1]
        given, number = parts
    return given.plain if isinstance(given, Front) else given, number


def _index_source(loader: Any) -> Any:
    if type(loader) in LOADER_ITERATORS:
        return index_source_of(loader)
    return indexed.index_source(loader) if indexed.is_indexed(loader) else None


def _dealing_of(batches: Any, is_alone: bool) -> Dealing | None:
    if type(batches) is not BatchSampler:
        return None
    sampler: Any = batches.sampler
    if _is_distributed(sampler):
        return Dealing(sampler.rank, sampler.num_replicas, batches.batch_size, sampler.drop_last, batches.drop_last)
    # Most scripts leave their DistributedSampler out when they have one process.
    is_whole = type(sampler) in (RandomSampler, SequentialSampler) and len(sampler) == len(sampler.data_source)
    return Dealing(0, 1, batches.batch_size, False, batches.drop_last) if is_alone and is_whole else None


def _is_distributed(sampler: object) -> bool:
    return isinstance(sampler, DistributedSampler) and type(sampler).__iter__ is DistributedSampler.__iter__
