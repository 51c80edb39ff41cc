"""The lines of `busrun monitor`."""

from collections.abc import Iterable, Iterator

from busrun.console import json_lines, text
from busrun.console.merging import Merger, unmerged
from busrun.protocol.events import BranchEvent, Event, RecordsEvent
from busrun.protocol.records import Record

_READABLE_SECONDS = 1.0


def as_json(events: Iterable[Event]) -> Iterator[str]:
    for event in events:
        if isinstance(event, RecordsEvent):
            yield from (json_lines.record_json(record, kind="record") for record in event.records())
        elif not isinstance(event, BranchEvent):
            yield json_lines.event_json(event)


class Readable:
    """When `thinned`, a worker's metric is shown about once a second, and just before anything that happens to it."""

    def __init__(self, thinned: bool, each_rank: bool) -> None:
        self._gap = _READABLE_SECONDS if thinned else -float("inf")
        self._each_rank = each_rank
        self._news = unmerged if each_rank else Merger()
        self._shown_at: dict[tuple[str, int, str], float] = {}
        self._skipped: dict[str, Record] = {}

    def __call__(self, events: Iterable[Event]) -> Iterator[str]:
        for news in self._news(events):
            if isinstance(news, Record):
                if self._is_due(news):
                    yield text.record_line(news, self._each_rank)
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
