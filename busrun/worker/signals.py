"""Preemption signals. The handler only takes note; the checkpoint is written at the next safe point."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from busrun.protocol.settings import DUPLICATE_SECONDS
from busrun.state.data.loader_workers import is_starting_loader_worker, outlive_group_signals

_installed: list["Signals"] = []


class Signals:
    def __init__(self, names: Iterable[str], notify: Callable[[], None]) -> None:
        self.received: signal.Signals | None = None
        self.impatient = False
        self._numbers = [signal.Signals[name] for name in names]
        self._notify = notify
        self._previous: dict[signal.Signals, Any] = {}
        self._owed: list[signal.Signals] = []
        self._first_interrupt: float | None = None

    def install(self) -> None:
        """Can be repeated, to get in front of a handler that the user has installed since."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in self._numbers:
            present = signal.getsignal(number)
            # `nohup` means it. Other signals are ignored by accident of how a shell starts a background job.
            if present != self._handle and not (number == signal.SIGHUP and present == signal.SIG_IGN):
                self._previous[number] = signal.signal(number, self._handle)
        if self not in _installed:
            _installed.append(self)

    def release(self) -> None:
        for number, previous in self._previous.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL if previous is None else previous)
        if self in _installed:
            _installed.remove(self)

    def pass_on(self) -> None:
        """Run the user's own handlers. Only now, since one that exits would have cost the checkpoint."""
        for number in self._owed:
            previous = self._previous.get(number)
            if callable(previous) and previous is not signal.default_int_handler:
                previous(number, None)

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        arrived, now = signal.Signals(number), time.monotonic()
        if arrived == signal.SIGINT:
            self._first_interrupt = self._first_interrupt or now
            if now - self._first_interrupt > DUPLICATE_SECONDS:
                self.impatient = True
                raise KeyboardInterrupt
        if arrived not in self._owed:
            self._owed.append(arrived)
        self.received = self.received or arrived
        self._notify()


def is_worker_running() -> bool:
    """On this process's main thread."""
    return bool(_installed)


def _after_fork() -> None:
    if _installed and is_starting_loader_worker():
        outlive_group_signals()
    # Any other child has no safe point, and would never act on a signal that it had only noted.
    for signals in reversed(list(_installed)):
        signals.release()


os.register_at_fork(after_in_child=_after_fork)
