"""Reading a bus's events: each one once and in order, however late or slow the reader is."""

from collections.abc import Callable, Container, Iterator

from busrun.client.session import Deadline, Session
from busrun.protocol.events import Event, RecordsEvent, parse_events
from busrun.protocol.messages import Read, Reply
from busrun.protocol.names import new_id
from busrun.transport.channel import Broken


def describe_loss(missing: int) -> str:
    return (
        f"the history is incomplete: at least {missing} of the journal's events were lost to damage. "
        "Each was a batch of records, a change of state or a command."
    )


class Subscription:
    def __init__(
        self, session: Session, request: Read, seen: Container[bytes] = (), warn: Callable[[str], None] | None = None
    ) -> None:
        """`seen` has the rows that were read before the journal had them. `warn` hears what the history lacks."""
        self.has_caught_up = False
        self._session = session
        self._first = request
        self.cursor = request.after
        self._seen = seen
        self._warn = warn or session.tell

    def catch_up(self, deadline: Deadline) -> Iterator[Event]:
        """The events up to the newest one at the time of the call."""
        end, missing = None, 0
        while end is None or self.cursor < end:
            reply = self._session.ask(self._request(follow=False), deadline, lambda each: self._warn(each.text))
            end, missing = min(end or reply.newest, reply.newest), missing + reply.missing
            yield from self._take(reply)
        if missing:
            self._warn(describe_loss(missing))

    def follow(self, as_batches: bool = False) -> Iterator[list[Event]]:
        """The events from the cursor on, a page at a time. It outlasts coordinators, and ends when the work is over."""
        with self._session.channel() as channel:
            channel.connect()
            while True:
                try:
                    reply = channel.ask(self._request(True, as_batches), self._session.hear)
                except Broken:
                    self._session.tell("cut off from the coordinator; waiting for it to come back")
                    channel.connect(patience=float("inf"))
                    self._session.tell("connected again")
                    continue
                if reply.missing:
                    self._warn(describe_loss(reply.missing))
                yield self._take(reply)
                if reply.closed:
                    return

    def _take(self, reply: Reply) -> list[Event]:
        self.has_caught_up |= reply.cursor == reply.newest
        self.cursor, events = reply.cursor, parse_events(reply.events)
        return [
            each for each in events if not (self._seen and isinstance(each, RecordsEvent) and each.rows in self._seen)
        ]

    def _request(self, follow: bool, as_batches: bool = False) -> Read:
        columns = None if as_batches else self._first.columns
        return self._first.replace(id=new_id(), after=self.cursor, follow=follow, columns=columns)
