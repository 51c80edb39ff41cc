"""The progress bar. A thread of rich's reads the counters, so a step does nothing for it."""

import contextlib
import threading
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from busrun.trainer.loop_state import LoopState
from busrun.trainer.ranks import place_among_ranks

# An evaluator that runs in a trainer's hook must not draw over the trainer's bar.
_drawing = threading.Lock()


@contextlib.contextmanager
def progress_bar(wanted: bool | None, state: LoopState) -> Iterator[None]:
    """By default, only in a terminal."""
    console = None if wanted is False else Console(stderr=True)
    if not (
        console and (wanted or console.is_terminal) and place_among_ranks()[0] == 0 and _drawing.acquire(blocking=False)
    ):
        yield
        return
    try:
        # A script's standard output may be a file, and must then not be drawn above the bar.
        with Live(console=console, get_renderable=lambda: _render(state), redirect_stdout=Console().is_terminal):
            yield
    finally:
        _drawing.release()


def _render(state: LoopState) -> Table:
    progress, metrics = state.progress, state.runner.metrics
    if state.trains:
        metrics = {**state.epoch_metrics.running_loss(), **metrics}
    done, total = (
        (progress.step, progress.total_steps) if progress.total_steps else (progress.batch, progress.epoch_length)
    )
    values = " ".join(f"{ascii(key)[1:-1]}={value:.4g}" for key, value in metrics.items())
    row = Table.grid(padding=(0, 1))
    row.add_row(
        Text(f"epoch {progress.epoch}"),
        ProgressBar(total=total, completed=done, width=20),
        Text(f"step {progress.step}" + (f"/{progress.total_steps}" if progress.total_steps else "")),
        Text(values, no_wrap=True, overflow="ellipsis"),
    )
    return row
