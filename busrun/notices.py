"""How busrun speaks inside someone else's process. `busrun run` relays the lines that start with PREFIX."""

import contextlib
import json
import os
import sys
import warnings
from pathlib import Path

PREFIX = "busrun:"
ERROR = "error: "
"""Begins the notice with which a process gives up."""
WARNINGS_VARIABLE = "BUSRUN_WARNINGS_FILE"
"""Names a file that also gets each warning, as a line of JSON, for a launcher that does not show the output."""


class BusrunWarning(UserWarning):
    """Something that the user should change, but that does not stop the run."""


def say(text: str) -> None:
    # After a hang-up the terminal is gone, and the checkpoint must still be written.
    with contextlib.suppress(OSError, ValueError), _on_its_own_line():
        print(f"{PREFIX} {text}", file=sys.stderr, flush=True)


def warn(text: str) -> None:
    if path := os.environ.get(WARNINGS_VARIABLE):
        with contextlib.suppress(OSError), Path(path).open("a") as file:
            print(json.dumps(text), file=file)
    # The cause is the user's set-up, not a line of busrun, so no source line is quoted.
    with _on_its_own_line():
        warnings.warn_explicit(text, BusrunWarning, filename="busrun", lineno=0)


def _on_its_own_line() -> contextlib.AbstractContextManager[object]:
    """Past a progress bar, which leaves its line open. With no lock, since a signal's handler may speak."""
    bars = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    return bars.external_write_mode(sys.stderr, nolock=True) if bars else contextlib.nullcontext()


def printable(text: str, keep: str = "") -> str:
    """Escape codes and other control characters are spelt out."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or each in keep else ascii(each)[1:-1] for each in text)
