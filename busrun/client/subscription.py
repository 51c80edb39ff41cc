"""Reading a bus's events: each one once and in order, however late or slow the reader is."""

from collections.abc import Iterator, Sequence

from busrun.client.session import Deadline, Session
from busrun.protocol.events import Event, parse_events
from busrun.protocol.messages import Read
from busrun.transport.channel import Broken


class Subscription:
    def __init__(self, session: Session, target: list[str], kinds: Sequence[str], cursor: int = 0) -> None:
        self._session = session
        self._target = target
        self._kinds = list(kinds)
        self._cursor = cursor

    def catch_up(self, deadline: Deadline) -> Iterator[Event]:
        """The events up to the newest one at the time of the call."""
        end = None
        while end is None or self._cursor < end:
            reply = self._session.ask(self._request(follow=False), deadline)
            end = min(end or reply.newest, reply.newest)
            self._cursor = reply.cursor
            yield from parse_events(reply.events)

    def follow(self) -> Iterator[list[Event]]:
        """The events from the cursor on, a page at a time. It outlasts coordinators, and ends when the work is over."""
        with self._session.channel() as channel:
            channel.connect()
            while True:
                try:
                    reply = channel.ask(self._request(follow=True), self._session.hear)
                except Broken:
                    self._session.tell("cut off from the coordinator; waiting for it to come back")
                    channel.connect(patience=float("inf"))
                    self._session.tell("connected again")
                    continue
                self._cursor = reply.cursor
                yield parse_events(reply.events)
                if reply.closed:
                    return

    def _request(self, follow: bool) -> Read:
        return Read(after=self._cursor, target=self._target, kinds=self._kinds, follow=follow)
