"""A worker's last transitions, for the report of one that has failed or is stuck. BUSRUN_LOG=debug prints each."""

import collections
import logging
import os
import time

from busrun.notices import PREFIX, printable
from busrun.protocol.errors import UsageError
from busrun.worker import states
from busrun.worker.machine import describe

_KEPT = 12
_MOST_EVENT_LENGTH = 200

logger = logging.getLogger("busrun")


class Trace:
    def __init__(self, name: str, rank: int) -> None:
        self._who = f"{name} rank {rank}"
        self._last: collections.deque[tuple[float, int, object, states.State | str]] = collections.deque(maxlen=_KEPT)
        self._level = os.environ.get("BUSRUN_LOG")
        _configure(self._level)

    def note(self, step: int, event: states.Event, state: states.State, label: str | None = None) -> None:
        # A result, a change or a checkpoint may be large, and must not be kept alive.
        is_heavy = isinstance(event, states.Applied | states.Changed | states.GoBack)
        shown = label or (type(event).__name__ if is_heavy else event)
        has_heavy_part = isinstance(state.work, states.Saving) or isinstance(state.way, states.GoingBack)
        self._last.append((time.time(), step, shown, describe(state) if has_heavy_part else state))
        # `dictConfig` disables every logger that it does not name.
        logger.disabled &= not self._level
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("%s, step %d: %s -> %s", self._who, step, printable(_spelled(shown)), describe(state))

    def report(self) -> str:
        lines = [
            f"  {time.strftime('%H:%M:%S', time.localtime(when))} step {step}: {_spelled(event)} -> "
            f"{state if isinstance(state, str) else describe(state)}\n"
            for when, step, event, state in list(self._last)
        ]
        return f"The last transitions:\n{''.join(lines)}" if lines else ""


def _spelled(event: object) -> str:
    return event if isinstance(event, str) else repr(event)[:_MOST_EVENT_LENGTH]


def _configure(level: str | None) -> None:
    if not level:
        # A script that has turned on debugging for all has not asked for this.
        logger.setLevel(logger.level or logging.INFO)
        return
    if level.upper() not in logging.getLevelNamesMapping():
        raise UsageError(f"$BUSRUN_LOG is a level of logging, such as debug, not {level!r}.")
    logger.setLevel(level.upper())
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(f"{PREFIX} %(asctime)s %(message)s"))
        logger.addHandler(handler)
        logger.propagate = False
