"""What `busrun run` shows while its workers run, as lines."""

import contextlib
import sys
import time
from collections.abc import Sequence

from busrun.console import text
from busrun.console.json_lines import snapshot_json
from busrun.notices import PREFIX, printable
from busrun.protocol.snapshot import Snapshot

_LINE_SECONDS = 5.0


class LineView:
    """A line for each change of state or new score, and one every few seconds."""

    def __init__(self, greeting: str, as_json: bool) -> None:
        self._greeting = greeting
        self._as_json = as_json
        self._shown: dict[str, tuple[object, float]] = {}
        self._told: set[str] = set()

    def started(self) -> None:
        self._write(self._greeting)

    def show(self, snapshots: Sequence[Snapshot]) -> None:
        now = time.monotonic()
        for snapshot in snapshots:
            news = text.is_in_routine(snapshot) or snapshot.state, snapshot.role == "evaluator" and snapshot.epoch
            last_news, when = self._shown.get(snapshot.worker, (None, now))
            if news != last_news or (snapshot.state == "running" and now - when > _LINE_SECONDS):
                self._shown[snapshot.worker] = news, now
                line = f"{snapshot.worker}: {text.standing(snapshot)}  {text.pairs(snapshot.metrics)}".rstrip()
                self._print(snapshot_json(snapshot) if self._as_json else line, to_stderr=False)

    def output(self, worker: str, line: str) -> None:
        if line.startswith(PREFIX):
            line = line.removeprefix(PREFIX).removeprefix("0:").strip().replace("BusrunWarning:", "warning:", 1)
        self._write(f"{worker} | {printable(line, keep=chr(9))}")

    def tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            self._write(printable(message))

    def close(self) -> None:
        pass

    def _write(self, message: str) -> None:
        self._print(message, to_stderr=self._as_json)

    def _print(self, message: str, to_stderr: bool) -> None:
        # A terminal that has hung up must not cut the workers' checkpoints short.
        with contextlib.suppress(OSError):
            print(message, file=sys.stderr if to_stderr else sys.stdout, flush=True)
