"""Which curves the chart has: the chosen worker's, those that were kept over it, and those of other runs."""

import math
import time
from collections.abc import Mapping, Sequence

from busrun.dashboard.chart import MOST_CURVES, Chart
from busrun.dashboard.curves import Curve, Window
from busrun.dashboard.feed import Feed
from busrun.dashboard.view import View

_CHART_SECONDS = 1.0

Choice = tuple[str, str, str]
"""The name of another run or none, a worker, and a key."""


class Plotter:
    def __init__(self, chart: Chart, feed: Feed, others: Mapping[str, Feed], metrics: Sequence[str] | None) -> None:
        self.metrics, self.view = metrics, View()
        self.overlaid: set[str] = set()
        """Workers that stay in the chart whichever is chosen."""
        self.whole: Window = (0, 0)
        """The steps that the curves have."""
        self._chart, self._feeds = chart, {"": feed, **others}
        self._drawn: tuple[object, int, float] = None, 0, 0.0

    def draw(self, worker: str, width: int) -> None:
        now, own = time.monotonic(), self._feeds[""]
        chosen = self._choose(worker)
        with own.lock:
            marks = list(own.board.marks.get(own.board.family(worker)[0], ()))
        subject = chosen, marks, width, self.view, [(x.board.branches, x.is_loading) for x in self._feeds.values()]
        version = sum(self._feeds[run].board.curves.version(name) for run, name, _ in chosen)
        last_subject, last_version, next_time = self._drawn
        if subject == last_subject and (version == last_version or now < next_time):
            return
        curves = self._curves(chosen, width, None)
        ends = [each[[0, -1]] for curve in curves for each in (curve.steps, curve.not_finite_steps) if len(each)]
        self.whole = min((each[0] for each in ends), default=0), max((each[1] for each in ends), default=0)
        if window := self.view.window(self.whole):
            window = math.floor(window[0]), math.ceil(window[1])
            curves = self._curves(chosen, width, window)
        self._chart.show(curves, marks, window, self.view.is_logarithmic)
        # However many points there are, most of the time is left for the keys.
        self._drawn = subject, version, now + max(_CHART_SECONDS, 10 * (time.monotonic() - now))

    def _choose(self, worker: str) -> list[Choice]:
        own = self._feeds[""]
        with own.lock:
            # The chosen one's come last, and so lie on top.
            names = [*sorted(self.overlaid - {worker}), worker]
            ours = list(dict.fromkeys(each for name in names for each in own.board.choose_curves(name, self.metrics)))
        chosen = []
        for run, feed in list(self._feeds.items())[1:]:
            with feed.lock:
                chosen += [(run, *each) for each in feed.board.counterparts(ours)]
        return [*chosen[: max(MOST_CURVES - len(ours), 0)], *(("", *each) for each in ours[:MOST_CURVES])]

    def _curves(self, chosen: Sequence[Choice], width: int, window: Window | None) -> list[Curve]:
        curves = []
        for run, worker, key in chosen:
            with self._feeds[run].lock:
                curve = self._feeds[run].board.curves.draw(worker, key, width, window)
            curves.append(curve._replace(worker=f"{run}/{worker}") if run else curve)
        return curves
