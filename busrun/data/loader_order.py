"""`order="loader"`: the batches that the bare loop would get, with nothing seeded and nothing drawn.

The loader's own iterator is found state, and a restart puts it where it was. One that cannot be seen into goes through
its epoch again, from the random state that it had begun with.
"""

import collections
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from busrun.data import replayed, wrappers
from busrun.data.changes import split_of
from busrun.data.feed import SEQUENCES, EpochNotes, Feed, Notes, check_first, length_of
from busrun.data.fingerprint import fingerprint
from busrun.data.samples import collated_size
from busrun.data.worker_randomness import have_it_noted
from busrun.state.randomness import generator_states, restore_global_states
from busrun.torch_compat.loader_iterators import LOADER_ITERATORS, reads_stream

# For a wrapper that loads ahead in this process, and so has drawn for the next batch between two earlier steps.
_NOTED_FETCHES = 4
_END = object()


PutInPlace = Callable[[], Iterator[Any] | None]
"""Gives the loader's iterator as the checkpoint has it, or None if that has none."""


class LoaderOrder:
    def __init__(self, resumable: bool, lenient: bool, replaying: Callable[[], AbstractContextManager[object]]) -> None:
        """`replaying` is entered around the batches that are loaded only to get to a position."""
        self.feed: Feed | None = None
        self.epochs = EpochNotes(lenient)
        self._resumable, self._replaying = resumable, replaying
        self._at_start: dict[str, Any] | None = None
        self._before_first: list[tuple[int, dict[str, Any]]] = []
        """A `zip` may start another loader between `iter` and the first batch."""
        self._before_fetches: collections.deque[tuple[int, dict[str, Any]]] = collections.deque(maxlen=_NOTED_FETCHES)

    def capture(self) -> dict[str, Any]:
        random = {"at_start": self._at_start, "before_fetches": self._noted()} if self.feed else None
        return {"order": "loader", **self.epochs.capture(self.feed is not None), "random": random}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.close_feed()
        self.epochs.restore(saved)
        if saved["mid_epoch"]:
            self._at_start = saved["random"]["at_start"]
            self._before_first = saved["random"]["before_fetches"][:1]
            self._before_fetches.extend(saved["random"]["before_fetches"][1:])

    def open(self, loader: Any, start: int, put_in_place: PutInPlace) -> tuple[Feed, Iterator[Any] | None]:
        """With the loader's iterator. It goes to batch `start` at once. The caller restores the random state."""
        if self.feed:
            self.close_feed()
        dataset = getattr(loader, "dataset", None)
        notes = Notes(length_of(dataset), None, split_of(dataset))
        is_used = start and self.epochs.last and isinstance(loader, Iterator)
        notes.length = self.epochs.last.length if is_used and self.epochs.last else wrappers.length_through(loader)
        # A longer range begins as the shorter one did.
        earlier = self.epochs.begin(notes, must_match=type(loader) is not range)
        source = None
        if type(loader) in SEQUENCES:
            if notes.length != 0:
                check_first(fingerprint(loader[0]), notes, earlier)
            batches = _items_of(loader[start:] if start else loader)
        else:
            source = put_in_place() if earlier else self._begin(loader)
            if source is None:
                source = self._replay(loader, start, notes, earlier)
            batches = self._from(source, start, notes)
        self.feed = Feed(loader, notes, batches, collated_size(loader))
        return self.feed, source

    def close_feed(self) -> None:
        if self.feed:
            self.feed.batches.close()
        self.feed = self._at_start = None
        self._before_first = []
        self._before_fetches.clear()

    def forget_loader(self) -> None:
        """The next one is meant to be another."""
        self.close_feed()
        self.epochs.last = None

    def close(self) -> None:
        self.close_feed()

    def _begin(self, loader: Any) -> Iterator[Any]:
        self._at_start = generator_states() if self._resumable else None
        source: Iterator[Any] = iter(loader)
        return source

    def _replay(self, loader: Any, start: int, notes: Notes, earlier: Notes | None) -> Iterator[Any]:
        if self._at_start:
            restore_global_states(self._at_start)
        source: Iterator[Any] = iter(loader)
        noted = dict(self._noted())

        def again() -> Iterator[Any]:
            for number in itertools.count():
                if number in noted:
                    restore_global_states(noted[number])
                if (batch := next(source, _END)) is _END:
                    return
                if not number:
                    check_first(fingerprint([batch]), notes, earlier)
                yield batch

        with self._replaying():
            replayed.replay(again(), start, done=0)
        return source

    def _from(self, source: Iterator[Any], start: int, notes: Notes) -> Generator[Any, None, None]:
        parts = wrappers.parts_of(source)
        loaders = [each for each in parts if type(each) in LOADER_ITERATORS]
        for each in loaders if self._resumable else ():
            have_it_noted(each)
        is_plain = len(loaders) == len(parts) and not any(map(reads_stream, loaders))
        return self._noting(source, start, notes, is_plain) if self._resumable else _yield_from(source)

    def _noting(self, source: Iterator[Any], start: int, notes: Notes, is_plain: bool) -> Generator[Any, None, None]:
        for number in itertools.count(start):
            if not number:
                self._before_first = [(0, generator_states())]
            elif not is_plain:
                self._before_fetches.append((number, generator_states()))
            if (batch := next(source, _END)) is _END:
                return
            if not (number or is_plain):
                notes.first = fingerprint([batch])
            yield batch
            del batch

    def _noted(self) -> list[tuple[int, dict[str, Any]]]:
        return [*self._before_first, *self._before_fetches]


def _items_of(sequence: Any) -> Generator[Any, None, None]:
    yield from sequence


def _yield_from(batches: Any) -> Generator[Any, None, None]:
    # Not `yield from`, which would close an iterator that the script goes on with.
    source = iter(batches)
    while (batch := next(source, _END)) is not _END:
        yield batch
        del batch
