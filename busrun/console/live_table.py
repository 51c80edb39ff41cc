"""What `busrun run` shows in a terminal while its workers run."""

import contextlib
import time
from collections.abc import Sequence

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from busrun.console import text
from busrun.console.progress import LineView
from busrun.protocol.snapshot import Snapshot

_REDRAW_SECONDS = 0.25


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
