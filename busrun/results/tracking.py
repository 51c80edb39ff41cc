"""Keeping a tracker's runs equal to a bus's history, however often that is asked for.

A tracker takes nothing back. So a ledger says how far each of its runs has come, with a checksum of that part. If the
history has changed there, as after a rollback, the run is marked as abandoned and another takes its place.
"""

import base64
import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import xxhash

from busrun.client.session import Deadline
from busrun.history.reader import BusReader
from busrun.history.table import History, Table
from busrun.protocol.errors import BusrunError
from busrun.protocol.lifecycle import FINISHED
from busrun.protocol.masking import masked
from busrun.protocol.messages import Columns
from busrun.protocol.model import Model
from busrun.protocol.names import measures_the_machine
from busrun.protocol.ranks import by_worker, summary
from busrun.protocol.records import Record
from busrun.protocol.snapshot import Snapshot
from busrun.run_folders.starts import Start, named_arguments, read_starts
from busrun.transport.credentials import ConnectionFile


class Ledger(Model):
    last_step: int = -1
    last_keys: str = ""
    """Those that it has of the last step, whose closing code may log more. Each is a short mark."""
    checksum: str = ""


class Subject(NamedTuple):
    """What one of a tracker's runs stands for."""

    key: str
    """The same each time, also for a copy of the bus."""
    name: str
    snapshot: Snapshot
    params: Mapping[str, object]
    start: Start | None
    last_time: float | None = None
    """Of its records."""


class Tracker(Protocol):
    def ledger(self, subject: Subject) -> Ledger: ...
    def abandon(self, subject: Subject) -> None: ...
    def send(self, subject: Subject, records: Iterator[Record], ledger: Ledger) -> None:
        """With the subject's params and state. `ledger` is the one that holds afterwards."""

    def close(self) -> None: ...


class Sync:
    def __init__(
        self, reader: BusReader, target: list[str], wanted: Columns, each_rank: bool, tracker: Tracker
    ) -> None:
        self._reader, self._target, self._each_rank, self._tracker = reader, target, each_rank, tracker
        self._events, self.history = reader.events(target, ("records", "branch"), wanted), History(wanted)
        self._last_wanted = wanted.last_step
        self._choice = json.dumps(wanted.non_defaults(without={"last_step"}), separators=(",", ":"))

    def __call__(self) -> int:
        """Send what is new. Returns how many steps that was."""
        # First, so that the history has all that an ended worker has logged.
        known = self._reader.standing(self._target)
        self.history.add(self._events.past(Deadline(None)))
        table, count = self.history.table(), 0
        for ranks in by_worker(known):
            own = table.of_worker(ranks[0].worker)
            for snapshot in ranks if self._each_rank else [summary(ranks)]:
                rows = _settled(own.of_rank(snapshot.rank) if self._each_rank else own, snapshot)
                count += self._sync(self._subject(snapshot), rows if self._each_rank else rows.over_ranks())
        return count

    def _sync(self, subject: Subject, table: Table) -> int:
        subject = subject._replace(last_time=float(table.times.max()) if len(table.times) else None)
        ledger, last_step = self._tracker.ledger(subject), int(table.steps[-1]) if len(table.steps) else -1
        # One that has not finished may be about to make the same steps again.
        is_behind = last_step < ledger.last_step and subject.snapshot.state not in FINISHED
        if is_behind or self._last_wanted < ledger.last_step:
            self._tracker.send(subject, iter(()), ledger)
            return 0
        if ledger.last_step >= 0 and ledger != ledger_of(table, ledger.last_step, ledger.last_keys):
            self._reader.warn(
                f"steps of {subject.name} that were sent have been discarded since, so it gets a new run."
            )
            self._tracker.abandon(subject)
            ledger = Ledger()
        news = _after(table, ledger)
        first = list(itertools.islice(news, 1))
        self._tracker.send(subject, itertools.chain(first, news), ledger_of(table, last_step))
        return int((table.steps >= first[0].step).sum()) if first else 0

    def _subject(self, snapshot: Snapshot) -> Subject:
        bus = self._reader.session.bus
        identity, starts = str(bus), read_starts(bus.directory, snapshot.worker) if bus.directory else []
        with contextlib.suppress(BusrunError):
            identity = ConnectionFile.read(bus.connection_file).identity
        name = f"{snapshot.worker}-rank{snapshot.rank}" if self._each_rank else snapshot.worker
        run = bus.directory.path.name if bus.directory else bus.connection_file.stem
        key = xxhash.xxh3_64_hexdigest(ascii((identity, name, self._choice)).encode())
        return Subject(key, f"{run}/{name}", snapshot, _params(snapshot, starts), starts[-1] if starts else None)


def ledger_of(table: Table, last_step: int, last_keys: str | None = None) -> Ledger:
    """Measures of the machine are no part of its checksum, since a step that is made again has others."""
    if last_step < 0:
        return Ledger()
    checksum, keys = xxhash.xxh3_64(), []
    for key, (rows, values) in sorted(table.columns.items()):
        steps = table.steps[rows]
        end = steps.searchsorted(last_step, "right" if last_keys is None or _mark(key) in last_keys else "left")
        keys += [_mark(key)] if end and steps[end - 1] == last_step else []
        if end and not measures_the_machine(key):
            checksum.update(key.encode() + steps[:end].tobytes() + values[:end].tobytes())
    return Ledger(last_step=last_step, last_keys="".join(keys), checksum=checksum.hexdigest())


def _mark(key: str) -> str:
    return f" {base64.b85encode(xxhash.xxh32_digest(key.encode())).decode()}"


def _after(table: Table, ledger: Ledger) -> Iterator[Record]:
    for record in table.where(table.steps >= ledger.last_step).records():
        for key in list(record.values) if record.step == ledger.last_step else ():
            if _mark(key) in ledger.last_keys:
                del record.values[key]
        if record.values:
            yield record


def _settled(table: Table, snapshot: Snapshot) -> Table:
    """Without the newest steps of a worker that runs, which may yet get other values or those of another rank."""
    if snapshot.state != "running" or not len(table.steps):
        return table
    ends = [table.steps[table.source_numbers == each].max() for each in np.unique(table.source_numbers)]
    return table.where(table.steps < min(ends))


def _params(snapshot: Snapshot, starts: Sequence[Start]) -> dict[str, object]:
    params: dict[str, object] = {}
    for start in starts[-1:]:
        params |= {f"args.{name.lstrip('-#')}": text or True for name, text in named_arguments(start.arguments).items()}
        params |= {name: text for name, text in start.settings.items() if not name.startswith("params[")}
    return params | dict(masked(snapshot.params))
