"""A bus's events and last snapshots: from its coordinator or, if that is down, from its directory."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from busrun.client.session import Deadline, Session
from busrun.client.subscription import Subscription, describe_loss
from busrun.protocol.errors import BusrunError
from busrun.protocol.events import Event, RecordsEvent, parse_events
from busrun.protocol.messages import Read, Status
from busrun.protocol.names import check_known
from busrun.protocol.snapshot import Snapshot
from busrun.transport.directory import BusDirectory, BusLocation


def has_only_journal(bus: BusLocation) -> bool:
    if (directory := bus.directory) is None:
        return False
    has_history = any(each.exists() for each in (directory.journal, directory.journal_length, directory.spill))
    return has_history and not directory.has_coordinator()


class StoredEvents:
    """The journal's, and then those that workers have spilled."""

    def __init__(self, bus: BusLocation, target: list[str], kinds: Sequence[str], tell: Callable[[str], None]) -> None:
        self._bus, self._target, self._kinds, self._tell = bus, target, list(kinds), tell
        self._cursor = 0
        self._spilled: set[bytes] = set()

    def pages(self) -> Iterator[list[Event]]:
        """None if the coordinator is there."""
        if self._bus.directory and has_only_journal(self._bus):
            yield from self._read(self._bus.directory)

    def subscribe(self, session: Session) -> Subscription:
        """To what has not been read yet."""
        return Subscription(session, self._target, self._kinds, self._cursor, self._spilled, self._tell)

    def _read(self, directory: BusDirectory) -> Iterator[list[Event]]:
        from busrun.coordinator.journal import Journal, choice_of
        from busrun.coordinator.spilled import read_spilled

        request, newest, lost = Read(target=self._target, kinds=self._kinds), 1, 0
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
            self._tell(describe_loss(lost))


def last_snapshots(bus: BusLocation, tell: Callable[[str], None]) -> list[Snapshot]:
    """Rank 0's, of all workers."""
    if bus.directory and has_only_journal(bus):
        from busrun.coordinator.journal import Journal
        from busrun.coordinator.spilled import read_spilled

        with contextlib.closing(Journal(bus.directory, writable=False)) as journal:
            members = journal.memory().get("member", {})
        spilled = (each.member.snapshot for each in read_spilled(bus.directory) if each.member)
        snapshots = {each.worker: each for each in spilled}
        snapshots |= {name: Snapshot.model_validate(each["snapshot"]) for name, each in members.items()}
        return [snapshots[name] for name in sorted(snapshots)]
    with contextlib.closing(Session(bus, tell)) as session:
        return [each for each in session.ask(Status(target=["*"]), Deadline(None)).snapshots if each.rank == 0]


def past_events(
    bus: BusLocation, target: list[str], kinds: Sequence[str], tell: Callable[[str], None]
) -> Iterator[Event]:
    if problem := check_known(target, [each.worker for each in last_snapshots(bus, tell)]):
        raise BusrunError(problem)
    stored = StoredEvents(bus, target, kinds, tell)
    if has_only_journal(bus):
        for page in stored.pages():
            yield from page
    else:
        with contextlib.closing(Session(bus, tell)) as session:
            yield from stored.subscribe(session).catch_up(Deadline(None))
