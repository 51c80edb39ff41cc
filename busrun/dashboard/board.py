"""All that the dashboard knows of a bus. Nothing here touches a socket, a clock or a terminal."""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from busrun.console import text
from busrun.console.merging import Merger
from busrun.dashboard.curves import Curves
from busrun.protocol.events import BranchEvent, CommandEvent, Event, RecordsEvent, RowGroupEvent, StateEvent
from busrun.protocol.lifecycle import LIVE
from busrun.protocol.names import matches
from busrun.protocol.ranks import by_worker, summary
from busrun.protocol.records import Record
from busrun.protocol.snapshot import TIMELESS, Snapshot

MARKED = ("interrupt", "abort", "rollback", "recover", "skip", "set")
MOST_LOG_LINES = 500
_MOST_MARKS = 50


class Mark(NamedTuple):
    command: str
    step: int


class Board:
    def __init__(self, each_rank: bool = False) -> None:
        self.curves = Curves()
        self.marks: dict[str, collections.deque[Mark]] = {}
        self.unread: collections.deque[tuple[str, str | None]] = collections.deque(maxlen=MOST_LOG_LINES)
        """Lines for the log, each with the state or the fate that it tells of."""
        self.branches = 0
        self.each_rank = each_rank
        self._merger = Merger()
        self._polled: dict[tuple[str, int], Snapshot] = {}
        self._since_poll: dict[tuple[str, int], Snapshot] = {}
        self._logged_states: dict[str, str] = {}

    def take_events(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, RecordsEvent | RowGroupEvent):
                self.curves.add(event)
                continue
            if isinstance(event, BranchEvent):
                self.curves.branch(event)
                self.branches += 1
                if not event.ancestors:
                    # It has started over.
                    self.marks.pop(event.worker, None)
            elif isinstance(event, StateEvent):
                self._since_poll[event.worker, event.snapshot.rank] = event.snapshot
            elif event.command in MARKED and event.fate == "applied":
                marks = self.marks.setdefault(event.worker, collections.deque(maxlen=_MOST_MARKS))
                marks.append(Mark(event.command, event.snapshot.step))
            for news in [event] if self.each_rank else self._merger([event]):
                assert not isinstance(news, Record)
                self._log(news)

    def take_status(self, snapshots: Sequence[Snapshot]) -> None:
        self._polled, self._since_poll = {(each.worker, each.rank): each for each in snapshots}, {}

    def rows(self, is_connected: bool) -> list[Snapshot]:
        """With no coordinator to ask, the journal has the last word."""
        known = self._polled if is_connected else self._polled | self._since_poll
        snapshots = [known[key] for key in sorted(known)]
        shown = snapshots if self.each_rank else [_with_all_memory(ranks) for ranks in by_worker(snapshots)]
        shown.sort(key=lambda each: each.role != "trainer")
        return shown if is_connected else [each.replace(**TIMELESS) for each in shown]

    def family(self, worker: str) -> list[str]:
        """A trainer and its evaluators, which count in the same steps."""
        follows = {each.worker: each.follows for each in (self._since_poll | self._polled).values()}
        trainer = follows.get(worker) or worker
        return [trainer, *sorted(name for name, followed in follows.items() if followed == trainer)]

    def choose_curves(self, worker: str, metrics: Sequence[str] | None) -> list[tuple[str, str]]:
        """`metrics` are names or globs. With None, each worker shows its loss, or else its first metric."""
        chosen, family, known = [], self.family(worker), self._since_poll | self._polled
        # First, so that a fork is drawn over its source.
        source = [parent.source] if (own := known.get((family[0], 0))) and (parent := own.parent) else []
        for name in (*source, *family):
            keys = self.curves.keys(name)
            if metrics is None:
                keys = sorted(keys, key=lambda key: (key != "loss", "loss" not in key))[:1]
            chosen += [(name, key) for key in keys if metrics is None or key in metrics or matches(key, metrics)]
        return chosen

    def counterparts(self, chosen: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
        """Of another run's curves: those of the same worker, or else of the first here that has that metric."""
        names, found = sorted({name for name, _ in self._since_poll | self._polled}), []
        for worker, key in chosen:
            having = [name for name in (worker, *names) if key in self.curves.keys(name)]
            found += [(name, key) for name in having[:1]]
        return list(dict.fromkeys(found))

    def has_ended(self) -> bool:
        known = (self._polled | self._since_poll).values()
        return bool(known) and not any(each.state in LIVE for each in known)

    def _log(self, news: StateEvent | CommandEvent | BranchEvent) -> None:
        kind: str | None = news.fate if isinstance(news, CommandEvent) else None
        if isinstance(news, StateEvent):
            is_routine = text.is_in_routine(news.snapshot)
            kind = "running" if is_routine else news.snapshot.state
            before, self._logged_states[news.worker] = self._logged_states.get(news.worker), kind
            if is_routine and before == "running":
                return
        if line := text.event_line(news, self.each_rank):
            self.unread.append((line, kind))


def _with_all_memory(ranks: Sequence[Snapshot]) -> Snapshot:
    if len(ranks) == 1:
        return ranks[0]
    totals = {key: sum(getattr(each, key) or 0 for each in ranks) or None for key in ("memory", "gpu_memory")}
    return summary(ranks).replace(**totals)
