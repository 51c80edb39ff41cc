"""A framework's passes over its loader. It begins them by itself, and one may last for any number of epochs."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from torch.utils.data import DataLoader

from busrun.data.feed import EpochNotes, Feed, Notes, length_of
from busrun.data.retracing import Retracing
from busrun.data.samples import collated_size
from busrun.data.worker_randomness import have_it_noted
from busrun.gate import NEVER
from busrun.torch_compat.loader_iterators import LOADER_ITERATORS

ORDER = "framework"

Replay = Callable[[Callable[[], Iterator[Any]]], Iterator[Any]]
"""Begins a pass with that function, and goes through as many batches as the checkpoint had had."""


class Source(Struct, frozen=True):
    """What a framework takes its batches from."""

    iterator: Iterator[Any]
    length: int | None
    is_plain: bool
    is_stream: bool
    """Both as `wrappers` has them."""
    inner: Callable[[], Iterable[Any]]
    """Gives what it draws from, once it has begun."""


class Passes:
    def __init__(self, lenient: bool) -> None:
        self.feed: Feed | None = None
        """An empty one, for as long as the framework is inside an epoch."""
        self.epochs = EpochNotes(lenient)
        self.wanted: Mapping[str, Any] | None = None
        """On the way back: the pass that was under way at the checkpoint."""
        self._loader: Any = None
        self._retracing: Retracing | None = None
        self._numbers = iter(range(1, NEVER))
        """Of the batches to come."""
        self._fetch: Callable[[], Any] = iter(()).__next__
        self._size: Callable[[Any], int | None] | None = None

    def __iter__(self) -> Iterator[Any]:
        return self

    if TYPE_CHECKING:

        def __next__(self) -> Any: ...

    else:
        # With no call of Python, of which each costs a small step a quarter of a percent.
        __next__ = property(operator.attrgetter("_fetch"))

    @property
    def given(self) -> int:
        """How many batches this pass has given."""
        return NEVER - 1 - operator.length_hint(self._numbers)

    @property
    def is_under_way(self) -> bool:
        return self._retracing is not None

    def size_of(self, batch: Any) -> int | None:
        """Of the batch that it has just given, if the loader tells."""
        return self._size(batch) if self._size else None

    def prepare(self, loader: Any) -> None:
        """Just before `iter`."""
        self._loader, self._retracing, self._numbers = loader, Retracing(), iter(range(1, NEVER))

    def take(self, source: Source, is_final: bool) -> None:
        """Just after it. One that is not final is about to give way to the checkpoint's."""
        notes = Notes.of(self._loader, source.length)
        if is_final:
            self.epochs.begin(notes)
        self._draw_from(source, notes)

    def go_back(self, loader: Any, length: int | None, place: Callable[[Replay], Source]) -> None:
        """`place` puts the framework's iterator where the wanted pass stood."""
        assert self.wanted
        self._loader, self._retracing = loader, Retracing(self.wanted["random"])
        self._numbers = iter(range(self.wanted["given"] + 1, NEVER))
        notes, retracing = Notes.of(loader, length), self._retracing
        earlier = self.epochs.begin(notes)
        self._draw_from(place(lambda begin: retracing.replay(begin, self.given, notes, earlier)), notes)

    def end(self) -> None:
        self._loader = self._retracing = self._size = None
        self._fetch = iter(()).__next__

    def enter_epoch(self) -> None:
        self.feed = Feed((), Notes(None, None), (each for each in range(0)), None)

    # As the other orders have them

    def capture(self, is_placed: bool) -> dict[str, Any]:
        # Even if it is placed: the framework, or another rank, may have it replayed all the same.
        under_way = self._retracing and {"given": self.given, "random": self._retracing.capture(is_placed=False)}
        return {"order": ORDER, **self.epochs.capture(under_way is not None), "pass": under_way}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.feed, self.wanted = None, saved.get("pass")
        if saved.get("order") == ORDER:
            self.epochs.restore(saved)

    def close_feed(self) -> None:
        self.feed = None

    def forget_loader(self) -> None:
        self.epochs.last = self.wanted = None

    def close(self) -> None:
        """The framework may still draw from its pass."""
        self.feed = None

    def _draw_from(self, source: Source, notes: Notes) -> None:
        assert self._retracing
        noted = self._retracing.noting(source.iterator, self.given, notes, source.is_plain, source.is_stream)

        def fetch_first() -> Any:
            batch = next(itertools.compress(noted, self._numbers))
            for each in source.inner():
                if type(each) in LOADER_ITERATORS:
                    have_it_noted(each)
            # Of a plain one there is nothing more to note. It must not be given to `iter`, which may begin it anew.
            rest = itertools.starmap(source.iterator.__next__, itertools.repeat(())) if source.is_plain else noted
            self._fetch = itertools.compress(rest, self._numbers).__next__
            return batch

        self._fetch, loader = fetch_first, self._loader
        is_counted = isinstance(loader, DataLoader) and not source.is_stream
        if is_counted and (size := loader.batch_size) and (samples := length_of(loader.sampler)):
            self._size = lambda _: min(size, samples - (self.given - 1) % math.ceil(samples / size) * size)
        else:
            self._size = collated_size(loader)
