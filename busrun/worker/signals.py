"""Preemption signals. The handler only takes note; the checkpoint is written at the next safe point.

A library may install a handler of its own at any time, and one that exits would cost the checkpoint. Python has no hook
for that. So while a worker runs, `signal.signal` and `signal.getsignal` work on a table of the script's handlers, which
run after the checkpoint and are put in place at the end.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from busrun.data import loader_workers
from busrun.loader_shield import blocked_signals
from busrun.protocol.settings import DUPLICATE_SECONDS

_set_handler, _get_handler = _signal.signal, _signal.getsignal
_installed: list["Signals"] = []
_scripts_handlers: dict[int, Any] = {}
_forking = threading.local()


class Signals:
    def __init__(self, names: Iterable[str], notify: Callable[[], None]) -> None:
        self.received: signal.Signals | None = None
        self.impatient = False
        self.has_left_at_once = False
        self.numbers = {int(signal.Signals[name]) for name in names}
        self._notify = notify
        self._owed: dict[int, FrameType | None] = {}
        self._first_interrupt: float | None = None
        self._leaves_at_once = False

    def install(self) -> None:
        """Can be repeated, to get in front of a handler that C code has installed since."""
        if threading.current_thread() is not threading.main_thread():
            return
        if self not in _installed:
            _installed.append(self)
            if self.numbers:
                loader_workers.take_out_of_group()
        for number in self.numbers:
            present = _get_handler(number)
            # `nohup` means it. Other signals are ignored by accident of how a shell starts a background job.
            if not (number == signal.SIGHUP and present == signal.SIG_IGN):
                _scripts_handlers.setdefault(number, present)
                _set_handler(number, _handle)
        _signal.signal, _signal.getsignal = _set_scripts_handler, _get_scripts_handler

    def release(self) -> None:
        if self in _installed:
            _installed.remove(self)
            _give_back(_scripts_handlers.keys() - {number for each in _installed for number in each.numbers})

    def pass_on(self) -> None:
        """Run the script's own handlers, after `release`. Not before, since one may exit."""
        owed, self._owed = self._owed, {}
        for number, frame in owed.items():
            handler = _get_handler(number)
            # A worker around this one has the signal too, and passes it on after its own checkpoint.
            if callable(handler) and handler not in (_handle, signal.default_int_handler):
                handler(number, frame)

    def leave(self) -> None:
        """Raises what the signal that was received ends a script with."""
        assert self.received
        raise (KeyboardInterrupt() if self.received == signal.SIGINT else SystemExit(128 + self.received)) from None

    def leave_at_once(self, is_on: bool) -> None:
        """For a stretch with no safe point, in which the last checkpoint has all there is to save."""
        self._leaves_at_once = is_on
        if is_on and self.received:
            self._leaves_at_once, self.has_left_at_once = False, True
            self.leave()

    @contextlib.contextmanager
    def leaving_at_once(self) -> Iterator[None]:
        self.leave_at_once(True)
        try:
            yield
        finally:
            self.leave_at_once(False)

    def hear(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if number == signal.SIGINT:
            self._first_interrupt = self._first_interrupt or now
            if now - self._first_interrupt > DUPLICATE_SECONDS:
                self.impatient = True
                raise KeyboardInterrupt
        self._owed.setdefault(number, frame)
        self.received = self.received or signal.Signals(number)
        self._notify()
        self.leave_at_once(self._leaves_at_once)


def is_worker_running() -> bool:
    """On this process's main thread."""
    return bool(_installed)


def _handle(number: int, frame: FrameType | None) -> None:
    if number == signal.SIGHUP and _scripts_handlers.get(number) == signal.SIG_IGN:
        return
    if number != signal.SIGINT:
        loader_workers.overlook_deaths()
    for signals in [each for each in _installed if number in each.numbers]:
        signals.hear(number, frame)


def _set_scripts_handler(number: int, handler: Any) -> Any:
    is_valid = callable(handler) or handler in (signal.SIG_DFL, signal.SIG_IGN)
    if not (number in _scripts_handlers and is_valid and threading.current_thread() is threading.main_thread()):
        return _set_handler(number, handler)
    previous, _scripts_handlers[number] = _scripts_handlers[number], handler
    return previous


def _get_scripts_handler(number: int) -> Any:
    return _scripts_handlers[number] if number in _scripts_handlers else _get_handler(number)


def _give_back(numbers: Iterable[int]) -> None:
    for number in list(numbers):
        # None stands for one of C code's, which Python cannot put back.
        handler = _scripts_handlers[number]
        _set_handler(number, _signal.SIG_DFL if handler is None else handler)
        del _scripts_handlers[number]
    if not _scripts_handlers:
        _signal.signal, _signal.getsignal = _set_handler, _get_handler


def _before_fork() -> None:
    # Python forgets a signal that a child gets before it has its own handlers back. A blocked one waits.
    taken = set(_scripts_handlers)
    _forking.blocked = taken - signal.pthread_sigmask(signal.SIG_BLOCK, taken)


def _after_fork_in_parent() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _forking.blocked)


def _after_fork_in_child() -> None:
    # It has no safe point, and would never act on a signal that it had only noted.
    _installed.clear()
    _give_back(_scripts_handlers)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _forking.blocked - blocked_signals())


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
