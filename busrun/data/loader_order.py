"""`order="loader"`: the batches that the bare loop would get, with nothing seeded and nothing drawn.

The loader's own iterator is found state, and a restart puts it where it was. One that cannot be seen into goes through
its epoch again, from the random state that it had begun with.
"""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from busrun.data import wrappers
from busrun.data.feed import SEQUENCES, EpochNotes, Feed, Notes, from_sequence
from busrun.data.retracing import Retracing
from busrun.data.samples import collated_size
from busrun.data.worker_randomness import have_it_noted
from busrun.torch_compat.loader_iterators import LOADER_ITERATORS

_END = object()


Place = Callable[[Callable[[], Iterator[Any]]], Iterator[Any]]
"""Gives the loader's iterator as the checkpoint has it. It gets a function that goes through the batches again."""


class LoaderOrder:
    def __init__(self, resumable: bool, lenient: bool, replaying: Callable[[], AbstractContextManager[object]]) -> None:
        """`replaying` is entered around the batches that are loaded only to get to a position."""
        self.feed: Feed | None = None
        self.epochs = EpochNotes(lenient)
        self._resumable, self._replaying = resumable, replaying
        self._retracing: Retracing | None = None

    def capture(self, is_placed: bool) -> dict[str, Any]:
        random = self._retracing.capture(is_placed) if self.feed and self._retracing else None
        return {"order": "loader", **self.epochs.capture(self.feed is not None), "random": random}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.close_feed()
        self.epochs.restore(saved)
        self._retracing = Retracing(saved["random"]) if saved["mid_epoch"] and saved["random"] else None

    def open(self, loader: Any, start: int, place: Place) -> tuple[Feed, Iterator[Any] | None]:
        """With the loader's iterator. It goes to batch `start` at once. The caller restores the random state."""
        if self.feed:
            self.close_feed()
        # An iterator that has given some of its items no longer tells how many it had.
        last = self.epochs.last if start and isinstance(loader, Iterator) else None
        notes = Notes.of(loader, last.length if last else wrappers.length_through(loader))
        # A longer range begins as the shorter one did.
        earlier = self.epochs.begin(notes, must_match=type(loader) is not range)

        def replay() -> Iterator[Any]:
            self._retracing = self._retracing or Retracing()
            with self._replaying():
                return self._retracing.replay(lambda: iter(loader), start, notes, earlier)

        source = None
        if type(loader) in SEQUENCES:
            batches = from_sequence(loader, start, notes, earlier)
        else:
            source = place(replay) if earlier else self._begin(loader)
            batches = self._from(source, start, notes)
        self.feed = Feed(loader, notes, batches, collated_size(loader))
        return self.feed, source

    def close_feed(self) -> None:
        if self.feed:
            self.feed.batches.close()
        self.feed = self._retracing = None

    def forget_loader(self) -> None:
        """The next one is meant to be another."""
        self.close_feed()
        self.epochs.last = None

    def close(self) -> None:
        self.close_feed()

    def _begin(self, loader: Any) -> Iterator[Any]:
        self._retracing = Retracing() if self._resumable else None
        source: Iterator[Any] = iter(loader)
        return source

    def _from(self, source: Iterator[Any], start: int, notes: Notes) -> Generator[Any, None, None]:
        parts = wrappers.parts_of(source)
        for each in parts:
            if self._resumable and type(each) in LOADER_ITERATORS:
                have_it_noted(each)
        if self._retracing is None:
            return _yield_from(source)
        is_stream = any(map(wrappers.is_stream, parts))
        return self._retracing.noting(source, start, notes, wrappers.is_plain(source), is_stream)


def _yield_from(batches: Any) -> Generator[Any, None, None]:
    # Not `yield from`, which would close an iterator that the script goes on with.
    source = iter(batches)
    while (batch := next(source, _END)) is not _END:
        yield batch
        del batch
