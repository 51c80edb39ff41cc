"""What `busrun run` shows while its workers run: a live table in a terminal, and lines anywhere else."""

import contextlib
import sys
import time
from collections.abc import Sequence

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from busrun.console import text
from busrun.console.json_lines import snapshot_json
from busrun.notices import PREFIX, printable
from busrun.protocol.snapshot import Snapshot

_LINE_SECONDS = 5.0
_REDRAW_SECONDS = 0.25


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


class LiveView(LineView):
    def __init__(self, greeting: str) -> None:
        super().__init__(greeting, as_json=False)
        self._live = Live(console=Console(), auto_refresh=False)
        self._next_redraw = 0.0

    def started(self) -> None:
        super().started()
        self._live.start()

    def show(self, snapshots: Sequence[Snapshot]) -> None:
        table = Table(box=None, pad_edge=False, header_style="dim")
        for heading in ("WORKER", "STATE", "", "STEP", "LEFT"):
            table.add_column(heading, no_wrap=True)
        table.add_column("METRICS", overflow="fold")
        for snapshot in snapshots:
            done, total = text.done_and_total(snapshot)
            bar = ProgressBar(total=total or 1, completed=done if total else 0, width=12)
            details = Text(text.pairs(snapshot.metrics))
            reason = text.overdue(snapshot) or text.reason_of(snapshot)
            if reason and (snapshot.state != "waiting" or not snapshot.metrics):
                details.append(("\n" if snapshot.metrics else "") + reason, "dim")
            state = Text(snapshot.state, text.COLOURS.get(snapshot.state, ""))
            place = text.step_of(snapshot), text.time_left(snapshot)
            table.add_row(Text(text.name_of(snapshot)), state, bar, *place, details)
        redraw = time.monotonic() > self._next_redraw
        if redraw:
            self._next_redraw = time.monotonic() + _REDRAW_SECONDS
        with contextlib.suppress(OSError):
            self._live.update(table, refresh=redraw)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._live.stop()

    def _print(self, message: str, to_stderr: bool) -> None:
        with contextlib.suppress(OSError):
            self._live.console.print(Text(message), soft_wrap=True)
