"""The coordinator's end: one ROUTER on one port, which only holders of a known key can reach."""

import collections
import contextlib
import re
import socket
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple
from urllib.parse import urlsplit

import zmq
import zmq.utils.z85

from busrun.process_setup import allow_many_descriptors
from busrun.protocol import codec
from busrun.protocol.errors import BusrunError, UsageError
from busrun.transport.credentials import Keys
from busrun.transport.sockets import (
    AT_ONCE,
    MORE_AT_ONCE,
    Doorbell,
    has_input,
    milliseconds,
    receive_frames,
    send_frames,
    set_heartbeat,
)

_EVERY_INTERFACE = {"*": "0.0.0.0", "0.0.0.0": "0.0.0.0", "[::]": "[::]"}
MOST_WAITING = 1000
# For each heartbeat, libzmq goes through the timers of all connections of that thread.
_IO_THREADS = 16
_MESSAGES_PER_TURN = 256
_LOOK_SECONDS = 0.002


class Incoming(NamedTuple):
    route: bytes
    key: str
    """The public one of its sender."""
    frames: codec.Frames


class Listener:
    def __init__(self, keys: Keys, admits: Callable[[str], bool], bind: str, doorbell: Doorbell) -> None:
        host, port = parse_bind(bind)
        # At the usual limit of 1,024, libzmq spins on connections that it cannot accept.
        allow_many_descriptors()
        self._admits = admits
        self._doorbell = doorbell
        self._waiting: collections.OrderedDict[bytes, collections.deque[Incoming]] = collections.OrderedDict()
        """By route, in the order of their turns."""
        self._hung_up: collections.deque[bytes] = collections.deque(maxlen=256)
        self._context = zmq.Context(_IO_THREADS)
        self._authenticator = self._context.socket(zmq.REP)
        self._authenticator.bind("inproc://zeromq.zap.01")

        self._router = self._context.socket(zmq.ROUTER)
        self._router.curve_server = True
        self._router.curve_secretkey = keys.server.secret.encode()
        # Without these two, CURVE encrypts for any key at all.
        self._router.zap_domain = b"busrun"
        self._router.set(zmq.ZAP_ENFORCE_DOMAIN, 1)
        self._router.router_mandatory = True
        self._router.maxmsgsize = codec.MOST_REQUEST_BYTES + 1024
        # Bounded by `_take_in`. If a peer died while this queue was full, the next heartbeat would abort the process.
        self._router.rcvhwm = 0
        self._router.backlog = 4096
        self._router.ipv6 = host.startswith("[")
        set_heartbeat(self._router)
        try:
            # libzmq takes a name for a network interface's, so host names are resolved here.
            interface = _EVERY_INTERFACE.get(host) or (host if host.startswith("[") else socket.gethostbyname(host))
            self._router.bind(f"tcp://{interface}:{port or '*'}")
        except (zmq.ZMQError, OSError) as error:
            self._context.destroy(linger=0)
            raise BusrunError(
                f"cannot listen on {bind}: {error.strerror}. Give --bind an address of this machine and a free port."
            ) from None
        bound_port = urlsplit(self._router.get_string(zmq.LAST_ENDPOINT)).port
        self.address = f"tcp://{socket.gethostname() if host in _EVERY_INTERFACE else host}:{bound_port}"

        self._poller = zmq.Poller()
        for source in (self._router, self._authenticator, doorbell.fileno()):
            self._poller.register(source, zmq.POLLIN)

    def receive(self, timeout: float) -> Iterator[Incoming]:
        ready = dict(self._poller.poll(0 if self._waiting else milliseconds(timeout)))
        if self._doorbell.fileno() in ready:
            self._doorbell.silence()
        if self._authenticator in ready:
            self._authenticate()
        look_at = 0.0
        for _ in range(_MESSAGES_PER_TURN):
            if (now := time.monotonic()) >= look_at:
                look_at = now + _LOOK_SECONDS
                self._take_in()
            if not self._waiting:
                return
            route, queue = self._waiting.popitem(last=False)
            incoming = queue.popleft()
            if queue:
                self._waiting[route] = queue
            yield incoming

    def send(self, route: bytes, frames: codec.Frames) -> bool:
        """Never blocks. False means that the peer is gone."""
        try:
            self._router.send(route, MORE_AT_ONCE)
        except zmq.Again:
            # Connected, but a thousand messages behind. No peer that keeps to the protocol gets there.
            return False
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        send_frames(self._router, frames, copy=False)
        return True

    def close(self) -> None:
        # Finite, so that last replies get out and a stopped peer cannot hold the exit up.
        self._context.destroy(linger=1000)

    def _take_in(self) -> None:
        """All that libzmq holds, since it cannot tell how much of that is one peer's."""
        while (route := self._next_route()) is not None:
            body, frames = receive_frames(self._router)
            if route in self._hung_up:
                continue
            queue = self._waiting.setdefault(route, collections.deque())
            queue.append(Incoming(route, str(body.get("User-Id")), frames))
            if len(queue) > MOST_WAITING:
                self._hang_up(route, int(body.get(zmq.SRCFD)))

    def _next_route(self) -> bytes | None:
        # Asking first would cost a system call for each message.
        try:
            return self._router.recv(AT_ONCE)
        except zmq.Again:
            return None

    def _hang_up(self, route: bytes, descriptor: int) -> None:
        del self._waiting[route]
        self._hung_up.append(route)
        # A ROUTER cannot close one connection, but notices its end. If the peer has just gone and the number is
        # another's already, that one connects again as after any break.
        with contextlib.suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as connection:
            connection.shutdown(socket.SHUT_RDWR)

    def _authenticate(self) -> None:
        while has_input(self._authenticator):
            version, request, _domain, _address, _identity, mechanism, *credentials = (
                self._authenticator.recv_multipart()
            )
            key = zmq.utils.z85.encode(credentials[0]) if mechanism == b"CURVE" else b""
            verdict = [b"200", b"OK", key] if self._admits(key.decode()) else [b"400", b"unknown key", b""]
            self._authenticator.send_multipart([version, request, *verdict, b""])


def parse_bind(bind: str, option: str = "--bind") -> tuple[str, int]:
    """A host and a port, where 0 stands for any free one."""
    match = re.fullmatch(r"(?:tcp://)?(\[[0-9a-fA-F:]+\]|[\w.*-]+):(\d{1,5})", bind)
    if not match or int(match[2]) > 65535:
        raise UsageError(f"{option} takes HOST:PORT, such as 0.0.0.0:5555 (port 0 is any free one), not {bind!r}.")
    return match[1], int(match[2])
