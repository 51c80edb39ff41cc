"""Going through a pass over a loader again, with the random numbers that it had the first time.

A fetch and a step may draw from the same global generator, and a replay has no steps. So the generator's state is noted
before each fetch that draws from it after a step has.
"""

import collections
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import msgpack
import torch

from busrun.data import replayed
from busrun.data.feed import Notes, check_first
from busrun.data.fingerprint import fingerprint
from busrun.data.wrappers import PYTHONS_OWN
from busrun.notices import warn
from busrun.state.randomness import generator_marks, generator_states, read_state, restore_global_states, write_state

# A wrapper loads a few batches ahead, and a stream's buffer may keep what it drew long ago. A note takes up to 5 kB.
_FETCHES_AHEAD, _FETCHES_OF_A_STREAM = 4, 4096
_FIRST_WATCHED, _CHECKED_EVERY = 16, 128
_END = object()


class Retracing:
    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        """Made just before `iter`, unless it is `saved`."""
        self._at_start: dict[str, Any] = saved["at_start"] if saved else generator_states()
        self._before_first: dict[str, Any] = saved["before_first"] if saved else {}
        """A `zip` may start another loader between `iter` and the first batch."""
        noted = msgpack.unpackb(saved["before_fetches"].numpy().data) if saved else {}
        self._before_fetches: dict[str, collections.deque[Any]] = {
            name: collections.deque(each) for name, each in noted.items()
        }
        """By generator: numbers of fetches, each with its packed state."""
        self._has_forgotten: bool = saved["has_forgotten"] if saved else False
        self._late_batch: list[int] | None = saved["late_batch"] if saved else None
        """Once notes have been forgotten: a batch's number and fingerprint, to tell whether that has mattered."""

    def capture(self, is_placed: bool) -> dict[str, Any]:
        """An iterator that `is_placed` by the checkpoint is replayed only if that fails."""
        most = _FETCHES_AHEAD if is_placed else _FETCHES_OF_A_STREAM
        noted = {name: list(each)[-most:] for name, each in self._before_fetches.items()}
        return {
            "at_start": self._at_start,
            "before_first": self._before_first,
            "before_fetches": torch.frombuffer(bytearray(msgpack.packb(noted)), dtype=torch.uint8),
            "has_forgotten": self._has_forgotten or any(len(each) > most for each in self._before_fetches.values()),
            "late_batch": self._late_batch,
        }

    def noting(
        self, source: Iterator[Any], start: int, notes: Notes, is_plain: bool, is_stream: bool
    ) -> Generator[Any, None, None]:
        """One that `is_plain` loads nothing ahead in this process."""
        may_draw = not (is_plain or type(source) in PYTHONS_OWN)
        fetch = self._noting_fetch(source, start, is_stream) if may_draw else source.__next__
        for number in itertools.count(start):
            if not number:
                self._before_first = generator_states()
            try:
                batch = fetch()
            except StopIteration:
                return
            if not (number or is_plain):
                notes.first = fingerprint([batch])
            elif self._has_forgotten and is_stream and number % _CHECKED_EVERY == 0:
                self._late_batch = [number, fingerprint([batch])]
            yield batch
            del batch

    def replay(
        self, begin: Callable[[], Iterator[Any]], start: int, notes: Notes, earlier: Notes | None
    ) -> Iterator[Any]:
        """What `begin` gives, with batch `start` next. The caller restores the random state."""
        restore_global_states(self._at_start)
        source, noted = begin(), {name: dict(each) for name, each in self._before_fetches.items()}

        def again() -> Iterator[Any]:
            restore_global_states(self._before_first)
            for number in itertools.count():
                states = {name: msgpack.unpackb(each[number]) for name, each in noted.items() if number in each}
                if states:
                    restore_global_states(read_state(states))
                if (batch := next(source, _END)) is _END:
                    return
                if not number:
                    check_first(fingerprint([batch]), notes, earlier)
                if self._late_batch and number == self._late_batch[0] and fingerprint([batch]) != self._late_batch[1]:
                    warn(
                        f"this resume is not exact: the stream keeps what it drew over {_FETCHES_OF_A_STREAM:,} "
                        "batches ago from a generator that the steps draw from too. Give it a generator of its own."
                    )
                yield batch

        replayed.replay(again(), start, done=0)
        return source

    def _noting_fetch(self, source: Iterator[Any], start: int, is_stream: bool) -> Callable[[], Any]:
        most, numbers = _FETCHES_OF_A_STREAM if is_stream else _FETCHES_AHEAD, itertools.count(start)
        after: dict[str, bytes] = {}
        left_by_steps: dict[str, Any] = {}
        is_drawing = False

        def fetch() -> Any:
            nonlocal after, is_drawing
            number = next(numbers)
            # Samples that are loaded by index all draw alike, and a look takes a hundredth of a small step.
            if not (is_stream or is_drawing or number - start < _FIRST_WATCHED or number % _CHECKED_EVERY == 0):
                after = {}
                return next(source)
            before = generator_marks()
            if before != after:
                left_by_steps.update(generator_states([name for name in before if before[name] != after.get(name)]))
            batch, after = next(source), generator_marks()
            is_drawing = is_drawing or (number > 0 and before != after)
            for name in [name for name in left_by_steps if before[name] != after[name]]:
                noted = self._before_fetches.setdefault(name, collections.deque())
                noted.append((number, msgpack.packb(write_state(left_by_steps.pop(name)))))
                if len(noted) > most:
                    noted.popleft()
                    self._has_forgotten = True
            return batch

        return fetch
