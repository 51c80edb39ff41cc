"""Curves over one axis of steps, with the commands that changed the run marked."""

import itertools
from collections.abc import Sequence

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Vertical
from textual.widgets import Static
from textual_plot import HiResMode, NumericAxisFormatter, PlotWidget

from busrun.dashboard.board import Mark
from busrun.dashboard.curves import Curve
from busrun.notices import printable

MOST_CURVES = 8
_CURVE_COLOURS = ("cyan", "green", "bright_white", "dodger_blue2", "orange1", "pink1", "chartreuse1", "grey62")
_DOTS = "●◆▲■"
_MARK_COLOURS = {
    **dict.fromkeys(("abort", "rollback", "recover"), "red"),
    "interrupt": "yellow",
    "skip": "orange1",
    "set": "medium_purple1",
}
# So few points are drawn as dots, which shows a single one, and hides less of the trainer's curve.
_FEW_POINTS = 30
_MARGIN = 9


class Brief(NumericAxisFormatter):
    def get_labels_for_ticks(self, ticks: Sequence[float]) -> list[str]:
        plain = super().get_labels_for_ticks(ticks)
        if all(len(each) < 8 for each in plain):
            return plain
        # Ticks can lie close together and far from zero, and then need more digits to differ.
        error = (max(ticks) - min(ticks)) / 1000
        exact = (n for n in range(3, 9) if all(abs(float(f"{tick:.{n}g}") - tick) <= error for tick in ticks))
        digits = next(exact, 9)
        return [f"{tick:.{digits}g}" for tick in ticks]


class Chart(Vertical):
    def compose(self) -> ComposeResult:
        yield Static(id="legend-line")
        plot = PlotWidget(allow_pan_and_zoom=False)
        plot.can_focus = False
        yield plot

    def on_mount(self) -> None:
        plot = self.query_one(PlotWidget)
        plot.margin_top, plot.margin_bottom, plot.margin_left = 0, 2, _MARGIN
        plot.set_x_formatter(Brief())
        plot.set_y_formatter(Brief())

    def show(self, curves: Sequence[Curve], marks: Sequence[Mark]) -> None:
        plot, legend = self.query_one(PlotWidget), Text(" ", no_wrap=True, overflow="ellipsis")
        plot.clear()
        drawn = [each for each in curves if len(each.steps)]
        plot.display = bool(drawn)
        dots = itertools.cycle(_DOTS)
        for curve, colour in zip(curves, itertools.cycle(_CURVE_COLOURS)):
            is_dotted = len(curve.steps) <= _FEW_POINTS
            symbol = next(dots) if is_dotted else "━"
            legend.append(f"{symbol} {curve.worker} {printable(curve.key)}", colour)
            legend.append(f" ({curve.not_finite} not finite)  " if curve.not_finite else "  ", "red")
            if is_dotted:
                plot.scatter(curve.steps, curve.values, symbol, colour)
            else:
                plot.plot(curve.steps, curve.values, colour, HiResMode.BRAILLE)
        if drawn:
            steps = [step for each in drawn for step in (each.steps[0], each.steps[-1])]
            values = [value for each in drawn for value in (each.values.min(), each.values.max())]
            plot.set_xlimits(*_padded([*steps, *(mark.step for mark in marks)], least=1.0))
            limits = _padded(values, least=1e-30)
            plot.set_ylimits(*limits)
            # A label that does not fit would lose its end, which may be its exponent.
            plot.margin_left = max([_MARGIN, *(len(each) + 1 for each in Brief().get_ticks_and_labels(*limits)[1])])
            for mark in marks:
                plot.add_v_line(mark.step, _MARK_COLOURS[mark.command])
            for command in dict.fromkeys(mark.command for mark in marks):
                legend.append(f"│ {command}  ", _MARK_COLOURS[command])
        self.query_one("#legend-line", Static).update(legend if curves else Text(" No metrics to draw yet.", "dim"))


def _padded(values: Sequence[float], least: float) -> tuple[float, float]:
    """An axis cannot be empty, however large or small its only value is."""
    low, high = float(min(values)), float(max(values))
    margin = max((high - low) / 50 or abs(high) / 10 or 1.0, abs(high) * 1e-6, least)
    return low - margin, high + margin
