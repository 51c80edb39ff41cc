"""A peer's end: one connection to the coordinator, made again whenever it breaks."""

import contextlib
import enum
import os
import socket
import struct
import time
import urllib.parse
import weakref

import zmq

from busrun.protocol import codec
from busrun.protocol.errors import BusrunError, NoCoordinator, WrongKey, WrongVersion
from busrun.protocol.messages import Error, Message, Ping
from busrun.transport.credentials import find_connection
from busrun.transport.directory import BusLocation
from busrun.transport.sockets import (
    Doorbell,
    has_input,
    milliseconds,
    open_connections,
    receive_frames,
    send_frames,
    set_heartbeat,
)
from busrun.transport.waiting import Waiter

_RETRY_SECONDS = 0.1
_HANDSHAKE_SECONDS = 5.0
_REFUSAL_SECONDS = 0.5
_GREETING_SECONDS = 1.0
_SILENT = "does not answer"
_BROKEN = (
    zmq.EVENT_CONNECT_RETRIED
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


class Line(enum.Enum):
    UP = enum.auto()
    DOWN = enum.auto()


class RefusalWatch:
    """A coordinator that dies in mid-handshake looks like a wrong key, but only once. So a refusal has to last."""

    def __init__(self) -> None:
        self._since: float | None = None

    def raise_if_lasting(self, dialer: "Dialer") -> None:
        now, problem = time.monotonic(), dialer.problem
        self._since = None if dialer.connected or isinstance(problem, NoCoordinator) else self._since or now
        if self._since and now - self._since > _REFUSAL_SECONDS:
            raise problem

    @property
    def is_refused(self) -> bool:
        return self._since is not None


class Dialer:
    """Blocks beyond its time-out only to ask why a handshake failed. Belongs to one thread at a time.

    Each attempt reads the connection file again and uses a new socket. So a coordinator that came back on another
    port is found, and nothing that was queued for the old one can reach the new.
    """

    def __init__(self, bus: BusLocation, doorbell: Doorbell | None = None) -> None:
        self.bus = bus
        self.connected = False
        self.problem: BusrunError = NoCoordinator(f"no coordinator has answered at {bus} yet.")
        """Why it is not connected."""
        self._doorbell = doorbell
        # A Context of its own is an I/O thread of its own: encrypting weights on one line never delays another.
        self._context = zmq.Context()
        self._sockets: tuple[zmq.Socket[bytes], zmq.Socket[bytes]] | None = None
        self._signals = -1, -1
        self._used: set[zmq.Socket[bytes]] = set()
        """Since they were last emptied. A socket's descriptor tells only of what is new since its last use."""
        self._waiter = Waiter()
        self.woken = self._waiter.woken
        """Its one item turns true when something arrives during `poll`."""
        self._descriptor: int | None = None
        self._address = ""
        self._folder: int | None = None
        self._next_attempt = 0.0
        self._give_up_at = 0.0

    @property
    def reachable(self) -> bool:
        """Whether something listens at the address, though it may not have answered yet."""
        return self._descriptor is not None

    def is_sound(self) -> bool:
        """Connected, with no news to the contrary waiting for the next `poll`."""
        if self._sockets and has_input(self._sockets[1]):
            self._used.add(self._sockets[1])
            return False
        return self.connected

    def send(self, *messages: Message) -> None:
        """Send if connected. Whoever needs an answer sends again after `Line.UP`."""
        # Encoded first, so that they leave together and wake the coordinator once.
        encoded = [codec.encode_request(message) for message in messages]
        if self.connected and self._sockets:
            self._used.add(self._sockets[0])
            with contextlib.suppress(zmq.Again):
                for frames in encoded:
                    send_frames(self._sockets[0], frames)

    def poll(self, timeout: float) -> list[Message | Line]:
        """What has happened, in order. Returns early, maybe with nothing, if the doorbell rings."""
        if self._sockets is None and time.monotonic() >= self._next_attempt:
            self._dial()
        if not self.connected:
            timeout = min(timeout, _RETRY_SECONDS)
        unread, self._used = any(map(has_input, self._used)), set()
        doorbell = self._doorbell.fileno() if self._doorbell else -1
        has_mail, status_changed, rung = self._waiter.wait(
            (*self._signals, doorbell), 0 if unread else milliseconds(timeout)
        )
        if self._doorbell and rung:
            self._doorbell.silence()
        if has_mail or status_changed or unread or not self.connected:
            return self._collect(status_changed or unread)
        return []

    def close(self) -> None:
        self._hang_up()
        self._context.destroy(linger=0)

    def _dial(self) -> None:
        try:
            file = find_connection(self.bus)
        except BusrunError as error:
            self._fail(error)
            return
        self._address, self._folder = file.address, file.folder if self.bus.directory else None
        dealer = self._context.socket(zmq.DEALER)
        # Attached before connecting: a refused handshake is otherwise silence.
        self._sockets = dealer, dealer.get_monitor_socket(zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | _BROKEN)
        # Collected together with its open sockets, a Context would wait for them for ever.
        self._close_sockets = weakref.finalize(self, _close, *self._sockets)
        self._close_sockets.atexit = False
        self._signals, self._used = (dealer.fileno(), self._sockets[1].fileno()), set(self._sockets)
        self._give_up_at = time.monotonic() + _HANDSHAKE_SECONDS
        # libzmq must not reconnect by itself. Turning that off would discard unread replies, so it is put off.
        dealer.reconnect_ivl = 3_600_000
        # The protocol bounds what is sent to a peer. A full queue under heartbeats can abort inside libzmq.
        dealer.rcvhwm = dealer.sndhwm = 0
        dealer.maxmsgsize = codec.MOST_REPLY_BYTES
        dealer.ipv6 = "[" in file.address
        set_heartbeat(dealer)
        try:
            dealer.curve_serverkey = file.server_key.encode()
            dealer.curve_publickey = file.public_key.encode()
            dealer.curve_secretkey = file.secret_key.encode()
        except zmq.ZMQError:
            self._fail(self._wrong_key())
            return
        try:
            dealer.connect(file.address)
        except zmq.ZMQError:
            self._fail(self._absent("is not an address"))

    def _collect(self, status_changed: bool) -> list[Message | Line]:
        if self._sockets is None:
            return []
        dealer, monitor = self._sockets
        happened: list[Message | Line] = []
        problem = None
        while status_changed and problem is None and has_input(monitor):
            event, value = struct.unpack("=hi", monitor.recv_multipart()[0])
            problem = self._observe(event, value, happened)
        # Even on a broken line: the coordinator's last replies came before its exit.
        while has_input(dealer):
            try:
                happened.append(message := codec.decode_answer(*receive_frames(dealer)[1]))
                if isinstance(message, Error) and message.code == WrongKey.code:
                    # Whatever it answers, it ends all that is outstanding.
                    problem = WrongKey(message.message)
            except codec.Undecodable as refusal:
                if isinstance(refusal.error, WrongVersion):
                    problem = refusal.error
                # Anything else is a kind of message from a later release, which this one has no use for.
        if problem is None and not self.connected and time.monotonic() > self._give_up_at:
            problem = self._absent(_SILENT)
        if problem:
            if self.connected:
                happened.append(Line.DOWN)
            self._fail(problem)
        return happened

    def _observe(self, event: int, value: int, happened: list[Message | Line]) -> BusrunError | None:
        if event == zmq.EVENT_CONNECTED:
            self._descriptor = value
            with contextlib.suppress(OSError):
                open_connections[value] = os.fstat(value).st_ino
            if isinstance(self.problem, NoCoordinator):
                self.problem = self._absent(_SILENT)
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self.connected = True
            if self._folder is not None:
                # A copy's coordinator has the same keys, and may have got the same port.
                self.send(Ping(folder=self._folder))
            happened.append(Line.UP)
        elif self.connected:
            return self._absent("has closed the connection")
        elif self._descriptor is None:
            return self._absent("refuses connections")
        elif event != zmq.EVENT_HANDSHAKE_FAILED_AUTH and not _greets(self._address):
            return self._absent("hangs up, as a tunnel does that leads to none")
        else:
            # A server that cannot decrypt the greeting hangs up without a word, so any failed handshake counts.
            return self._wrong_key()
        return None

    def _absent(self, symptom: str) -> NoCoordinator:
        silent = symptom == _SILENT
        advice = "It may be stopped or cut off." if silent else "Start one with `busrun run` or `busrun coordinator`."
        return NoCoordinator(f"no coordinator for {self.bus}: {self._address} {symptom}. {advice}")

    def _wrong_key(self) -> WrongKey:
        return WrongKey(
            f"wrong key: the coordinator at {self._address} does not accept the keys in {self.bus.connection_file}. "
            "That file was revoked, is out of date or belongs to another bus; "
            "take the bus's present bus.json, or ask for a new invitation."
        )

    def _fail(self, problem: BusrunError) -> None:
        self.problem = problem
        self._hang_up()
        self._next_attempt = time.monotonic() + _RETRY_SECONDS

    def _hang_up(self) -> None:
        self.connected = False
        if self._descriptor is not None:
            open_connections.pop(self._descriptor, None)
            self._descriptor = None
        if self._sockets:
            self._sockets[0].disable_monitor()
            self._close_sockets()
            self._sockets, self._signals, self._used = None, (-1, -1), set()


def _greets(address: str) -> bool:
    """Whether ZeroMQ is behind it, which speaks first. libzmq does not say how far a failed handshake has come."""
    parts = urllib.parse.urlsplit(address)
    try:
        with socket.create_connection((parts.hostname, parts.port or 0), _GREETING_SECONDS) as probe:
            return probe.recv(1) == b"\xff"
    except OSError:
        return False


def _close(dealer: "zmq.Socket[bytes]", monitor: "zmq.Socket[bytes]") -> None:
    monitor.close(linger=0)
    dealer.close(linger=0)
