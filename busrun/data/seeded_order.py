"""`order="seeded"`: each batch has a seed, and an epoch is entered at any batch by whichever way its loader allows."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from busrun.data import indexed, replayed
from busrun.data.changes import Changes
from busrun.data.feed import SEQUENCES, EpochNotes, Feed, Front, Notes, check_first, from_sequence, length_of
from busrun.data.fingerprint import fingerprint
from busrun.data.own_position import OwnPosition
from busrun.data.sampler_state import SamplerState
from busrun.data.samples import IndexSizes, SizeOf, collated_size
from busrun.data.survey import private_generators, scripts_generators
from busrun.data.worker_copies import Copies, as_workers_had
from busrun.notices import warn
from busrun.state.randomness import Generators, derive_seed

_COUNTERS = (itertools.count, itertools.repeat)


class _Start(NamedTuple):
    batch: int
    notes: Notes
    earlier: Notes | None
    """Those of the process that had begun this epoch."""
    place: Mapping[str, Any]


Begin = Callable[[int], Generator[Any, None, None]]
"""From a batch's number to the batches, each under its seed from that one on."""


class SeededOrder:
    """Opens one feed after another, and knows what must be saved to open the same ones again."""

    def __init__(
        self,
        is_registered: Callable[[object], bool],
        resumable: bool,
        lenient: bool,
        rank: int,
        replaying: Callable[[], AbstractContextManager[object]] = nullcontext,
        has_found_state: bool = False,
    ) -> None:
        """Doubts are voiced only for a `resumable` run. A `lenient` one may change its data between epochs.

        `replaying` is entered around the batches that are loaded only to get to a position.
        """
        self._replaying, self._has_found_state = replaying, has_found_state
        self._draws: indexed.Draws | None = None
        self._own: OwnPosition | None = None
        self._given = 0
        """The number of the next batch of a loader that is replayed."""
        self._saved_place: Mapping[str, Any] = {}
        self.feed: Feed | None = None
        self._is_registered = is_registered
        self._resumable = resumable
        self.epochs = EpochNotes(lenient)
        self._rank = rank
        self._seed: int | None = None
        self._salt: int | None = None
        """Stands for the user's seeding of the loader's own generators. Taken once: other code may draw from them."""
        self._sampler_state = SamplerState()
        self._changes = Changes()
        self._last_loader: object = None
        self._persistent: Callable[[Iterator[indexed.Task], int], Iterator[Any]] | None = None
        self._copies: Copies | None = None
        self._doubts: set[str] = set()

    def capture(self, is_placed: bool = False) -> dict[str, Any]:
        mid_epoch = self.feed is not None
        return {
            "seed": self._seed,
            "salt": self._salt,
            **self.epochs.capture(mid_epoch),
            "habits": self._sampler_state.capture(mid_epoch),
            "place": self._place(),
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.close_feed()
        self._seed, self._salt = saved["seed"], saved["salt"]
        self.epochs.restore(saved)
        self._changes = Changes()
        self._last_loader = self._persistent = None
        self._sampler_state.restore(saved["habits"])
        self._saved_place = saved.get("place") or {}

    def open(
        self, given: Any, epoch: int, start: int, set_epoch: bool, reset: Callable[[], object] | None = None
    ) -> Feed:
        """It goes to batch `start` at once. `reset` puts the loader back as it was before that."""
        self.close_feed()
        loader = given.plain if isinstance(given, Front) else given
        if self._seed is None:
            self._seed = torch.initial_seed()
        dataset = getattr(loader, "dataset", None)
        notes = Notes.of(loader, length_of(loader))
        earlier = self.epochs.begin(notes)
        place, self._saved_place = self._saved_place if earlier else {}, {}
        seed = derive_seed(self._seed, epoch)

        size_of: SizeOf | None = None
        if type(loader) in SEQUENCES:
            self._sampler_state.begin_epoch({})
            batches = from_sequence(loader, start, notes, earlier)
        elif indexed.is_indexed(loader):
            source = indexed.index_source(loader)
            owners = {"source": source, "sampler": getattr(source, "sampler", loader.sampler)}
            self._prepare(owners, epoch if set_epoch else None, {"sampler": source}, dataset)
            # Workers that stayed would have an older data set than those of a restart.
            if loader is not self._last_loader or (self._copies and self._copies.outdated()):
                self._persistent = None
            self._doubt(self._changes.in_data_set(dataset, notes.samples, self._has_found_state))
            sizes = IndexSizes(loader)
            self._draws = indexed.Draws(loader, derive_seed(seed, "order"), derive_seed(self._salt, epoch))
            batches = self._from_indices(loader, seed, _Start(start, notes, earlier, place), sizes)
            size_of = sizes.take
        else:
            private = private_generators({"loader": loader})
            notes.workers = max((each.num_workers for each in replayed.inner_loaders(loader)), default=0)
            owners = {"loader": loader, "dataset": dataset}
            # Accelerate's loader counts epochs by itself, and would start again from 0.
            counts_epochs = set_epoch or not indexed.is_stock(loader)
            self._prepare(owners, epoch if counts_epochs else None, {"loader": loader}, None)
            begin = functools.partial(
                replayed.seeded_batches, loader, private, derive_seed(seed, self._salt), doubt=self._doubt
            )
            batches = self._from_iterable(loader, begin, _Start(start, notes, earlier, place), reset)
            size_of = collated_size(loader)
        if start and type(loader) not in SEQUENCES:
            next(batches)
        self._last_loader = loader
        self.feed = Feed(given, notes, batches, size_of)
        return self.feed

    def close_feed(self) -> None:
        if self.feed:
            self.feed.batches.close()
            self._sampler_state.observe()
            self.feed = self._draws = self._own = None

    def forget_loader(self) -> None:
        """The next one is meant to be another."""
        self.close_feed()
        self.epochs.last = None

    def close(self) -> None:
        """Let go of the user's data, and with it of every loader worker."""
        self.close_feed()
        self._last_loader = self._persistent = self._copies = None
        self._sampler_state, self._changes = SamplerState(), Changes()

    def _prepare(self, owners: dict[str, Any], epoch: int | None, roots: dict[str, Any], skip: object) -> None:
        for owner in owners.values():
            if epoch is not None and hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)
        is_tracked = not self._has_found_state or self._sampler_state.has_something_saved
        self._sampler_state.begin_epoch(owners if is_tracked else {})
        if self._salt is None:
            self._salt = fingerprint(Generators(scripts_generators(roots, skip)).states())

    def _place(self) -> dict[str, Any]:
        if not self._has_found_state:
            return {}
        return {"draws": self._draws and self._draws.capture(), "own": self._own and self._own.capture(self._given)}

    def _from_indices(self, loader: Any, seed: int, at: _Start, sizes: IndexSizes) -> Generator[Any, None, None]:
        """This and the next yield None once they have come to a later batch than the first."""
        draws = self._draws
        assert draws
        code = getattr(getattr(type(loader.dataset), "__getitem__", None), "__code__", None)
        if code and "get_worker_info" in code.co_names and loader.num_workers:
            self._doubt("the data set asks which loader worker it is in, and a resume deals batches out to other ones.")
        check_first(fingerprint(draws.go_to(at.batch, at.place.get("draws"))), at.notes, at.earlier)
        self._copies = copies = Copies(loader.dataset, loader.collate_fn) if loader.num_workers else None
        if at.batch:
            yield None
        # The order is seeded alike on all ranks, since a sampler may deal out one shared shuffle. Augmentation is not.
        seed = derive_seed(seed, "rank", self._rank) if self._rank else seed
        tasks = ((derive_seed(seed, number), sizes.note(each)) for number, each in enumerate(draws, at.batch))
        load = self._persistent or indexed.batch_loader(loader)
        self._persistent = load if loader.persistent_workers else None
        # On the way back, the data set has meanwhile been put as the checkpoint has it.
        with as_workers_had(copies.outdated() if copies and at.batch else ()):
            batches = load(tasks, seed)
        for batch in batches:
            draws.note_delivery()
            yield batch

    def _from_iterable(
        self, loader: Any, begin: Begin, at: _Start, reset: Callable[[], object] | None
    ) -> Generator[Any, None, None]:
        if type(loader) in _COUNTERS:
            replayed.replay(loader, at.batch, done=0)
            yield from itertools.chain([None] * bool(at.batch), loader)
            return
        if at.earlier and at.batch and at.earlier.workers != at.notes.workers:
            self._doubt(
                f"num_workers was {at.earlier.workers} and is {at.notes.workers}, "
                "which changes what this kind of loader gives."
            )
        owners = (loader, *[getattr(loader, "dataset", None)] * (not at.notes.workers))
        owner = next((each for each in owners if self._is_registered(each) and hasattr(each, "state_dict")), None)
        own = self._own = OwnPosition(owner, at.notes.workers, at.place.get("own")) if owner is not None else None
        with self._replaying() if at.batch else nullcontext():
            batches = self._find_place(begin, at, reset) if at.batch else begin(0)
        try:
            self._given = at.batch
            if at.batch:
                yield None
            for batch in batches:
                if not self._given:
                    check_first(fingerprint([batch]), at.notes, at.earlier)
                if own:
                    own.note_batch(batch)
                self._given += 1
                yield batch
        finally:
            batches.close()

    def _find_place(self, begin: Begin, at: _Start, reset: Callable[[], object] | None) -> Generator[Any, None, None]:
        own = self._own
        if own and reset is None:
            # With no found state, it has been put at its position already.
            return begin(at.batch)
        if own and own.checked and reset:
            number, state, expected = own.checked
            own.load(state)
            if list(map(fingerprint, itertools.islice(batches := begin(number), len(expected)))) == expected:
                replayed.replay(batches, at.batch, done=number + len(expected))
                return batches
            batches.close()
            reset()
        first = list(itertools.islice(batches := begin(0), 1))
        if own and own.latest is not None and at.earlier and at.earlier.first != fingerprint(first):
            # Its epoch cannot be begun again, so its own word is all that there is.
            batches.close()
            own.load(own.latest)
            return begin(at.batch)
        if first:
            check_first(fingerprint(first), at.notes, at.earlier)
        replayed.replay(batches, at.batch, done=len(first))
        return batches

    def _doubt(self, cause: str | None) -> None:
        if self._resumable and cause and cause not in self._doubts:
            self._doubts.add(cause)
            warn(f"a resume may not be exact: {cause}")
