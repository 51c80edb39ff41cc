"""A bus's events and last snapshots: from its coordinator or, if that is down, from its journal."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from busrun.client.session import Deadline, Session
from busrun.client.subscription import Subscription
from busrun.protocol.errors import BusrunError
from busrun.protocol.events import Event, parse_events
from busrun.protocol.messages import Status
from busrun.protocol.names import check_known
from busrun.protocol.snapshot import Snapshot
from busrun.transport.directory import BusDirectory, BusLocation


def has_only_journal(bus: BusLocation) -> bool:
    return bool(bus.directory and bus.directory.journal.exists() and not bus.directory.has_coordinator())


def read_journal(directory: BusDirectory, target: list[str], kinds: Sequence[str]) -> Iterator[tuple[list[Event], int]]:
    """Pages, each with the cursor after it."""
    from busrun.coordinator.journal import Journal

    with contextlib.closing(Journal(directory.journal, writable=False)) as journal:
        cursor, newest = 0, 1
        while cursor < newest:
            page, cursor, newest = journal.read(cursor, target, kinds)
            yield parse_events(page), cursor


def last_snapshots(bus: BusLocation, tell: Callable[[str], None]) -> list[Snapshot]:
    """Rank 0's, of all workers."""
    if bus.directory and has_only_journal(bus):
        from busrun.coordinator.journal import Journal

        with contextlib.closing(Journal(bus.directory.journal, writable=False)) as journal:
            members = journal.memory().get("member", {})
        return [Snapshot.model_validate(members[name]["snapshot"]) for name in sorted(members)]
    with contextlib.closing(Session(bus, tell)) as session:
        return [each for each in session.ask(Status(target=["*"]), Deadline(None)).snapshots if each.rank == 0]


def past_events(
    bus: BusLocation, target: list[str], kinds: Sequence[str], tell: Callable[[str], None]
) -> Iterator[Event]:
    if problem := check_known(target, [each.worker for each in last_snapshots(bus, tell)]):
        raise BusrunError(problem)
    if bus.directory and has_only_journal(bus):
        for page, _ in read_journal(bus.directory, target, kinds):
            yield from page
    else:
        with contextlib.closing(Session(bus, tell)) as session:
            yield from Subscription(session, target, kinds).catch_up(Deadline(None))
