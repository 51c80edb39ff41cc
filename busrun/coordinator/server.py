"""The coordinator's loop: it feeds the pure state from the socket, and carries out the effects."""

import collections
import contextlib
import gc
import math
import shlex
import sys
import time
from collections.abc import Callable, Iterable

from busrun.coordinator.alert_sender import AlertSender
from busrun.coordinator.authorizer import Authorizer
from busrun.coordinator.directory_guard import DirectoryGuard
from busrun.coordinator.effects import Alert, Route, Send, SendWhenStored, Turn
from busrun.coordinator.journal import CannotRead
from busrun.coordinator.publisher import Closing, Gone, Job, Publisher, Reading
from busrun.coordinator.quota import Quota
from busrun.coordinator.state import CoordinatorState
from busrun.coordinator.store import Store, Sweep, Transfer
from busrun.notices import say
from busrun.protocol import codec, messages
from busrun.protocol.errors import BusrunError
from busrun.threads import JobThread
from busrun.transport.credentials import Guests, Keys
from busrun.transport.directory import BusDirectory
from busrun.transport.listener import Incoming, Listener, parse_bind
from busrun.transport.sockets import Doorbell

DEFAULT_BIND = "127.0.0.1:0"
_TICK_SECONDS = 0.5
_FILING_SECONDS = 0.02
_BUSY_FILING_SECONDS = 0.5
_SWEEP_SECONDS = 60.0
_REJOIN_SECONDS = 10.0
"""After an outage, a worker may yet offer a blob that it stored before."""
_QUIET_SECONDS = 0.3
_FAREWELL_SECONDS = 5.0


class Coordinator:
    """Making one takes the directory and the port. Peers can find it once `serve` runs."""

    def __init__(self, directory: BusDirectory, bind: str = DEFAULT_BIND, alerts: AlertSender | None = None) -> None:
        parse_bind(bind)
        self.directory, self._alerts = directory, alerts
        self._answers: collections.deque[Send] = collections.deque()
        self._has_rung = False
        self._subscribers: set[Route] = set()
        self._heard: set[Route] = set()
        self._quota = Quota()
        self._encoded: tuple[messages.Message | None, codec.Frames] = None, (b"", b"")
        self._unfiled: list[Job] = []
        self._file_at = math.inf
        self._last_read = 0.0
        self._stop_at: float | None = None
        self._work_is_over = False
        with contextlib.ExitStack() as resources:
            try:
                self._open(resources, bind)
            except OSError as error:
                raise BusrunError(f"cannot use {directory.path} as a bus directory: {error.strerror}.") from None
            self._resources = resources.pop_all()

    def _open(self, resources: contextlib.ExitStack, bind: str) -> None:
        directory = self.directory
        self._guard = guard = resources.enter_context(contextlib.closing(DirectoryGuard(directory)))
        self._keys = Keys.load_or_create(directory.keys)
        self._authorizer = Authorizer(self._keys.owner.public, Guests.read(directory.guests), guard.folders)
        self._doorbell = resources.enter_context(contextlib.closing(Doorbell()))
        self._listener = resources.enter_context(
            contextlib.closing(Listener(self._keys, self._authorizer.admits, bind, self._doorbell))
        )
        self.address = self._listener.address
        guard.take_in_spilled()
        try:
            self._memory = guard.journal.memory()
        except CannotRead as error:
            say(f"{error} Training goes on, and workers keep their records until it can be used.")
            self._memory = {}
        self._store = JobThread("busrun-weights", Store(directory, self._answer_later).work)
        self._publisher = Publisher(guard, self._answer_later, self._store.submit)
        self._journal = JobThread("busrun-journal", self._publisher.work, idle_seconds=1)

    def serve(self, launches: Iterable[messages.Launch] = (), ready: Callable[[], None] = lambda: None) -> None:
        """Run until `stop`, then close. `launches` are known before any peer can ask."""
        with contextlib.closing(self._alerts) if self._alerts else contextlib.nullcontext(), self._resources:
            alerts_of = shlex.quote(str(self.directory.path)) if self._alerts else None
            self._state = CoordinatorState(self._memory, time.monotonic(), self._keys.server.secret.encode(), alerts_of)
            # The store ends last, since the publisher gives it work.
            for thread in (self._store, self._journal):
                thread.start()
                self._resources.callback(thread.finish)
            turn = _begin_turn()
            for launch in launches:
                self._state.launched(turn, launch)
            self._carry_out(turn)
            self._guard.announce(self._keys, self.address)
            ready()
            self._loop()
            self._see_off_subscribers()

    def stop(self, work_is_over: bool = False) -> None:
        """For any thread or signal handler. If the work is over, subscribers end instead of waiting for a successor."""
        self._work_is_over = work_is_over
        self._stop_at = time.monotonic()
        self._doorbell.ring()

    def close(self) -> None:
        """For a coordinator that never served."""
        self._resources.close()

    def _loop(self) -> None:
        next_tick = time.monotonic()
        next_sweep = next_tick + _REJOIN_SECONDS
        while self._stop_at is None:
            due = min(next_tick, self._state.next_deadline())
            self._exchange(due - time.monotonic())
            if time.monotonic() < due:
                continue
            turn = _begin_turn()
            self._state.tick(turn)
            if turn.now >= next_tick:
                next_tick = turn.now + _TICK_SECONDS
                self._state.probe(turn, [*self._authorizer.routes(), *self._quota.routes()], self._heard)
                self._heard = set()
                if not (self._journal.is_alive() and self._store.is_alive()):
                    raise RuntimeError("a thread of the coordinator has died; its traceback is above")
            if turn.now >= next_sweep:
                next_sweep = turn.now + _SWEEP_SECONDS
                self._store.submit(Sweep(self._state.offers.blobs_in_use()))
            self._carry_out(turn)

    def _see_off_subscribers(self) -> None:
        """Serve on for as long as someone is still catching up with the last events."""
        turn = _begin_turn()
        self._state.tick(turn, is_last=True)
        self._carry_out(turn)
        if self._work_is_over:
            self._file(Closing())
        if self._subscribers:
            self._last_read = turn.now
        while time.monotonic() < min(self._last_read + _QUIET_SECONDS, turn.now + _FAREWELL_SECONDS):
            self._exchange(0.05)
        self._file()
        self._journal.finish()
        self._exchange(0)

    def _exchange(self, timeout: float) -> None:
        file_at = self._file_at + _BUSY_FILING_SECONDS * self._state.is_amid_many_answers()
        for incoming in self._listener.receive(min(timeout, file_at - time.monotonic())):
            self._dispatch(incoming)
        self._has_rung = False
        if self._answers:
            turn = _begin_turn()
            while self._answers:
                turn.do(self._answers.popleft())
            self._carry_out(turn)
        if time.monotonic() >= file_at:
            self._file()

    def _file(self, *last: Job) -> None:
        for job in (*self._unfiled, *last):
            self._journal.submit(job)
        self._unfiled, self._file_at = [], math.inf

    def _dispatch(self, incoming: Incoming) -> None:
        turn, route = _begin_turn(), incoming.route
        self._heard.add(route)
        try:
            message = codec.decode_request(*incoming.frames)
        except codec.Undecodable as refusal:
            self._send(turn, route, messages.Error(id=refusal.id, code=refusal.error.code, message=str(refusal.error)))
        else:
            try:
                self._quota.take(route, message)
                self._take(turn, route, *self._authorizer.check(route, incoming.key, message))
            except BusrunError as error:
                turn.send(route, messages.Error(id=message.id, code=error.code, message=str(error)))
            for effect in turn.effects:
                if type(effect) is Send and type(effect.message) is messages.Error and effect.route == route:
                    self._quota.note_refusal(route, message)
        self._carry_out(turn)

    def _take(self, turn: Turn, route: Route, user: str, message: messages.Message) -> None:
        if isinstance(message, messages.Put | messages.Get):
            self._store.submit(Transfer(route, message))
        elif isinstance(message, messages.Read):
            self._last_read = turn.now
            if message.follow:
                self._subscribers.add(route)
            self._file(Reading(route, message))
        elif isinstance(message, messages.Rekey):
            for revoked in self._authorizer.change_guests(Guests.read(self.directory.guests)):
                self._unsubscribe(revoked)
                turn.send(revoked, messages.Ping())
                self._state.disconnected(turn, revoked, "its invitation was revoked")
            turn.send(route, messages.Reply(id=message.id))
        else:
            if isinstance(message, messages.Hello):
                self._probe_holders(turn, message.snapshot.worker, message.incarnation)
            self._state.receive(turn, route, user, message)

    def _probe_holders(self, turn: Turn, name: str, incarnation: str) -> None:
        # A worker that was killed a moment ago must not keep its successor out.
        for holder in self._state.roster.ranks_of(name):
            is_other = holder.route and holder.incarnation != incarnation
            if is_other and holder.route and not self._listener.send(holder.route, codec.encode(messages.Ping())):
                self._state.disconnected(turn, holder.route)

    def _carry_out(self, turn: Turn) -> None:
        while turn.effects:
            effects, turn.effects = turn.effects, []
            for effect in effects:
                if isinstance(effect, SendWhenStored):
                    self._file(effect)
                elif isinstance(effect, Alert):
                    assert self._alerts
                    self._alerts.send(effect)
                elif not isinstance(effect, Send):
                    # Kept back a moment, or the journal's thread would compete with the reply that is on its way.
                    self._unfiled.append(effect)
                    self._file_at = min(self._file_at, turn.now + _FILING_SECONDS)
                else:
                    if isinstance(effect.message, messages.Reply | messages.Error):
                        self._quota.give_back(effect.route)
                    self._send(turn, effect.route, effect.message)

    def _send(self, turn: Turn, route: Route, message: messages.Message) -> None:
        message = self._authorizer.screen(route, message)
        # One ping or order goes to many.
        if message is not self._encoded[0]:
            self._encoded = message, codec.encode(message)
        if not self._listener.send(route, self._encoded[1]):
            self._authorizer.forget(route)
            self._quota.forget(route)
            self._unsubscribe(route)
            self._state.disconnected(turn, route)

    def _unsubscribe(self, route: Route) -> None:
        if route in self._subscribers:
            self._subscribers.remove(route)
            self._journal.submit(Gone(route))

    def _answer_later(self, send: Send) -> None:
        self._answers.append(send)
        # Once for all that pile up, since each ring hands the GIL over.
        if not self._has_rung:
            self._has_rung = True
            self._doorbell.ring()


def tune_process() -> None:
    """For a process whose main work is a coordinator."""
    # The journal's thread must not keep the server's from a command for long.
    sys.setswitchinterval(0.001)
    # A thousand answers are many thousand objects, of which none is in a cycle.
    gc.set_threshold(50_000)
    # glibc keeps freed memory up to twice the largest block that it has seen. Otherwise each chunk gets fresh pages.
    bytes(24 * messages.CHUNK_BYTES)


def _begin_turn() -> Turn:
    return Turn(time.monotonic(), time.time())
