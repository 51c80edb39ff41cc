"""Asking a DataLoader's worker processes for their stacks. `loader_shield.py` has the side that answers."""

import contextlib
import threading
import time
from pathlib import Path

import psutil

from busrun.loader_shield import ANSWER_END, ANSWER_FILE, asking_signal

_ANSWER_SECONDS = 1.0
_SILENT = "  It does not answer: it is stopped, or in a call that holds the GIL.\n"

_asking = threading.Lock()


def loader_stacks() -> dict[int, str]:
    """By pid."""
    with _asking:
        asked = {each.pid: path for each in psutil.Process().children(recursive=True) if (path := _ask(each))}
        deadline = time.monotonic() + _ANSWER_SECONDS
        return {pid: answer for pid, path in asked.items() if (answer := _answer_in(path, deadline))}


def _ask(process: psutil.Process) -> Path | None:
    """Only one that has such a file of its own is signalled."""
    with contextlib.suppress(OSError, psutil.Error):
        for path in Path(f"/proc/{process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if path.readlink().name == f"memfd:{ANSWER_FILE}-{process.pid} (deleted)":
                    with path.open("r+b") as file:
                        file.truncate()
                    process.send_signal(asking_signal())
                    return path
    return None


def _answer_in(path: Path, deadline: float) -> str | None:
    """None if it has ended meanwhile."""
    with contextlib.suppress(OSError):
        while not (answer := path.read_bytes()).endswith(ANSWER_END):
            if time.monotonic() > deadline:
                return _SILENT
            time.sleep(0.005)
        return answer.removesuffix(ANSWER_END).decode()
    return None
