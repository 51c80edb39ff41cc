"""The lines of `busrun monitor`."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from busrun.console import json_lines, text
from busrun.console.merging import Merger, unmerged
from busrun.protocol.events import CommandEvent, Event, RecordsEvent, StateEvent
from busrun.protocol.names import matches
from busrun.protocol.records import Record

_READABLE_SECONDS = 1.0


def with_metrics(records: Iterable[Record], metrics: Sequence[str]) -> Iterator[Record]:
    """Only the values whose keys are among these names or globs. With none given, all are."""
    if not metrics:
        yield from records
        return
    for record in records:
        if values := {key: value for key, value in record.values.items() if key in metrics or matches(key, metrics)}:
            yield dataclasses.replace(record, values=values)


class Json:
    def __init__(self, metrics: Sequence[str]) -> None:
        self._metrics = metrics

    def __call__(self, events: Iterable[Event]) -> Iterator[str]:
        for event in events:
            if isinstance(event, RecordsEvent):
                records = with_metrics(event.records(), self._metrics)
                yield from (json_lines.record_json(record, kind="record") for record in records)
            elif isinstance(event, StateEvent | CommandEvent):
                yield json_lines.event_json(event)


class Readable:
    """When `thinned`, a worker's metric is shown about once a second, and just before anything that happens to it."""

    def __init__(self, thinned: bool, each_rank: bool, metrics: Sequence[str] = ()) -> None:
        self._metrics = metrics
        self._gap = _READABLE_SECONDS if thinned else -float("inf")
        self._each_rank = each_rank
        self._news = unmerged if each_rank else Merger()
        self._shown_at: dict[tuple[str, int, str], float] = {}
        self._skipped: dict[str, Record] = {}

    def __call__(self, events: Iterable[Event]) -> Iterator[str]:
        for news in self._news(events):
            if isinstance(news, Record):
                due = filter(self._is_due, with_metrics([news], self._metrics))
                yield from (text.record_line(record, self._each_rank) for record in due)
            elif line := text.event_line(news, self._each_rank):
                if skipped := self._skipped.pop(news.worker, None):
                    yield text.record_line(skipped, self._each_rank)
                yield line

    def _is_due(self, record: Record) -> bool:
        keys = [(record.worker, record.rank, key) for key in record.values]
        if all(key in self._shown_at and record.time - self._shown_at[key] < self._gap for key in keys):
            self._skipped[record.worker] = record
            return False
        self._shown_at.update(dict.fromkeys(keys, record.time))
        self._skipped.pop(record.worker, None)
        return True
