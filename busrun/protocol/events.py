"""What the journal keeps and the subscriber channel publishes, and how history is read from it."""

import math
from collections.abc import Iterator
from typing import Any, Literal, get_args

from busrun.protocol.lifecycle import Fate
from busrun.protocol.model import Invalid, JsonTable, Model, defaults_of
from busrun.protocol.records import Id, Mark, Record, unpack_rows
from busrun.protocol.snapshot import Snapshot


class _Event(Model, kw_only=True):
    seq: int = 0
    """The place in the journal, from 1. The journal assigns it."""
    time: float
    worker: str


class RecordsEvent(_Event, kw_only=True):
    kind: Literal["records"] = "records"
    rank: int
    basis: Mark | None
    """Where in a trainer's history these records belong. None for records that no abort can undo."""
    rows: bytes

    def records(self) -> Iterator[Record]:
        return (Record(self.worker, self.rank, *row) for row in unpack_rows(self.rows))


class RowGroupEvent(Model, kw_only=True):
    """Consecutive batches of one rank's records, as columns. `row_groups.py` makes and reads it."""

    kind: Literal["row_group"] = "row_group"
    seq: int
    """Of the first."""
    worker: str
    rank: int
    branch: Id | None
    """Of their bases."""
    first_step: int
    last_step: int
    keys: list[str]
    head: bytes
    columns: dict[str, bytes]
    """Only those that were asked for."""


class StateEvent(_Event, kw_only=True):
    kind: Literal["state"] = "state"
    snapshot: Snapshot


class CommandEvent(_Event, kw_only=True):
    kind: Literal["command"] = "command"
    command: str
    args: JsonTable
    by: str
    fate: Fate
    message: str | None
    snapshot: Snapshot


class BranchEvent(_Event, kw_only=True):
    kind: Literal["branch"] = "branch"
    branch: Id
    ancestors: list[Mark]


Event = RecordsEvent | RowGroupEvent | StateEvent | CommandEvent | BranchEvent
KINDS = ("records", "state", "command", "branch")
_BY_KIND: dict[str, type[Event]] = {defaults_of(each)["kind"]: each for each in get_args(Event)}


def parse_events(events: list[dict[str, Any]]) -> list[Event]:
    if not all(isinstance(each, dict) and str(each.get("kind")) in _BY_KIND for each in events):
        raise Invalid(f"an event's kind must be one of {', '.join(_BY_KIND)}")
    return [_BY_KIND[each["kind"]].parse(each) for each in events]


class Lineages:
    """Which records are current. No worker's word adds to another's history, or takes from it."""

    def __init__(self) -> None:
        self._last_marks: dict[str, dict[str, float]] = {}
        """By worker: the branches that count, each with its last mark that does."""
        self._named: set[tuple[str, str]] = set()
        """Each worker with each branch that has been in its lineage. A fork has some of its source's."""
        self._owners: dict[str, str] = {}
        """By branch: the first worker to name it. Until then, nobody else could know its id."""

    def add(self, event: BranchEvent) -> None:
        marks = self._last_marks[event.worker] = {**dict(event.ancestors), event.branch: math.inf}
        for branch in marks:
            self._owners.setdefault(branch, event.worker)
            self._named.add((event.worker, branch))

    def last_mark(self, worker: str, branch: str) -> float:
        """Of that worker's records. An evaluator's go by the lineage of the trainer whose branch it is."""
        if branch not in self._owners and worker not in self._last_marks:
            # Damage has taken the event that opened it, and nothing says that it was abandoned.
            return math.inf
        judge = worker if (worker, branch) in self._named else self._owners.get(branch, "")
        return self._last_marks.get(judge, {}).get(branch, -1)
