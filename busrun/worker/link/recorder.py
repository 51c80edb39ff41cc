"""A worker's records: taken from the loop at the cost of an append, and packed into batches off its path."""

import itertools
import math
import operator
import threading
from collections.abc import Callable, Iterator, Mapping
from time import time
from typing import Any

from torch import Tensor

from busrun.gate import Gate
from busrun.notices import warn
from busrun.protocol.messages import Branch, Records
from busrun.protocol.model import is_unicode
from busrun.protocol.names import new_id
from busrun.protocol.records import MOST_BATCH_BYTES, Mark, Row, lies_within, pack_rows
from busrun.protocol.regular_rows import packed_series
from busrun.protocol.snapshot import NotFinite
from busrun.state.progress import Progress
from busrun.worker.link.averages import Averages
from busrun.worker.link.values import Number, Share, has_arrived, to_number

MOST_KEY_LENGTH = 200
MOST_SHOWN_METRICS = 256
_ROWS_PER_BATCH = 2000


class Recorder:
    def __init__(
        self, progress: Progress, gate: Gate, deliver: Callable[[Records], None] | None, branches: bool
    ) -> None:
        """With no way to `deliver`, values are checked and dropped. Only a trainer's history has `branches`."""
        self.latest: dict[str, float] = {}
        self.muted = False
        """While code runs for the second time, or is about to be undone."""
        self.basis: Mark | None = None
        """Where in a trainer's history the records belong, unless this is that trainer's rank 0."""
        self._progress, self._gate = progress, gate
        self._deliver = deliver
        self._branches = branches
        self._logged: list[Any] = []
        """Four items for each `log`: the step, the time, the values, and whether all are floats. For a single float,
        the last two are its key and itself.

        Tuples that waited here would set off the garbage collector, which cost more than all the rest of a step.
        """
        self._append = self._logged.extend if deliver else len
        self._listeners: list[Callable[[list[Row]], None]] = []
        self._not_finite: tuple[str, int] | None = None
        self._lock = threading.Lock()
        self._averages = Averages()
        self._branch, self._mark = new_id(), 0
        self._ancestors: list[Mark] = []
        self.keys: set[str] = set()
        """All that have been logged."""
        self._warned: set[str] = set()
        self._watched_key: str | None = None
        self._watched: list[Number | Share] = []
        self._unreported: dict[str, float] = {}

    def log(self, values: dict[str, Any]) -> None:
        """Takes `values` over."""
        if len(values) == 1:
            # For one float, the loop below would be a tenth of an empty step.
            key, value = values.popitem()
            if type(value) is float and key in self.keys and not (self._watched_key or self.muted):
                append = self._append
                append((self._progress.filing_step, time(), key, value))
                return None
            values[key] = value
        for key in values:
            value = values[key]
            if key not in self.keys:
                return self._log_any(values)
            if type(value) is not float:
                # The usual loss. Each further call would cost a small step a few tenths of a percent.
                if not (type(value) is Tensor and value.is_cpu and not value.ndim):
                    return self._log_any(values)
                try:
                    values[key] = value = float(value.item())
                except (TypeError, RuntimeError):
                    return self._log_any(values)
        if self._watched_key or self.muted:
            return self._keep(values, True)
        if len(values) == 1:
            self._append((self._progress.filing_step, time(), key, value))
        else:
            self._append((self._progress.filing_step, time(), values, True))
        return None

    def _log_any(self, given: dict[Any, Any]) -> None:
        values = {}
        for key, value in (given if self.keys.issuperset(given) else self._usable(given)).items():
            try:
                values[key] = value if type(value) is float else to_number(value)
            except (TypeError, ValueError, OverflowError, RuntimeError) as error:
                self.warn_once(key, str(error))
        self._keep(values, {float}.issuperset(map(type, values.values())))

    def _keep(self, values: dict[str, Any], all_floats: bool) -> None:
        if not self.muted:
            if self._watched_key and self._watched_key in values:
                self._watched.append(values[self._watched_key])
                self._gate.knock()
            self._append((self._progress.filing_step, time(), values, all_floats))

    def mean(self, name: str, total: Any, count: Any) -> None:
        try:
            values = self._usable({name: Share(to_number(total), to_number(count))})
        except (ValueError, OverflowError, RuntimeError) as error:
            self.warn_once(name, str(error))
            return
        self._keep(values, False)

    def run_id(self) -> str:
        """The same through all restarts and ways back. Only rank 0 knows it."""
        return str(self.capture()["lineage"][0][0])

    def listen(self, listener: Callable[[list[Row]], None]) -> None:
        """It gets the rows as they are made, on whichever thread flushes, also with no way to deliver them."""
        self._listeners.append(listener)
        self._append = self._logged.extend

    def watch(self, key: str) -> None:
        """Each of its values asks for a safe point."""
        self._watched_key = key

    def watched_share(self) -> tuple[float, float] | None:
        """The total and the weight of the watched key's values."""
        if not self._watched:
            return None
        terms = [each if isinstance(each, Share) else Share(each, 1.0) for each in self._watched]
        return sum(float(each.total) for each in terms), sum(float(each.weight) for each in terms)

    def forget_watched(self) -> None:
        self._watched = []

    def take_shares(self) -> dict[str, tuple[float, float]]:
        """For an evaluator's rank, which hands its values to rank 0: each key's total and weight."""
        with self._lock:
            del self._logged[: self._average(0, len(self._logged), math.inf, wait=True)]
            return self._averages.shares()

    def take_delivered(self) -> dict[str, float]:
        """For an evaluator: the latest values among those that were delivered since the last call."""
        values, self._unreported = self._unreported, {}
        return values

    def flush(self, through: float, wait: bool) -> None:
        """Deliver the records of steps up to `through`. Values still on a GPU stay behind unless it may `wait`."""
        with self._lock:
            if not (self._logged or self._averages.has_rows):
                return
            # Counted first: the loop may log as fast as this takes.
            done, end = 0, len(self._logged)
            try:
                while True:
                    goal = min(done + 4 * _ROWS_PER_BATCH, end)
                    if goal < end and self._deliver_series(done, goal, through):
                        done = goal
                        continue
                    done = self._average(done, goal, through, wait)
                    is_last = done < goal or done == end
                    self._deliver_rows(self._averages.take_rows(with_open_step=is_last))
                    if is_last:
                        return
            finally:
                # Once, since it moves all that follow. It is one call into C, as the loop's `extend` is.
                del self._logged[:done]

    def _deliver_series(self, start: int, stop: int, through: float) -> bool:
        """With no object for any row, if each of these steps has logged one and the same key, and is over."""
        logged, key = self._logged, self._logged[start + 2]
        steps, times, keys, values = (logged[start + place : stop : 4] for place in range(4))
        if self._listeners or not self._deliver or type(key) is dict or keys.count(key) < len(keys):
            return False
        around = [self._averages.open_step, *steps, logged[stop]]
        if not (around[-1] <= through and all(map(operator.lt, around, around[1:])) and math.isfinite(sum(values))):
            return False
        if (packed := packed_series(key, steps, times, values)) is None:
            return False
        self._deliver_rows(self._averages.take_rows())
        self._note_latest([(steps[-1], times[-1], {key: values[-1]})])
        self._deliver_packed(packed)
        return True

    def _average(self, start: int, stop: int, through: float, wait: bool) -> int:
        """Returns how far it has come in the list. That is short of `stop` if values have to stay."""
        logged, most, count = self._logged, (stop - start) // 4, 0
        steps, times, thirds, fourths = (logged[start + place : stop : 4] for place in range(4))
        values = [each if type(each) is dict else {each: last} for each, last in zip(thirds, fourths, strict=True)]
        all_floats = [each is not False for each in fourths]
        if steps and steps[-1] <= through and all(all_floats) and all(map(operator.lt, steps, steps[1:])):
            self._averages.add_one_for_each_step(steps, times, values)
            count = most
        while count < most and steps[count] <= through:
            if not (all_floats[count] or wait or all(map(has_arrived, values[count].values()))):
                break
            self._averages.add(steps[count], times[count], values[count], all_floats[count])
            count += 1
        # So that they are freed while they are in the processor's cache.
        logged[start : start + 4 * count] = [None] * (4 * count)
        return start + 4 * count

    def _deliver_rows(self, rows: list[Row]) -> None:
        for listener in self._listeners if rows else ():
            listener(rows)
        if rows and self._deliver:
            self._note_latest(rows)
            for packed in _pack_within_limit(rows):
                self._deliver_packed(packed)

    def _note_latest(self, rows: list[Row]) -> None:
        latest = dict(self.latest)
        last_has_all = len(rows[-1][2]) == len(self.keys) and rows[-1][2].keys() <= latest.keys()
        for table in (latest,) if self._branches else (latest, self._unreported):
            for _, _, values in rows[-1:] if last_has_all else rows:
                table.update(values)
        self.latest = dict(list(latest.items())[:MOST_SHOWN_METRICS])
        self._not_finite = _not_finite_since(rows, self._not_finite, latest)

    def _deliver_packed(self, rows: bytes) -> None:
        assert self._deliver
        mark = self._next_mark()
        self._deliver(Records(mark=mark, basis=mark if self._branches else self.basis, rows=rows))

    def discard(self) -> None:
        """Forget what has not been delivered, and start the next average afresh."""
        with self._lock:
            self._logged.clear()
            self._watched = []
            self._averages = Averages()

    def not_finite(self) -> NotFinite | None:
        """A single step's may be a GradScaler's overflow."""
        fault = self._not_finite
        return NotFinite(metric=fault[0], since=fault[1]) if fault and self._progress.step >= fault[1] + 2 else None

    def mark(self) -> Mark:
        """A place in this branch's history, after all that has been delivered."""
        with self._lock:
            return self._next_mark()

    def lineage(self) -> Branch:
        return Branch(branch=self._branch, ancestors=self._ancestors)

    def includes(self, mark: Mark) -> bool:
        return lies_within(mark, self._branch, self._ancestors)

    def capture(self) -> dict[str, Any]:
        with self._lock:
            return {
                "lineage": [*map(tuple, self._ancestors), (self._branch, self._mark)],
                "not_finite": self._not_finite and list(self._not_finite),
                "open_step": self._averages.capture(),
                "latest": {str.__str__(key): value for key, value in self.latest.items()},
            }

    def branch_from(self, saved: Mapping[str, Any]) -> None:
        self.discard()
        with self._lock:
            self._branch, self._mark = new_id(), 0
            self._ancestors = [Mark(*each) for each in saved["lineage"]]
            self._averages.restore(saved["open_step"])
            self.latest = dict(saved["latest"])
            self._not_finite = (fault[0], fault[1]) if (fault := saved.get("not_finite")) else None

    def _next_mark(self) -> Mark:
        self._mark += 1
        return Mark(self._branch, self._mark)

    def _usable(self, values: dict[Any, Any]) -> dict[str, Any]:
        usable = {}
        for key, value in values.items():
            if isinstance(key, str) and len(key) <= MOST_KEY_LENGTH and is_unicode(key):
                usable[str.__str__(key)] = value
            else:
                self.warn_once(key, f"a metric's name is text of at most {MOST_KEY_LENGTH} characters")
        self.keys.update(usable)
        return usable

    def warn_once(self, key: object, cause: str) -> None:
        name = ascii(key)[:MOST_KEY_LENGTH]
        if name not in self._warned:
            self._warned.add(name)
            warn(f"cannot log {name}: {cause}. Such values are left out, and this is said only once.")


def _not_finite_since(
    rows: list[Row], before: tuple[str, int] | None, latest: Mapping[str, float]
) -> tuple[str, int] | None:
    """The loss's key, and the first step of the values at the end of its history that are not finite."""
    key = "loss" if "loss" in latest else next((each for each in latest if "loss" in each.lower()), None)
    if key is None or math.isfinite(latest[key]):
        return None
    steps = [(step, math.isfinite(values[key])) for step, _, values in reversed(rows) if key in values]
    bad = [step for step, _ in itertools.takewhile(lambda each: not each[1], steps)]
    return before if (before and len(bad) == len(steps)) or not bad else (str.__str__(key), bad[-1])


def _pack_within_limit(rows: list[Row]) -> Iterator[bytes]:
    packed = pack_rows(rows)
    if len(packed) <= MOST_BATCH_BYTES:
        yield packed
        return
    if len(rows) == 1:
        step, when, values = rows[0]
        rows = [(step, when, {key: value}) for key, value in values.items()]
    yield from _pack_within_limit(rows[: len(rows) // 2])
    yield from _pack_within_limit(rows[len(rows) // 2 :])
