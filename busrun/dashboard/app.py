"""The dashboard's screen and keys."""

import asyncio
import collections
import os
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.widgets import Footer, RichLog, Static

from busrun.client import commands
from busrun.client.session import Deadline, Session
from busrun.console import text
from busrun.dashboard.board import MOST_LOG_LINES, Board
from busrun.dashboard.chart import Chart
from busrun.dashboard.feed import Feed
from busrun.dashboard.plotting import Plotter
from busrun.dashboard.questions import AskArguments, ChooseMetrics, ConfirmEnd, question_for
from busrun.dashboard.workers import Workers
from busrun.notices import printable
from busrun.protocol.arguments import parse_arguments
from busrun.protocol.errors import BusrunError
from busrun.protocol.snapshot import Snapshot
from busrun.transport.directory import BusLocation

_REDRAW_SECONDS, _LOADING_SECONDS = 0.25, 0.03
_FIRST_CONTACT_SECONDS = 1.0
_WHOLE_HISTORY_SECONDS = 2.0
_MORE_KEYS = {"b": "rollback", "n": "pin", "k": "skip"}
"""They are shown in the heading, since the footer has no room for them in 80 columns."""
_CHART_KEYS = "+ - zoom  ← → move  0 all steps  l log scale  o keep in chart"
_ZOOM = 2.0


class Dashboard(App[None]):
    ENABLE_COMMAND_PALETTE = False
    CSS_PATH = "app.tcss"
    # Keys come in bursts over SSH. Only with priority is each one obeyed before the next is looked at: otherwise the
    # `r` of `p`, `lr=1e-4` would get here before the question does, and resume the worker.
    BINDINGS = [
        Binding("i", "give('interrupt')", "interrupt", priority=True),
        Binding("r", "give('resume')", "resume", priority=True),
        Binding("s", "give('step')", "step", priority=True),
        Binding("c", "give('checkpoint')", "checkpoint", priority=True),
        Binding("p", "ask('set')", "param", priority=True),
        Binding("t", "terminate", "terminate", priority=True),
        Binding("m", "metrics", "metrics", priority=True),
        *(Binding(key, f"ask({command!r})", show=False, priority=True) for key, command in _MORE_KEYS.items()),
        Binding("plus,equals_sign", f"zoom({_ZOOM})", show=False, priority=True),
        Binding("minus", f"zoom({1 / _ZOOM})", show=False, priority=True),
        Binding("0", "zoom(1e-30)", show=False, priority=True),
        Binding("left", "pan(-1)", show=False, priority=True),
        Binding("right", "pan(1)", show=False, priority=True),
        Binding("l", "log_scale", show=False, priority=True),
        Binding("o", "overlay", show=False, priority=True),
        Binding("tab", "focus_next", show=False, priority=True),
        Binding("q", "quit", "quit"),
        Binding("ctrl+c", "quit", show=False, priority=True),
    ]

    def __init__(
        self, feed: Feed, metrics: Sequence[str] | None = None, others: Mapping[str, BusLocation] | None = None
    ) -> None:
        """The feed may have been started. The curves of the `others` are drawn under this run's."""
        # Otherwise Textual would turn colours into greys, and fail on the plot's text that has none.
        super().__init__(ansi_color=True if "NO_COLOR" in os.environ else None)
        self.feed, self.board, location = feed, feed.board, feed.location
        others_feeds = {name: Feed(each, ["*"], Board()) for name, each in (others or {}).items()}
        self._location, self.feeds = location, [self.feed, *others_feeds.values()]
        self._heading, self._detail = Static(id="heading"), Static(id="detail")
        self._table, self._chart = Workers(feed.board.each_rank), Chart()
        self._plotter = Plotter(self._chart, self.feed, others_feeds, metrics)
        self._events = RichLog(max_lines=MOST_LOG_LINES, min_width=20, wrap=True, auto_scroll=False)
        self._session = Session(location, self._hear_progress)
        self._under_way: dict[int, str] = {}
        """What each command that has not been answered waits for, by its thread."""
        self.failures: collections.deque[str] = collections.deque()
        self._told: str | None = None
        self._began = time.monotonic()

    def compose(self) -> ComposeResult:
        yield from (self._heading, self._table, self._detail, self._chart, self._events, Footer(compact=True))

    def on_mount(self) -> None:
        if not self.is_headless:
            # Killed outright, it would leave the terminal with no cursor, and typing out the mouse's moves.
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self.exit, None, 128 + signal.SIGTERM)
        self._events.border_title = _CHART_KEYS
        for feed in self.feeds:
            feed.start()
        self.set_interval(_REDRAW_SECONDS, self._redraw)
        self._loading = self.set_interval(_LOADING_SECONDS, self._redraw_if_loaded)

    def _redraw_if_loaded(self) -> None:
        if not self.feed.is_loading:
            self._loading.stop()
            self._redraw()

    def on_unmount(self) -> None:
        # That also withdraws the commands which have not begun.
        self._session.close()
        for feed in self.feeds:
            feed.close()

    def on_resize(self) -> None:
        self._table.forget_widths()
        if not self._events.has_focus:
            self._events.scroll_end(animate=False)

    def on_data_table_row_highlighted(self) -> None:
        # The chart follows at the next redraw, so that a key which is held down does not draw each one on its way.
        self._show(self._detail, self._describe_selected())

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return len(self.screen_stack) == 1 or action in ("focus_next", "quit")

    def action_give(self, command: str) -> None:
        if selected := self._table.selected:
            self._give(command, selected.worker)

    async def action_ask(self, command: str) -> None:
        if selected := self._table.selected:
            worker, question = selected.worker, AskArguments(question_for(command, selected))
            await self.push_screen(question, lambda given: self._give(command, worker, **given) if given else None)

    async def action_terminate(self) -> None:
        if selected := self._table.selected:
            worker = selected.worker
            await self.push_screen(
                ConfirmEnd(worker), lambda is_meant: self._give("terminate", worker) if is_meant else None
            )

    async def action_metrics(self) -> None:
        def choose(keys: list[str] | None) -> None:
            if keys is not None:
                self._plotter.metrics = keys or None

        if selected := self._table.selected:
            with self.feed.lock:
                keys = dict.fromkeys(key for _, key in self.board.choose_curves(selected.worker, ["*"]))
                chosen = {key for _, key in self.board.choose_curves(selected.worker, self._plotter.metrics)}
            await self.push_screen(ChooseMetrics(list(keys), chosen), choose)

    def action_zoom(self, factor: float) -> None:
        self._plotter.view = self._plotter.view.zoomed(factor, self._plotter.whole)

    def action_pan(self, direction: int) -> None:
        self._plotter.view = self._plotter.view.panned(direction, self._plotter.whole)

    def action_log_scale(self) -> None:
        self._plotter.view = self._plotter.view._replace(is_logarithmic=not self._plotter.view.is_logarithmic)

    def action_overlay(self) -> None:
        if selected := self._table.selected:
            self._plotter.overlaid ^= {selected.worker}

    def _give(self, command: str, worker: str, **args: Any) -> None:
        def give() -> None:
            self._hear_progress(f"waiting for {worker} to apply {command}")
            try:
                commands.give(self._session, command, worker, parse_arguments(command, args), Deadline(None))
            except BusrunError as error:
                self.failures.append(str(error))
            finally:
                del self._under_way[threading.get_ident()]

        threading.Thread(target=give, daemon=True).start()

    def _hear_progress(self, news: str) -> None:
        self._under_way[threading.get_ident()] = news

    def _redraw(self) -> None:
        if any(each.failure for each in self.feeds):
            self.exit()
        if not self._chart.is_attached or not self._chart.is_running:
            return
        with self.feed.lock:
            rows = self.board.rows(self.feed.is_connected)
            lines = [self.board.unread.popleft() for _ in range(len(self.board.unread))]
        if (problem := self.feed.problem) and problem != self._told:
            # The heading has no room for the way out.
            lines.append((printable(problem), "failed"))
        self._told = problem
        if loss := self.feed.loss:
            self.feed.loss = None
            lines.append((printable(loss), "failed"))
        self._table.show(rows)
        self._show(self._heading, self._describe_bus(rows))
        self._show(self._detail, self._describe_selected())
        # Its position alone does not tell whether somebody has scrolled: a smaller window also leaves the end.
        follows_end = self._events.is_vertical_scroll_end or not self._events.has_focus
        for line, kind in lines:
            self._events.write(Text(line, text.COLOURS.get(kind or "", "")), scroll_end=follows_end)
        while self.failures:
            self.notify(printable(self.failures.popleft(), keep="\n"), severity="error", timeout=8, markup=False)
        # A picture of half the history would only delay the whole one.
        is_awaited = self.feed.is_loading and time.monotonic() - self._began < _WHOLE_HISTORY_SECONDS
        if not is_awaited and (selected := self._table.selected):
            self._plotter.draw(selected.worker, self.size.width)

    def _show(self, line: Static, content: Text) -> None:
        # Unchanged text would still be sent to the terminal, which may be at the end of a slow line.
        if line.content != content:
            line.update(content, layout=False)

    def _describe_bus(self, rows: Sequence[Snapshot]) -> Text:
        with self.feed.lock:
            has_ended = not (self.feed.is_loading or self.feed.problem) and self.board.has_ended()
        feed, heading = self.feed, Text.assemble((" busrun ", "bold"))
        if not feed.is_connected and (feed.is_over or has_ended):
            heading.append(" the run has ended ", "reverse")
        elif not feed.is_connected and time.monotonic() - self._began > _FIRST_CONTACT_SECONDS:
            heading.append(
                f" {printable(feed.problem or 'cut off from the coordinator; trying again')} ", "bold red reverse"
            )
        states = collections.Counter(snapshot.state for snapshot in rows)
        counts = ", ".join(f"{count} {state}" for state, count in states.most_common())
        heading.append(f" {counts or 'no workers yet'}  ")
        for key, command in _MORE_KEYS.items():
            heading.append(key, "bold").append(f" {command} ")
        return heading.append(f" {printable(text.near(str(self._location)))}", "dim")

    def _describe_selected(self) -> Text:
        if waits := list(self._under_way.values()):
            return Text(f" {printable(waits[-1])}", "yellow")
        if not (selected := self._table.selected):
            return Text()
        place = f"epoch {selected.epoch}" if selected.role == "trainer" else f"batch {text.batch_of(selected)}"
        parts = (
            "kept in the chart" if selected.worker in self._plotter.overlaid else None,
            text.not_finite(selected),
            text.overdue(selected) or text.reason_of(selected),
            text.dropped(selected),
            printable(text.mirrored(selected) or "") if selected.mirror and selected.mirror.problem else None,
            place,
            text.pairs(selected.params),
            text.pairs(selected.metrics),
        )
        return Text.assemble((f" {selected.worker}: ", "bold"), "  ".join(filter(None, parts)))
