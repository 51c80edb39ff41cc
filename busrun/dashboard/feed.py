"""The threads that keep a Board up to date, whether or not the coordinator is there."""

import threading
from collections.abc import Callable, Sequence

from busrun.client.session import Deadline
from busrun.dashboard.board import Board
from busrun.history.reader import BusReader
from busrun.protocol.errors import BusrunError, NoCoordinator
from busrun.protocol.events import Event
from busrun.protocol.messages import Columns, Status
from busrun.protocol.names import matches
from busrun.transport.directory import BusLocation

_POLL_SECONDS = 0.5


class Feed:
    def __init__(
        self,
        location: BusLocation,
        target: list[str],
        board: Board,
        also: Callable[[Sequence[Event]], None] | None = None,
    ) -> None:
        """`also` hears every event, on another thread."""
        self.location = location
        self.lock = threading.Lock()
        """Held to touch the board."""
        self.is_connected = False
        self.is_over = False
        """The `busrun run` that hosted the bus has ended."""
        self.problem: str | None = None
        """One that waiting will not mend, such as a wrong key."""
        self.loss: str | None = None
        """What damage has taken from the history, until that has been shown."""
        self.failure: Exception | None = None
        self._reader = BusReader(location, lambda _: None, self._note_loss)
        self._events = self._reader.events(target, columns=None if also else Columns())
        self._target, self.board, self._also = target, board, also
        self._closed = threading.Event()
        self._threads = [
            threading.Thread(target=self._guarded, args=(work,), daemon=True) for work in (self._read, self._poll)
        ]

    @property
    def is_loading(self) -> bool:
        return not self._events.has_caught_up

    def start(self) -> None:
        for thread in self._threads:
            if thread.ident is None:
                thread.start()

    def close(self) -> None:
        self._closed.set()
        self._reader.session.close()
        for thread in self._threads:
            if thread.is_alive():
                thread.join()

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self.failure = error

    def _read(self) -> None:
        while not self._closed.is_set():
            try:
                for page in self._events.follow():
                    if self._closed.is_set():
                        return
                    self.is_over = False
                    self._take(page)
                self.is_over = True
            except BusrunError:
                # What is wrong with a coordinator, the other thread says.
                if self._events.is_reading_directory:
                    raise
            self._closed.wait(_POLL_SECONDS)

    def _note_loss(self, text: str) -> None:
        self.loss = text

    def _take(self, page: Sequence[Event]) -> None:
        with self.lock:
            self.board.take_events(page)
        if self._also:
            self._also(page)

    def _poll(self) -> None:
        while not self._closed.is_set():
            try:
                snapshots = self._reader.session.ask(Status(target=["*"]), Deadline(2.0)).snapshots
            except BusrunError as error:
                self.is_connected, self.problem = False, None if isinstance(error, NoCoordinator) else str(error)
            else:
                with self.lock:
                    self.board.take_status([each for each in snapshots if matches(each.worker, self._target)])
                self.is_connected, self.problem = True, None
            self._closed.wait(_POLL_SECONDS)
