"""The inner loop that every kind of worker runs: a safe point, then one step's batches."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any, Generic, TypeVar

from busrun.gate import NEVER
from busrun.protocol.errors import UsageError
from busrun.worker.loop.driver import Answer
from busrun.worker.loop.interface import before_step
from busrun.worker.safe_point import SafePoint

Item = TypeVar("Item", covariant=True)
_END, _UNKNOWN = object(), object()


class Batches(Generic[Item]):
    """An iterable of the script's, with its attributes. Its `len` is the whole one's, also when a part is done."""

    _start: Callable[[], Iterator[Item]]

    def __init__(self, wrapped: Any, start: Callable[[], Iterator[Item]]) -> None:
        vars(self).update(_wrapped=wrapped, _start=start)

    def __iter__(self) -> Iterator[Item]:
        # Held in no variable here, since a `break` shows only when it is freed.
        return self._start()

    def __len__(self) -> int:
        return len(self._wrapped)

    def __bool__(self) -> bool:
        return bool(self._wrapped)

    def __getattr__(self, name: str) -> Any:
        if name == "_wrapped" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._wrapped, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._wrapped, name, value)


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise UsageError(f"{name} takes a whole number, {least} or more, not {value!r}.")


def check_iterable(loader: object) -> None:
    if not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
        raise UsageError(f"batches() takes an iterable, not {loader!r}. For a loop with no loader, pass range(n).")


class Stepper:
    def __init__(self, point: SafePoint, files_by_step: bool, pass_counts: Callable[[], bool]) -> None:
        """`pass_counts` says whether a pass that was left with `break` is a step."""
        self.has_made_a_pass = False
        """In the last call of `run`, if that was cut short."""
        self.until = NEVER
        self.looks_ahead = True
        """Otherwise only `look_ahead` does, since a loader may draw from the same generators as the step."""
        self.has_skipped = False
        self._source: Iterator[Any] | None = None
        self._following: Any = _UNKNOWN
        self._point = point
        self._files_by_step = files_by_step
        self._pass_counts = pass_counts
        self._before_break: tuple[int, int] | None = None

    def run(
        self,
        batches: Iterator[Any],
        length: int | None,
        accumulate: int,
        after_skip: Callable[[int], None] | None = None,
    ) -> Generator[Any, None, bool]:
        """Returns True if the batches ran out, and False at step `until` or when the safe point wants the loop left."""
        point, files_by_step = self._point, self._files_by_step
        gate, progress, has_mail = point.worker.gate, point.worker.progress, point.worker.has_mail
        batch: Any = _END
        self.has_skipped, source = False, point.watched(batches)
        pass_over = functools.partial(self._pass_over, batches, accumulate, after_skip)
        try:
            while True:
                # Before the fetch, so that holding neither consumes nor loses a batch.
                if gate.attention or has_mail[0] or progress.step >= gate.next_stop:
                    # After the last step there is nothing to skip.
                    answer = before_step(point, pass_over if progress.step < self.until else None)
                    if answer is Answer.PARK:
                        yield from point.park()
                        continue
                    if answer is not Answer.GO_ON:
                        return answer is Answer.RAN_OUT
                    source = point.watched(batches)
                if progress.step >= self.until:
                    return False
                batch = next(source, _END)
                if batch is _END:
                    return True
                if files_by_step:
                    progress.filing_step = progress.step + 1
                try:
                    if accumulate == 1:
                        yield batch
                        progress.batch += 1
                    else:
                        yield from self._window(batch, source, length, accumulate)
                except GeneratorExit:
                    self._note_break()
                    raise
                progress.step += 1
                # A held worker must not keep its last batch alive.
                batch = None
        finally:
            self.has_made_a_pass = batch is not _END
            progress.ends_step, self._source, self._following = True, None, _UNKNOWN
            if files_by_step:
                progress.filing_step = progress.step

    def confirm_break(self) -> None:
        self._before_break = None

    def undo_break(self) -> None:
        """A generator cannot tell `break` from an exception. The block's end can, and a failed pass is no step."""
        if self._before_break:
            progress = self._point.worker.progress
            progress.step, progress.batch = self._before_break

    def look_ahead(self) -> None:
        """Only that shows where a loader of unknown length ends. It never crosses a safe point."""
        progress = self._point.worker.progress
        if self._source is not None and self._following is _UNKNOWN and not progress.ends_step:
            self._following = next(self._source, _END)
            progress.ends_step = self._following is _END

    def _note_break(self) -> None:
        progress = self._point.worker.progress
        self._before_break = progress.step, progress.batch
        if self._pass_counts():
            progress.batch += 1
            progress.step += 1

    def _pass_over(
        self, batches: Iterator[Any], accumulate: int, after_skip: Callable[[int], None] | None
    ) -> tuple[int, bool]:
        count = sum(1 for _ in itertools.islice(self._point.watched(batches), accumulate))
        self.has_skipped |= count > 0
        if count and after_skip:
            after_skip(count)
        return count, count > 0

    def _window(self, batch: Any, source: Iterator[Any], length: int | None, accumulate: int) -> Iterator[Any]:
        progress = self._point.worker.progress
        self._source = source if length is None else None
        for number in itertools.count(1):
            progress.ends_step = number == accumulate or (length is not None and progress.batch + 1 >= length)
            if self.looks_ahead:
                self.look_ahead()
            yield batch
            progress.batch += 1
            batch, self._following = self._following, _UNKNOWN
            if progress.ends_step:
                return
            if (batch := next(source, _END) if batch is _UNKNOWN else batch) is _END:
                return
