"""The thread that owns a worker's control connection, so that the training loop never touches the network."""

import collections
import threading
import time
from typing import Protocol

from busrun.notices import say
from busrun.protocol.errors import BusrunError, NoCoordinator, error_from_wire
from busrun.protocol.messages import Ack, Bye, Error, Hello, Message, Records, Reply, Take
from busrun.protocol.names import new_id
from busrun.transport.dialer import Dialer, Line, RefusalWatch
from busrun.transport.sockets import Doorbell
from busrun.worker.link.outbox import Outbox
from busrun.worker.link.spilling import Spiller
from busrun.worker.options import Options

REPORT_SECONDS = 0.25
_OFFLINE_REPORT_SECONDS = 5.0
_FIRST_CONTACT_SECONDS = 1.0
_ANSWER_SECONDS = 5.0
_RETURN_SECONDS = 2.0
_COMING_UP_SECONDS = 30.0
_TURN_SECONDS = 0.002
_MOST_ENCLOSED_BYTES = 64 * 1024


class Host(Protocol):
    """The worker, as its link sees it. All of this is called on the link's thread."""

    def hello(self) -> Hello: ...
    def tick(self) -> None: ...
    def report(self, only_if_changed: bool) -> None: ...
    def heard(self, message: Message) -> None: ...
    def cut_off(self) -> None: ...


class Link:
    _host: Host

    def __init__(self, options: Options, rank: int) -> None:
        assert options.bus
        self.outbox = Outbox()
        self._spiller = Spiller(self.outbox, options, rank, lambda: self._host.hello())
        self.joined = False
        self._bus, self._own_bus, self._made_at = options.bus, options.own_bus, time.monotonic()
        self._doorbell = Doorbell()
        self._dialer = Dialer(options.bus, self._doorbell)
        self.has_mail = self._dialer.woken
        self._perishable: collections.deque[Message] = collections.deque()
        self._hello_id: str | None = None
        self._hello_due: float | None = None
        self._refusal: BusrunError | None = None
        self._complaint: str | None = None
        self._last_joined = self._last_report = -float("inf")
        self._is_owed_a_turn = False
        self._started = False
        self._stopping = False
        self._turned = threading.Condition()
        self._thread = threading.Thread(target=self._serve, name="busrun-link", daemon=True)

    def start(self, host: Host) -> None:
        """Join the bus. Raises if that is refused; with no coordinator, goes on trying in the background."""
        self._host = host
        self._spiller.take_over()
        self._thread.start()
        began, watch = time.monotonic(), RefusalWatch()
        with self._turned:
            while not (self.joined or self._refusal or self._is_coming_up()):
                problem = self._dialer.problem
                watch.raise_if_lasting(self._dialer)
                patience = _ANSWER_SECONDS if self._dialer.reachable else _FIRST_CONTACT_SECONDS
                if not watch.is_refused and time.monotonic() - began > patience:
                    self._complain(f"{problem} This worker goes on, and joins when the coordinator is there.")
                    break
                self._turned.wait(0.05)
        if self._refusal:
            raise self._refusal
        self._started = True

    def post(self, message: Message) -> None:
        """Send once, if connected."""
        if self.joined or self._hello_id:
            self._perishable.append(message)
            self._is_owed_a_turn = True
            self.wake()

    def deliver(self, message: Message) -> None:
        """Send, in order, until the coordinator has answered."""
        self.outbox.add(message)
        self.wake()

    def give_turn(self) -> None:
        """Leave the GIL to the link's thread until it has read its mail and sent what was posted. Never for long."""
        with self._turned:
            self._turned.wait_for(lambda: not (self.has_mail[0] or self._is_owed_a_turn), _TURN_SECONDS)

    def is_expected_back(self) -> bool:
        """Whether it is worth waiting for the coordinator a little longer."""
        return self.joined or time.monotonic() - self._last_joined < _RETURN_SECONDS or self._is_coming_up()

    def drain(self, patience: float = _ANSWER_SECONDS) -> bool:
        """Wait for as long as the coordinator keeps taking what is left. True if it has taken all."""
        answered, since = self.outbox.answered, time.monotonic()
        with self._turned:
            while not self.outbox.is_empty():
                if self.outbox.answered != answered or (self._is_coming_up() and patience > 1):
                    answered, since = self.outbox.answered, time.monotonic()
                if time.monotonic() - since > patience or not (self.is_expected_back() and self._thread.is_alive()):
                    return False
                self._turned.wait(0.05)
        return True

    def say_goodbye(self, bye: Bye, patience: float = _ANSWER_SECONDS) -> None:
        self.deliver(bye)
        if not self.drain(patience) and self.joined:
            # A journal that cannot be written holds the outbox up, but must not hide how the run ended.
            with self._turned:
                self.post(bye)
                self._turned.wait(0.2)
        self._spiller.finish(None if self.outbox.is_empty() else bye.snapshot)

    def spill_late_records(self) -> None:
        """Those that were logged after the goodbye."""
        self._spiller.spill(everything=True)

    def stop(self) -> None:
        self._stopping = True
        self._doorbell.ring()
        if self._thread.is_alive():
            self._thread.join()
        self._doorbell.close()

    def _is_coming_up(self) -> bool:
        """The script's own coordinator, for which the first step does not wait."""
        is_early = time.monotonic() - self._made_at < _COMING_UP_SECONDS
        return is_early and not self.joined and bool(self._own_bus and self._own_bus.is_coming_up())

    def wake(self) -> None:
        if threading.current_thread() is not self._thread:
            self._doorbell.ring()

    def _serve(self) -> None:
        try:
            self._take_turns()
        finally:
            # Also after an error here: a connection that nobody reads would pass for a live worker's.
            self.joined = self._is_owed_a_turn = False
            self.has_mail[0] = 0
            self._dialer.close()

    def _take_turns(self) -> None:
        next_report = 0.0
        while not self._stopping:
            for item in self._dialer.poll(next_report - time.monotonic()):
                self._handle(item)
            now = time.monotonic()
            if self._hello_due is not None and now >= self._hello_due:
                self._say_hello()
            if now >= next_report:
                next_report = now + REPORT_SECONDS
                self._host.tick()
                # Seldom while cut off: fewer and fuller batches take less room.
                if self.joined or now - self._last_report > _OFFLINE_REPORT_SECONDS:
                    self._last_report = now
                    self._host.report(only_if_changed=True)
                self._spiller.spill()
            if self.joined:
                self._last_joined = now
                self._send_all()
            elif self._started and not (
                self._dialer.connected or isinstance(self._dialer.problem, NoCoordinator) or self._is_coming_up()
            ):
                self._complain(
                    f"{self._dialer.problem} Without the bus, this worker trains on; if it holds, "
                    "only a signal can end that."
                )
            with self._turned:
                self.has_mail[0] = 0
                self._is_owed_a_turn = self.joined and bool(self._perishable)
                self._turned.notify_all()

    def _send_all(self) -> None:
        # Counted first, so that records which were delivered before an acknowledgement also go out before it.
        count = len(self._perishable)
        messages = self.outbox.take_sendable()
        while self._spiller.feed():
            messages += self.outbox.take_sendable()
        messages += [self._perishable.popleft() for _ in range(count)]
        if not messages:
            return
        match messages:
            case [Records() as records, Ack() as ack] if len(records.rows) < _MOST_ENCLOSED_BYTES:
                # The usual answer to an interrupt. As one message it arrives 0.3 ms sooner.
                messages = [ack.replace(records=records)]
        self._dialer.send(*messages)

    def _say_hello(self) -> None:
        self._perishable.clear()
        self._hello_id, self._hello_due = new_id(), None
        self._dialer.send(self._host.hello().replace(id=self._hello_id))

    def _handle(self, item: Message | Line) -> None:
        if item is Line.UP:
            self._say_hello()
        elif isinstance(item, Line):
            had_joined, self.joined = self.joined, False
            # That of a script that was killed a moment ago may have answered first.
            if had_joined and not self.outbox.is_closed and not self._is_coming_up():
                self._complain(
                    "the connection to the coordinator broke. This worker goes on, and joins again when it can."
                )
            self._hello_id = self._hello_due = None
            self.outbox.start_over()
            self._host.cut_off()
        elif item.id == self._hello_id:
            self._welcomed(item)
        elif isinstance(item, Reply | Error):
            request = self.outbox.settle(item.id)
            if request and isinstance(item, Error):
                self._complain(f"the coordinator refused a message: {item.message}")
            elif request and isinstance(request, Take):
                self._host.heard(item)
        else:
            self._host.heard(item)

    def _welcomed(self, answer: Message) -> None:
        self._hello_id = None
        if isinstance(answer, Error):
            self._refusal, self._hello_due = error_from_wire(answer.code, answer.message), time.monotonic() + 5
            if self._started:
                self._complain(f"{answer.message} This worker goes on without the bus, and keeps trying.")
            return
        self.joined = True
        if self._complaint:
            self._complaint = None
            say(f"joined the bus {self._bus}.")

    def _complain(self, text: str) -> None:
        if text != self._complaint:
            self._complaint = text
            say(text)
