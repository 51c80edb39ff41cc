"""From the events of a worker's ranks to those of the worker."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from busrun.protocol.events import BranchEvent, CommandEvent, Event, RecordsEvent, RowGroupEvent, StateEvent
from busrun.protocol.lifecycle import State
from busrun.protocol.ranks import averaged, summary
from busrun.protocol.records import Record
from busrun.protocol.snapshot import Snapshot

# Not every rank logs, and one that does sends its records more often than this.
_LATE_SECONDS = 1.0

News = Record | StateEvent | CommandEvent | BranchEvent


def unmerged(events: Iterable[Event]) -> Iterator[News]:
    for event in events:
        assert not isinstance(event, RowGroupEvent), "they come only to a reader that asks for columns"
        yield from event.records() if isinstance(event, RecordsEvent) else [event]


@dataclass
class _Worker:
    snapshots: dict[int, Snapshot] = field(default_factory=dict)
    shown: State | None = None
    size: int = 1
    steps: dict[int, dict[int, Record]] = field(default_factory=dict)
    """Records that wait for those of other ranks, by step and rank."""
    arrivals: dict[int, float] = field(default_factory=dict)


class Merger:
    def __init__(self) -> None:
        self._workers: dict[str, _Worker] = {}

    def __call__(self, events: Iterable[Event]) -> Iterator[News]:
        for event in events:
            worker = self._workers.setdefault(event.worker, _Worker())
            if isinstance(event, StateEvent):
                yield from self._take_state(worker, event)
            elif isinstance(event, RecordsEvent) and worker.size > 1:
                for record in event.records():
                    ranks = worker.steps.setdefault(record.step, {})
                    earlier = ranks[record.rank].values if record.rank in ranks else {}
                    ranks[record.rank] = Record(
                        record.worker, record.rank, record.step, record.time, earlier | record.values
                    )
                    worker.arrivals.setdefault(record.step, event.time)
                yield from self._release(worker, event.time - _LATE_SECONDS)
            else:
                yield from unmerged([event])

    def _take_state(self, worker: _Worker, event: StateEvent) -> Iterator[News]:
        snapshot = event.snapshot
        if snapshot.world_size == 1:
            worker.size, worker.snapshots = 1, {}
            yield event
            return
        # An evaluator's ranks publish as one.
        worker.size = snapshot.world_size if snapshot.role == "trainer" else 1
        worker.snapshots[snapshot.rank] = snapshot
        ranks = [each for each in worker.snapshots.values() if each.rank < snapshot.world_size]
        is_culprit = snapshot.state in ("lost", "failed") and snapshot.blames is None
        is_unanimous = [each.state for each in ranks] == [snapshot.state] * snapshot.world_size
        if is_culprit or (is_unanimous and snapshot.state != worker.shown):
            worker.shown = snapshot.state
            yield from self._release(worker, float("inf"))
            yield event.replace(snapshot=summary([snapshot] if is_culprit else ranks))

    def _release(self, worker: _Worker, before: float) -> Iterator[Record]:
        for step, ranks in list(worker.steps.items()):
            if len(ranks) < worker.size and worker.arrivals[step] >= before:
                return
            del worker.steps[step], worker.arrivals[step]
            first = next(iter(ranks.values()))
            yield Record(first.worker, 0, step, first.time, averaged(each.values for each in ranks.values()))
