"""The batches of one epoch, from any batch on, by whichever way the user's loader allows."""

import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import DataLoader

from busrun.data import indexed, replayed
from busrun.data.changes import Changes, split_of
from busrun.data.fingerprint import fingerprint
from busrun.data.sampler_state import SamplerState
from busrun.data.samples import IndexSizes, SizeOf, collated_size
from busrun.data.survey import private_generators
from busrun.notices import warn
from busrun.protocol.errors import START_OVER, BusrunError
from busrun.state.randomness import Generators, derive_seed

_SEQUENCES = (range, list, tuple, torch.Tensor, np.ndarray)
_COUNTERS = (itertools.count, itertools.repeat)


@dataclass
class Notes:
    """What a later process needs to repeat an epoch's order, and to notice that it cannot."""

    samples: int | None
    length: int | None
    split: int = 0
    workers: int = 0
    first: int | None = None
    """The fingerprint of the first batch, or of its indices."""


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError, OverflowError):
        return None


@dataclass
class Feed:
    loader: Any
    notes: Notes
    batches: Generator[Any, None, None]
    """Loads nothing until it is first asked."""
    size_of: SizeOf | None
    """The samples in the batch that it has just given. None if the loader does not tell."""

    @property
    def exact_length(self) -> int | None:
        """An iterable data set's length is an estimate: each loader worker ends on a short batch of its own."""
        estimated = isinstance(self.loader, DataLoader) and isinstance(
            self.loader.dataset, torch.utils.data.IterableDataset
        )
        return None if estimated else self.notes.length


class Front(DataLoader[Any]):
    """A loader with a DataOrder of its own, for a loop that has none. A loop that has one reads `plain` instead."""

    @property
    def plain(self) -> DataLoader[Any]:
        raise NotImplementedError


class DataOrder:
    """Opens one feed after another, and knows what must be saved to open the same ones again."""

    def __init__(
        self,
        is_registered: Callable[[object], bool],
        resumable: bool,
        lenient: bool,
        rank: int,
        replaying: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """Doubts are voiced only for a `resumable` run. A `lenient` one may change its data between epochs.

        `replaying` is entered around the batches that are loaded only to get to a position.
        """
        self._replaying = replaying
        self.feed: Feed | None = None
        self._is_registered = is_registered
        self._resumable = resumable
        self._lenient = lenient
        self._rank = rank
        self._seed: int | None = None
        self._salt: int | None = None
        """Stands for the user's seeding of the loader's own generators. Taken once: other code may draw from them."""
        self._sampler_state = SamplerState()
        self._changes = Changes()
        self._last: Notes | None = None
        self._last_loader: object = None
        self._restored: Literal["mid-epoch", "between epochs"] | None = None
        self._varies = False
        """Whether the script has been seen to change its data between epochs."""
        self._persistent: Callable[[Iterator[indexed.Task], int], Iterator[Any]] | None = None
        self._doubts: set[str] = set()

    def capture(self) -> dict[str, Any]:
        mid_epoch = self.feed is not None
        return {
            "seed": self._seed,
            "salt": self._salt,
            "mid_epoch": mid_epoch,
            "notes": self._last and dataclasses.asdict(self._last),
            "varies": self._varies,
            "habits": self._sampler_state.capture(mid_epoch),
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.close_feed()
        self._seed, self._salt = saved["seed"], saved["salt"]
        self._varies = saved["varies"] or self._varies
        self._changes = Changes()
        self._last = saved["notes"] and Notes(**saved["notes"])
        self._last_loader = self._persistent = None
        self._restored = "mid-epoch" if saved["mid_epoch"] else "between epochs"
        self._sampler_state.restore(saved["habits"])

    def open(self, given: Any, epoch: int, start: int, set_epoch: bool) -> Feed:
        self.close_feed()
        loader = given.plain if isinstance(given, Front) else given
        if self._seed is None:
            self._seed = torch.initial_seed()
        dataset = getattr(loader, "dataset", None)
        notes = Notes(length_of(dataset), length_of(loader), split_of(dataset))
        if self._last:
            self._compare(self._last, notes)
        earlier = self._last if self._restored == "mid-epoch" else None
        notes.first = earlier.first if earlier else None
        self._restored = None
        seed = derive_seed(self._seed, epoch)
        if loader is not self._last_loader:
            self._persistent = None

        size_of: SizeOf | None = None
        if type(loader) in _SEQUENCES:
            self._sampler_state.begin_epoch({})
            batches = self._from_sequence(loader, start, notes, earlier)
        elif indexed.is_indexed(loader):
            source = indexed.index_source(loader)
            owners = {"source": source, "sampler": getattr(source, "sampler", loader.sampler)}
            self._prepare(owners, epoch if set_epoch else None, indexed.sampler_generators(loader))
            self._doubt(self._changes.in_data_set(dataset, notes.samples, workers_stayed=self._persistent is not None))
            sizes = IndexSizes(loader)
            batches = self._from_indices(loader, epoch, seed, start, notes, earlier, sizes)
            size_of = sizes.take
        else:
            private = private_generators({"loader": loader})
            notes.workers = max((each.num_workers for each in replayed.inner_loaders(loader)), default=0)
            owners = {"loader": loader, "dataset": dataset}
            # Accelerate's loader counts epochs by itself, and would start again from 0.
            counts_epochs = set_epoch or not indexed.is_stock(loader)
            self._prepare(owners, epoch if counts_epochs else None, Generators(private))
            self._doubt(self._changes.in_iterator(loader))
            batches = self._from_iterable(loader, private, derive_seed(seed, self._salt), start, notes, earlier)
            size_of = collated_size(loader)
        self._last, self._last_loader = notes, loader
        self.feed = Feed(given, notes, batches, size_of)
        return self.feed

    def close_feed(self) -> None:
        if self.feed:
            self.feed.batches.close()
            self._sampler_state.observe()
            self.feed = None

    def forget_loader(self) -> None:
        """The next one is meant to be another."""
        self.close_feed()
        self._last = None

    def close(self) -> None:
        """Let go of the user's data, and with it of every loader worker."""
        self.close_feed()
        self._last_loader = self._persistent = None
        self._sampler_state, self._changes = SamplerState(), Changes()

    def _prepare(self, owners: dict[str, Any], epoch: int | None, private: Generators) -> None:
        for owner in owners.values():
            if epoch is not None and hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)
        self._sampler_state.begin_epoch(owners)
        if self._salt is None:
            self._salt = fingerprint(private.states())

    def _from_sequence(
        self, loader: Any, start: int, notes: Notes, earlier: Notes | None
    ) -> Generator[Any, None, None]:
        if len(loader):
            self._check_first(fingerprint(loader[0]), notes, earlier)
        return _yield_from(loader[start:] if start else loader)

    def _from_indices(
        self, loader: Any, epoch: int, seed: int, start: int, notes: Notes, earlier: Notes | None, sizes: IndexSizes
    ) -> Generator[Any, None, None]:
        code = getattr(getattr(type(loader.dataset), "__getitem__", None), "__code__", None)
        if code and "get_worker_info" in code.co_names and loader.num_workers:
            self._doubt("the data set asks which loader worker it is in, and a resume deals batches out to other ones.")
        first, remaining = indexed.draw_indices(
            loader, derive_seed(seed, "order"), derive_seed(self._salt, epoch), start
        )
        self._check_first(fingerprint(first), notes, earlier)
        # The order is seeded alike on all ranks, since a sampler may deal out one shared shuffle. Augmentation is not.
        seed = derive_seed(seed, "rank", self._rank) if self._rank else seed
        tasks = ((derive_seed(seed, number), sizes.note(each)) for number, each in enumerate(remaining, start))
        load = self._persistent or indexed.batch_loader(loader)
        self._persistent = load if loader.persistent_workers else None
        # Not `yield from`, which would keep the loader's workers alive for as long as a traceback refers to it.
        for batch in load(tasks, seed):  # noqa: UP028
            yield batch

    def _from_iterable(
        self, loader: Any, private: dict[str, Any], seed: int, start: int, notes: Notes, earlier: Notes | None
    ) -> Generator[Any, None, None]:
        if type(loader) in _COUNTERS:
            replayed.replay(loader, start, done=0)
            yield from loader
            return
        if earlier and start and earlier.workers != notes.workers:
            self._doubt(
                f"num_workers was {earlier.workers} and is {notes.workers}, "
                "which changes what this kind of loader gives."
            )
        # What is registered as state has been put back at its position already.
        positioned = self._is_registered(loader) or (
            self._is_registered(getattr(loader, "dataset", None)) and not notes.workers
        )
        batches = replayed.seeded_batches(loader, private, seed, start if positioned else 0, self._doubt)
        try:
            with self._replaying() if start and not positioned else nullcontext():
                first = [] if positioned else list(itertools.islice(batches, 1))
                if first:
                    self._check_first(fingerprint(first), notes, earlier)
                if start and not positioned:
                    replayed.replay(batches, start, done=len(first))
                    first.clear()
            if first:
                yield first.pop()
            yield from batches
        finally:
            batches.close()

    def _check_first(self, first: int, notes: Notes, earlier: Notes | None) -> None:
        notes.first = first
        if earlier and earlier.first not in (None, first):
            warn(
                "this resume is not exact: the epoch begins with another batch than it did before the stop, so some "
                "samples will be repeated and others missed. The order of the data depends on something that is not "
                "in state=; `busrun verify` helps to find it."
            )

    def _compare(self, last: Notes, present: Notes) -> None:
        sizes = (("samples", last.samples, present.samples), ("batches an epoch", last.length, present.length))
        for what, before, now in sizes:
            if before == now or None in (before, now):
                continue
            between = self._restored == "between epochs"
            if self._restored == "mid-epoch" or (between and not self._varies and not self._lenient):
                meant = (
                    'If this epoch is meant to differ, continue with --resume (resume="always"). ' if between else ""
                )
                raise BusrunError(
                    f"the checkpoint was made with data of {before} {what}, and this loader has {now}. {meant}"
                    f"Restore the data set and batch size, or {START_OVER}."
                )
            self._varies = True
        if last.split != present.split:
            if self._restored == "mid-epoch" or (self._restored and not self._varies):
                warn(
                    "this resume is not exact: the data set is another subset than before the stop, "
                    "so held-out samples "
                    "may now be trained on. Give random_split a generator with a fixed seed."
                )
            self._varies = True

    def _doubt(self, cause: str | None) -> None:
        if self._resumable and cause and cause not in self._doubts:
            self._doubts.add(cause)
            warn(f"a resume may not be exact: {cause}")


def _yield_from(batches: Any) -> Generator[Any, None, None]:
    yield from batches
