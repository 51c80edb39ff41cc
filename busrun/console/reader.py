"""A bus's events and last snapshots: from its coordinator or, if that is down, from its directory."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Self

from busrun.client.session import Deadline, Session
from busrun.client.subscription import Subscription, describe_loss
from busrun.protocol.errors import BusrunError
from busrun.protocol.events import KINDS, Event, RecordsEvent, parse_events
from busrun.protocol.messages import Read, Status
from busrun.protocol.names import check_known
from busrun.protocol.snapshot import Snapshot
from busrun.transport.directory import BusDirectory, BusLocation


class BusReader:
    def __init__(
        self, bus: BusLocation, tell: Callable[[str], None], warn: Callable[[str], None] | None = None
    ) -> None:
        """`tell` hears what a request waits for, and `warn` what the history lacks."""
        self.session = Session(bus, tell)
        self.offline = bus.directory if bus.directory and _has_only_journal(bus.directory) else None
        """The directory, for as long as that is what it reads."""
        self._warn = warn or tell
        self._cursor = 0
        self._spilled: set[bytes] = set()
        self._subscription: Subscription | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.session.close()

    def snapshots(self) -> list[Snapshot]:
        """Rank 0's, of all workers."""
        if self.offline:
            return _stored_snapshots(self.offline)
        return [each for each in self.session.ask(Status(target=["*"]), Deadline(None)).snapshots if each.rank == 0]

    def past(self, target: list[str], kinds: Sequence[str]) -> Iterator[Event]:
        if problem := check_known(target, [each.worker for each in self.snapshots()]):
            raise BusrunError(problem)
        if self.offline:
            return itertools.chain.from_iterable(self._stored_pages(self.offline, target, kinds))
        return Subscription(self.session, target, kinds, warn=self._warn).catch_up(Deadline(None))

    def follow(self, target: list[str]) -> Iterator[list[Event]]:
        """All events, a page at a time: the stored ones, and then live ones. A second call goes on from the first."""
        if self.offline:
            yield from self._stored_pages(self.offline, target, KINDS)
            self.offline = None
        if self._subscription is None:
            self._subscription = Subscription(self.session, target, KINDS, self._cursor, self._spilled, self._warn)
        yield from self._subscription.follow()

    def _stored_pages(self, directory: BusDirectory, target: list[str], kinds: Sequence[str]) -> Iterator[list[Event]]:
        """The journal's, and then those that workers have spilled."""
        from busrun.coordinator.journal import Journal, choice_of
        from busrun.coordinator.spilled import read_spilled

        request, newest, lost = Read(target=target, kinds=list(kinds)), 1, 0
        with contextlib.closing(Journal(directory, writable=False)) as journal:
            while self._cursor < newest:
                page, self._cursor, newest, missing = journal.read(request.model_copy(update={"after": self._cursor}))
                lost += missing
                yield parse_events(page)
            is_wanted = choice_of(request)
            for spilled in read_spilled(directory):
                lost += spilled.damage is not None
                news = [each.event for each in spilled.events if not journal.has(each.once)]
                events = [each for each in news if is_wanted(each.kind, each.worker)]
                self._spilled.update(each.rows for each in events if isinstance(each, RecordsEvent))
                yield events
        if lost:
            self._warn(describe_loss(lost))


def _has_only_journal(directory: BusDirectory) -> bool:
    has_history = any(each.exists() for each in (directory.journal, directory.journal_length, directory.spill))
    return has_history and not directory.has_coordinator()


def _stored_snapshots(directory: BusDirectory) -> list[Snapshot]:
    from busrun.coordinator.journal import Journal
    from busrun.coordinator.spilled import read_spilled

    with contextlib.closing(Journal(directory, writable=False)) as journal:
        members = journal.memory().get("member", {})
    snapshots = {each.member.snapshot.worker: each.member.snapshot for each in read_spilled(directory) if each.member}
    snapshots |= {name: Snapshot.model_validate(each["snapshot"]) for name, each in members.items()}
    return [snapshots[name] for name in sorted(snapshots)]
