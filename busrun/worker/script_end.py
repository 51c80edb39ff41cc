"""Hearing of the end of the script, or of a notebook's cell, and of the exception that has ended it."""

import ctypes
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from busrun.notices import ERROR, say
from busrun.protocol.errors import BusrunError

OnEnd = Callable[[BaseException | None], None]
_after_cells: list[Callable[[], None]] = []


def at_script_end(on_end: OnEnd) -> None:
    """It is called once, while threads can still be started."""
    process, thread = os.getpid(), threading.current_thread()
    stale, pending = getattr(sys, "last_value", None), [on_end]

    def end(error: BaseException | None) -> None:
        if os.getpid() == process and pending:
            pending.pop()(error)

    def end_process() -> None:
        if os.getpid() == process and thread is not threading.current_thread() and not thread.daemon:
            thread.join()
        last = getattr(sys, "last_value", None)
        error = sys.exception() or (None if last is stale else last)
        try:
            end(None if isinstance(error, SystemExit) and not error.code else error)
        except BusrunError as late_error:
            # Python would print it as ignored, skip the rest of its own shutdown, and exit with 0.
            say(f"{ERROR}{late_error}")
            _exit_at_last(late_error.exit_code)

    if shell := _shell():

        def end_cell(result: Any) -> None:
            shell.events.unregister("post_run_cell", end_cell)
            end(getattr(result, "error_in_exec", None))

        shell.events.register("post_run_cell", end_cell)
    # A child of multiprocessing's ends with no `atexit`, and this is called while its exception is on its way.
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, end_process, exitpriority=100)
    # As concurrent.futures does: from Python 3.12 on, `atexit` is too late to start a thread.
    threading._register_atexit(end_process)  # type: ignore[attr-defined]


def after_each_cell(function: Callable[[], None]) -> None:
    if (shell := _shell()) and function not in _after_cells:
        _after_cells.append(function)
        shell.events.register("post_run_cell", lambda _result: function())


def _exit_at_last(code: int) -> None:
    """Once Python has shut down and closed the script's files."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(code), None)


def _shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython and hasattr(ipython, "get_ipython") else None
