"""Curves over one axis of steps, with the commands that changed the run marked."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Vertical
from textual.widgets import Static
from textual_plot import HiResMode, NumericAxisFormatter, PlotWidget

from busrun.dashboard.board import Mark
from busrun.dashboard.curves import Curve, Window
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
_NOT_FINITE = "X"
_SMALLEST = 1e-250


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


class Powers(NumericAxisFormatter):
    """For an axis that has the values' logarithms."""

    def get_ticks(self, min_: float, max_: float, max_ticks: int = 8) -> list[float]:
        if max_ - min_ < 1:
            ticks = super().get_ticks(10**min_, 10**max_, max_ticks)
            return [math.log10(each) for each in ticks if each > 0]
        if max_ - min_ < 2.5:
            return [power + math.log10(n) for power in range(math.floor(min_), math.ceil(max_)) for n in (1, 2, 5)]
        return list(map(float, range(math.ceil(min_), math.floor(max_) + 1, math.ceil((max_ - min_) / 5))))

    def get_labels_for_ticks(self, ticks: Sequence[float]) -> list[str]:
        return [f"{10**each:.6g}" for each in ticks]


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

    def show(self, curves: Sequence[Curve], marks: Sequence[Mark], window: Window | None, is_logarithmic: bool) -> None:
        plot, legend = self.query_one(PlotWidget), Text(" ", no_wrap=True, overflow="ellipsis")
        plot.clear()
        legend.append(f"steps {window[0]:.0f}-{window[1]:.0f}  " if window else "", "bold")
        legend.append("log  " if is_logarithmic else "", "bold")
        drawn, dots = [], itertools.cycle(_DOTS)
        for curve, colour in zip(curves, itertools.cycle(_CURVE_COLOURS)):
            is_shown = curve.values >= _SMALLEST if is_logarithmic else np.full(len(curve.values), True)
            steps, values = curve.steps[is_shown], (np.log10 if is_logarithmic else np.array)(curve.values[is_shown])
            symbol = next(dots) if len(steps) <= _FEW_POINTS else "━"
            legend.append(f"{symbol} {curve.worker} {printable(curve.key)}", colour)
            legend.append("" if is_shown.all() else " (not all above 0)", "yellow")
            legend.append(f" ({curve.not_finite} not finite)  " if curve.not_finite else "  ", "red")
            if len(steps) <= _FEW_POINTS:
                plot.scatter(steps, values, symbol, colour)
            else:
                plot.plot(steps, values, colour, HiResMode.BRAILLE)
            drawn += [(steps[0], values.min()), (steps[-1], values.max())] if len(steps) else []
        faults = [step for each in curves for step in each.not_finite_steps]
        marks = [each for each in marks if not window or window[0] <= each.step <= window[1]]
        plot.display = bool(drawn or faults)
        if plot.display:
            ends = window or [*(step for step, _ in drawn), *faults, *(mark.step for mark in marks)]
            plot.set_xlimits(*_padded(ends, least=1.0))
            heights, formatter = [value for _, value in drawn] or [0.0], Powers() if is_logarithmic else Brief()
            plot.set_ylimits(*(limits := _padded(heights, least=1e-5 if is_logarithmic else 1e-30)))
            plot.set_y_formatter(formatter)
            # A label that does not fit would lose its end, which may be its exponent.
            plot.margin_left = max([_MARGIN, *(len(each) + 1 for each in formatter.get_ticks_and_labels(*limits)[1])])
            plot.scatter(faults, [max(heights)] * len(faults), _NOT_FINITE, "bold red")
            for mark in marks:
                plot.add_v_line(mark.step, _MARK_COLOURS[mark.command])
            for command in dict.fromkeys(mark.command for mark in marks):
                legend.append(f"│ {command}  ", _MARK_COLOURS[command])
        line = legend if curves else Text(" No metrics to draw yet.", "dim")
        self.query_one("#legend-line", Static).update(line, layout=False)


def _padded(values: Sequence[float], least: float) -> tuple[float, float]:
    """An axis cannot be empty, however large or small its only value is."""
    low, high = float(min(values)), float(max(values))
    margin = max((high - low) / 50 or abs(high) / 10 or 1.0, abs(high) * 1e-6, least)
    return low - margin, high + margin
