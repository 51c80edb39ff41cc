"""A bus's events and last snapshots: from its coordinator or, if that is down, from its directory."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Self

from busrun.client.session import Deadline, Session
from busrun.client.subscription import Subscription, describe_loss
from busrun.protocol.errors import BusrunError, NoCoordinator, UsageError
from busrun.protocol.events import KINDS, Event, RecordsEvent, parse_events
from busrun.protocol.inputs import parse_input
from busrun.protocol.lifecycle import LIVE
from busrun.protocol.messages import Columns, Ping, Read, Status
from busrun.protocol.model import Invalid
from busrun.protocol.names import check_known, matches
from busrun.protocol.snapshot import Snapshot
from busrun.transport.directory import BusDirectory, BusLocation

if TYPE_CHECKING:
    from busrun.history.table import History


class BusReader:
    def __init__(
        self, bus: BusLocation, tell: Callable[[str], None], warn: Callable[[str], None] | None = None
    ) -> None:
        """`tell` hears what a request waits for, and `warn` what the history lacks."""
        self.session = Session(bus, tell)
        self.warn = warn or tell

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.session.close()

    def offline(self) -> BusDirectory | None:
        """The directory, if it has a history and no coordinator at present."""
        self.session.check_open()
        if (directory := self.session.bus.directory) is None or self.session.is_connected():
            return None
        has_history = any(each.exists() for each in (directory.journal, directory.journal_length, directory.spill))
        return directory if has_history and not directory.has_coordinator() else None

    def snapshots(self) -> list[Snapshot]:
        """The last that rank 0 has said, of all workers. It waits for no coordinator if it can do without."""
        directory = self.offline()
        known = (
            _last_words(directory) if directory else self.session.ask(Status(target=["*"]), Deadline(None)).snapshots
        )
        return [each for each in known if each.rank == 0]

    def status(self, target: list[str], deadline: Deadline) -> list[Snapshot]:
        """Where all ranks stand. Of a worker that trains on, only a coordinator can tell that."""
        directory = self.offline()
        known = _last_words(directory) if directory else []
        if not (directory and known) or any(each.state in LIVE for each in known):
            try:
                return self.session.ask(Status(target=target), deadline).snapshots
            except NoCoordinator:
                from busrun.history.stored import given_up, is_at_work_here

                if not (directory := self.offline()) or not (known := _last_words(directory)):
                    raise
                if any(is_at_work_here(each, directory) for each in known):
                    raise
                known = list(map(given_up, known))
        _check_known(target, known)
        return [each for each in known if matches(each.worker, target)]

    def standing(self, target: list[str]) -> list[Snapshot]:
        """As `status`, but at once. With no coordinator, a worker that trains on here stands where it was last seen."""
        if (directory := self.offline()) is None:
            known = self.session.ask(Status(target=["*"]), Deadline(None)).snapshots
        else:
            from busrun.history.stored import given_up, is_at_work_here

            known = [each if is_at_work_here(each, directory) else given_up(each) for each in _last_words(directory)]
        return [each for each in known if matches(each.worker, target)]

    def is_over(self) -> bool:
        """Whether all its workers have ended, and no coordinator comes: one may have been started a moment ago."""
        if not (self.offline() and (known := self.snapshots()) and all(each.state not in LIVE for each in known)):
            return False
        with contextlib.suppress(NoCoordinator):
            self.session.ask(Ping(), Deadline(None))
        return self.offline() is not None

    def events(self, target: list[str], kinds: Sequence[str] = KINDS, columns: Columns | None = None) -> "Events":
        return Events(self, Read(target=target, kinds=list(kinds), columns=columns), self.warn)

    def check_known(self, target: list[str]) -> None:
        _check_known(target, self.snapshots())

    def past(self, target: list[str], kinds: Sequence[str]) -> Iterator[Event]:
        self.check_known(target)
        return self.events(target, kinds).past(Deadline(None))

    def history(self, target: list[str], wanted: Columns, deadline: Deadline) -> "History":
        if directory := self.offline():
            _check_known(target, _last_words(directory))
        else:
            self.session.ask(Status(target=target), deadline)  # Refuses a misspelt name.
        return self.history_so_far(target, wanted, deadline)[0]

    def history_so_far(self, target: list[str], wanted: Columns, deadline: Deadline) -> tuple["History", "Events"]:
        """With the way to go on from there. A worker that has yet to join is no mistake here."""
        from busrun.history.table import History

        events, history = self.events(target, ("records", "branch"), wanted), History(wanted)
        history.add(events.past(deadline))
        return history, events


class Events:
    """Each once and in order, whichever way it comes."""

    def __init__(self, reader: BusReader, request: Read, warn: Callable[[str], None]) -> None:
        self.is_reading_directory = False
        self._reader, self._request, self._warn = reader, request, warn
        self._has_read_directory = False
        self._cursor = 0
        self._spilled: set[bytes] = set()
        self._subscription: Subscription | None = None

    @property
    def has_caught_up(self) -> bool:
        return self._has_read_directory or bool(self._subscription and self._subscription.has_caught_up)

    def past(self, deadline: Deadline) -> Iterator[Event]:
        if directory := self._reader.offline():
            if self._subscription:
                self._cursor, self._subscription = self._subscription.cursor, None
            return itertools.chain.from_iterable(self._stored_pages(directory))
        return self._subscribed().catch_up(deadline)

    def follow(self, as_batches: bool = False) -> Iterator[list[Event]]:
        """A page at a time: the stored ones, and then live ones. A second call goes on from the first."""
        if not (self._subscription or self._has_read_directory) and (directory := self._reader.offline()):
            yield from self._stored_pages(directory)
        yield from self._subscribed().follow(as_batches)

    def _subscribed(self) -> Subscription:
        if self._subscription is None:
            request = self._request.replace(after=self._cursor)
            self._subscription = Subscription(self._reader.session, request, self._spilled, self._warn)
        return self._subscription

    def _stored_pages(self, directory: BusDirectory) -> Iterator[list[Event]]:
        """The journal's, and then those that workers have spilled."""
        from busrun.coordinator.journal import Journal
        from busrun.coordinator.pages import choice_of
        from busrun.coordinator.spilled import read_spilled

        self.is_reading_directory, lost, is_wanted = True, 0, choice_of(self._request)

        def journalled() -> Iterator[list[Event]]:
            nonlocal lost
            newest = self._cursor + 1
            while self._cursor < newest:
                request = self._request.replace(after=self._cursor)
                page, self._cursor, newest, missing = journal.read(request)
                lost += missing
                yield [each for each in parse_events(page) if getattr(each, "rows", None) not in self._spilled]

        with contextlib.closing(Journal(directory, writable=False)) as journal:
            yield from journalled()
            for spilled in read_spilled(directory):
                lost += spilled.damage is not None
                news = [each.event for each in spilled.events if not journal.has(each.once)]
                events = [each for each in news if is_wanted(each.kind, each.worker)]
                self._spilled.update(each.rows for each in events if isinstance(each, RecordsEvent))
                yield events
            # A coordinator that has just started may have moved some from there to here.
            yield from journalled()
        self.is_reading_directory, self._has_read_directory = False, True
        if lost:
            self._warn(describe_loss(lost))


def choose_columns(
    metrics: str | Iterable[str] | None, first_step: int | None = None, last_step: int | None = None
) -> Columns:
    names = [metrics] if isinstance(metrics, str) else list(metrics) if isinstance(metrics, Iterable) else metrics
    given = {"metrics": names, "first_step": first_step, "last_step": last_step}
    try:
        columns = parse_input(Columns, {key: value for key, value in given.items() if value is not None}, strict=False)
    except Invalid as error:
        raise UsageError(f"cannot choose those records. {error}.") from None
    if columns.first_step > columns.last_step:
        raise UsageError(f"the first step, {first_step}, is after the last, {last_step}.")
    return columns


def _last_words(directory: BusDirectory) -> list[Snapshot]:
    # Imported here: a command to a live bus has no use for SQLite.
    from busrun.history.stored import last_words

    return last_words(directory)


def _check_known(target: list[str], known: Sequence[Snapshot]) -> None:
    if problem := check_known(target, {each.worker for each in known}):
        raise BusrunError(problem)
