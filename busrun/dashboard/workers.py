"""The table of workers."""

import dataclasses
from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size
from rich.text import Text
from textual.binding import Binding
from textual.widgets import DataTable

from busrun.console import text
from busrun.protocol.lifecycle import LIVE
from busrun.protocol.snapshot import Snapshot

_WIDE = 110
_BAR = 10


def cells(snapshot: Snapshot, each_rank: bool, is_wide: bool) -> tuple[str, ...]:
    progress, (done, total) = text.step_of(snapshot), text.done_and_total(snapshot)
    if is_wide:
        filled = min(_BAR * done // total, _BAR) if total else 0
        progress = f"{'━' * filled}{'·' * (_BAR - filled)} {progress}"
    memory = text.size(snapshot.memory) if snapshot.memory and snapshot.state in LIVE else ""
    if snapshot.gpu_memory and snapshot.state in LIVE:
        memory = (
            f"{memory} + {text.size(snapshot.gpu_memory)} GPU" if is_wide else text.size(snapshot.gpu_memory) + " GPU"
        )
    return (
        text.name_of(snapshot, each_rank),
        "stalled" if snapshot.stalled_seconds else snapshot.state,
        progress,
        text.rate_of(snapshot),
        text.time_left(snapshot),
        memory,
        (f"{snapshot.dropped_records} dropped  " if snapshot.dropped_records else "") + text.pairs(snapshot.metrics),
    )


class Workers(DataTable[Text]):
    """A row is one cell of the DataTable, which renders each cell that is in view anew when any has changed."""

    HEADINGS = ("WORKER", "STATE", "STEP", "STEP/S", "LEFT", "MEMORY", "METRICS")
    # The commands' keys have priority, and must not overtake those that choose their worker.
    BINDINGS = [dataclasses.replace(each, priority=True) for each in Binding.make_bindings(DataTable.BINDINGS)]

    def __init__(self, each_rank: bool) -> None:
        super().__init__(cursor_type="row", cursor_foreground_priority="renderable")
        self._each_rank = each_rank
        self._rows: Sequence[Snapshot] | None = None
        self._snapshots: list[Snapshot] = []
        self._shown: list[tuple[str, ...]] = []
        self._widths = [len(each) for each in self.HEADINGS]

    @property
    def selected(self) -> Snapshot | None:
        return self._snapshots[self.cursor_row] if self.cursor_row < len(self._snapshots) else None

    def show(self, rows: Sequence[Snapshot]) -> None:
        if rows == self._rows:
            return
        self._rows, width, selected = rows, self.app.size.width, self.selected
        shown = [cells(row, self._each_rank, width >= _WIDE) for row in rows]
        # Columns only grow, or the table would jump about.
        widths = [max([before, *(cell_len(row[index]) for row in shown)]) for index, before in enumerate(self._widths)]
        widths[0] = min(widths[0], width // 4)
        # Each column has a space on either side, and the scroll bar takes one.
        widths[-1] = max(width - sum(widths[:-1]) - 2 * len(widths) - 1, 1)
        self._snapshots = list(rows)
        if widths != self._widths or [row[0] for row in shown] != [row[0] for row in self._shown]:
            self._widths = widths
            self._rebuild(shown, selected)
        else:
            for number, (old, new) in enumerate(zip(self._shown, shown, strict=True)):
                if old != new:
                    self.update_cell(str(number), "line", self._line(new))
        self._shown = shown

    def forget_widths(self) -> None:
        self._rows, self._widths = None, [len(each) for each in self.HEADINGS]

    def _rebuild(self, shown: Sequence[tuple[str, ...]], selected: Snapshot | None) -> None:
        self.clear(columns=True)
        self.add_column(self._line(self.HEADINGS), key="line")
        for number, row in enumerate(shown):
            self.add_row(self._line(row), key=str(number))
        # A key that is pressed now is meant for the worker that was chosen, wherever that has moved.
        places = [(each.worker, each.rank if self._each_rank else 0) for each in self._snapshots]
        if selected and (place := (selected.worker, selected.rank if self._each_rank else 0)) in places:
            self.move_cursor(row=places.index(place))

    def _line(self, row: tuple[str, ...]) -> Text:
        name, state, *others = map(_fitted, row, self._widths)
        return Text.assemble(f"{name}  ", (state, text.COLOURS.get(row[1], "")), "  " + "  ".join(others), no_wrap=True)


def _fitted(cell: str, width: int) -> str:
    return set_cell_size(cell, width) if cell_len(cell) <= width else f"{set_cell_size(cell, max(width - 1, 0))}…"
