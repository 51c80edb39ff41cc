"""`busrun run SCRIPT.py` starts its script first, and loads all else while that imports torch.

This is only for the plain spellings, in which no argument can be refused. It gives the process what `plan.py` would,
and imports as little as it can.
"""

import os
import sys

from busrun.process_setup import adopt_orphans, allow_many_descriptors

TYPE_CHECKING = False
if TYPE_CHECKING:
    import subprocess
    from collections.abc import Mapping

    Started = tuple[subprocess.Popen[bytes], str]
    """With the token of its launch. Its output waits in a pipe."""

_MODES = {(): {}, ("--fresh",): {"BUSRUN_RESUME": "never"}, ("--resume",): {"BUSRUN_RESUME": "always"}}
_MAY_BE_REFUSED = ("BUSRUN_BUS", "BUSRUN_NAME", "BUSRUN_ALERT", "_BUSRUN_COMPLETE")

_started: "list[Started]" = []
_signals: list[int] = []
"""They wait for the supervisor, which passes them on."""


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

        os.makedirs(bus := planned[1]["BUSRUN_BUS"], 0o700, exist_ok=True)
        os.makedirs(os.path.join(bus, "logs"), exist_ok=True)
        allow_many_descriptors()
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda received, _: _signals.append(received))
        _started.append((Popen(planned[0], env=planned[1], stdin=DEVNULL, stdout=PIPE, stderr=STDOUT), token))
        adopt_orphans()
    except OSError:
        # The supervisor meets the same, and says what it is.
        return


def take() -> "Started | None":
    """Once the supervisor has its handlers."""
    while _signals:
        os.kill(os.getpid(), _signals.pop(0))
    return _started.pop() if _started else None


def give_up() -> None:
    """If the command has ended before it took the process over."""
    for process, _ in _started:
        process.kill()
