"""`busrun run SCRIPT.py` starts its script first, and loads all else while that imports torch.

This is only for the plain spellings, in which nothing can be refused. It gives the process what `plan.py` would, and
imports as little as it can.
"""

import os
import sys

from busrun.descriptors import allow_many_descriptors

TYPE_CHECKING = False
if TYPE_CHECKING:
    import subprocess
    from collections.abc import Iterable, Mapping

    Started = tuple[subprocess.Popen[bytes], str]
    """With the token of its launch. Its output waits in a pipe."""

_MODES = {(): {}, ("--fresh",): {"BUSRUN_RESUME": "never"}, ("--resume",): {"BUSRUN_RESUME": "always"}}
_MAY_BE_REFUSED = ("BUSRUN_BUS", "BUSRUN_NAME", "BUSRUN_ALERT", "_BUSRUN_COMPLETE")

_waiting: "list[tuple[Started, Iterable[int]]]" = []
"""With the signals that were blocked before."""


def plan(words: list[str], inherited: "Mapping[str, str]", token: str) -> tuple[list[str], dict[str, str]] | None:
    """The script's command and environment."""
    end = words.index("--") if "--" in words else len(words)
    mode = _MODES.get(tuple(words[2:end]))
    if end < 2 or words[0] != "run" or mode is None or any(map(inherited.get, _MAY_BE_REFUSED)):
        return None
    here, (stem, suffix) = os.getcwd(), os.path.splitext(os.path.basename(script := words[1]))
    bus = os.path.join(here, "runs", stem)
    is_plain = (here + script).isprintable() and not script.startswith("-") and not stem.endswith(".json")
    if not (is_plain and suffix == ".py" and os.path.isfile(script)) or os.path.isfile(bus):
        return None
    import json

    launch = json.dumps({"token": token, "directory": here})
    variables = {"PYTHONUNBUFFERED": "1", **mode, "BUSRUN_BUS": bus, "BUSRUN_LAUNCH": launch}
    # As `Path.absolute`, which keeps `..` since a link may lie before it.
    path = os.path.join(here, script if ".." in script else os.path.normpath(script))
    return [sys.executable, path, *words[end + 1 :]], {**inherited, **variables}


def begin(words: list[str]) -> None:
    token = os.urandom(12).hex()
    try:
        if os.name != "posix" or not (planned := plan(words, os.environ, token)):
            return
        import signal
        from subprocess import DEVNULL, PIPE, STDOUT, Popen

        allow_many_descriptors()
        process = Popen(planned[0], env=planned[1], stdin=DEVNULL, stdout=PIPE, stderr=STDOUT)
    except OSError:
        # The supervisor meets the same, and says what it is.
        return
    # They wait for the supervisor, which passes them on.
    _waiting.append(((process, token), signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())))


def take() -> "Started | None":
    if not _waiting:
        return None
    import signal

    started, blocked = _waiting.pop()
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    return started


def give_up() -> None:
    """If the command has ended before it took the process over."""
    if _waiting:
        _waiting[0][0][0].kill()
        take()
