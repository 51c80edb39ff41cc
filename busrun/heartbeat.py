"""Telling whether a process on another host is alive, by a small file that it keeps rewriting."""

import json
import os
import socket
import time
from collections.abc import Callable

_PATIENCE_BEATS = 2.5
# Clocks on two hosts may differ, but not by this much.
_LONG_AGO_SECONDS = 300.0


def beat() -> bytes:
    """Always of one length, so that it can be written over the last."""
    return json.dumps({"host": socket.gethostname(), "pid": os.getpid(), "time": time.time()}).encode().ljust(400)


def living_host(read: Callable[[], bytes | None], every: float, is_dead_here: Callable[[int], bool]) -> str | None:
    """The host of the process that beats, if one does. After a recent death elsewhere, it waits for a few beats."""
    try:
        last = json.loads((first := read()) or b"")
        host, pid, age = str(last["host"]), int(last["pid"]), time.time() - last["time"]
    except (ValueError, LookupError, TypeError):
        return None
    if age > _LONG_AGO_SECONDS or (host == socket.gethostname() and is_dead_here(pid)):
        return None
    deadline = time.monotonic() + _PATIENCE_BEATS * every
    while time.monotonic() < deadline:
        time.sleep(every / 10)
        if (now := read()) != first:
            return host if now else None
    return None
