"""Textual's pilot, against a real coordinator."""

import asyncio
import functools
import json
import math
import os
import pty
import re
import select
import subprocess
import sys
import time

import msgpack
import pytest
from textual.events import Key

from benchmarks import swarm
from busrun.dashboard.app import Dashboard
from busrun.dashboard.board import Board
from busrun.dashboard.feed import Feed
from busrun.transport.directory import locate
from tests.support import PATIENCE, LiveBus, eventually


class Screen:
    def __init__(self, pilot):
        self.press, self.app, self.resize = pilot.press, pilot.app, pilot.resize_terminal

    def burst(self, *keys):
        """As over SSH. The pilot lets the screen settle after each key."""
        for key in keys:
            self.app.post_message(Key(key, key if len(key) == 1 else None))

    def text(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    async def shows(self, *texts, without=()):
        deadline = time.monotonic() + PATIENCE / 3
        while not all(each in self.text() for each in texts) or any(each in self.text() for each in without):
            assert time.monotonic() < deadline, self.text()
            await asyncio.sleep(0.02)


def pilot(live, steps, size=(80, 24), **options):
    async def run():
        feed = Feed(locate(live.path), ["*"], Board())
        async with Dashboard(feed, **options).run_test(size=size, notifications=True) as driver:
            await steps(Screen(driver))
            # The pilot takes the screens away under a key that is still on its way.
            await driver.pause()

    asyncio.run(run())


def test_keys_pin_skip_and_roll_back(live):
    live.held_trainer()
    live.client.step("trainer", 4)

    async def steps(screen):
        await screen.shows("4/30", "b rollback n pin k skip")
        await screen.press("n", "7", "enter")
        await screen.shows("cannot pin with these arguments")
        await screen.press("x", "enter")
        await screen.shows("> pin label=7x, from owner: applied at step 4")
        await screen.press("k", "enter")
        await screen.shows("> skip, from owner: applied at step 4", "│ skip")
        await screen.press("b", "2", "enter")
        await screen.shows("2/30", "it was rolled back to step 2", "│ rollback")

    pilot(live, steps)


def test_the_chart_zooms_has_a_log_scale_and_draws_workers_and_runs_over_one_another(live, processes, tmp_path):
    other = LiveBus(processes, tmp_path / "other")
    for worker in (*swarm.join(live.path, 2), *swarm.join(other.path, 1)):
        worker.deliver(swarm.batches(1000))
        worker.deliver([msgpack.packb([(1001, 0.0, {"loss": math.nan})])])
    other.kill_coordinator()

    async def steps(screen):
        await screen.shows("━ before/worker-0000 loss", "━ worker-0000 loss (1 not finite)", "X", "l log scale")
        await screen.press("l", "plus", "plus")
        await screen.shows("steps 751-1001  log", "0.0012")
        await screen.press("left", "left")
        await screen.shows("steps 626-876", without=["not finite"])
        await screen.press("0")
        await screen.shows(" 0.001", " 0.1", without=["steps 626"])
        await screen.press("o", "down")
        await screen.resize(160, 30)
        await screen.shows("━ worker-0000 loss", "━ worker-0001 loss")

    pilot(live, steps, others={"before": locate(other.path)})
    other.client.close()


def test_the_keys_steer_a_trainer_and_the_screen_follows(live):
    live.held_trainer(epochs=10**6, step_seconds=0.005)
    live.evaluator()
    live.client.wait("evaluator", state="waiting")
    live.client.step("trainer", 40)

    async def steps(screen):
        await screen.shows(
            "1 interrupted", "40/10000000", " MB", "━ trainer loss", "● evaluator", "t terminate", "q quit"
        )
        await screen.press("s")
        await screen.shows("41/10000000")
        await screen.press("p", *"weight", "enter")
        await screen.shows("is not KEY=VALUE")
        await screen.press(*"=3", "enter")
        await screen.shows("> set weight=3, from owner: applied at step 41", "│ set")
        screen.burst("down", "up", "p", *"nothing=1", "enter", "enter")
        await screen.shows("there is no 'nothing' to set")
        screen.app.clear_notifications()
        await screen.press("c")
        await screen.shows("> checkpoint, from owner: applied")
        screen.burst("m", "down", "space", "enter")
        await screen.shows("━ trainer first_index")
        await screen.press("r")
        await screen.shows("1 running")
        while not screen.app.board.rows(True)[0].steps_per_second:
            await asyncio.sleep(0.02)
        await screen.press("i")
        await screen.shows("it was interrupted by owner")
        screen.burst("down", "t")
        await screen.shows("Terminate evaluator?")
        screen.burst("r", "n", "up", "tab", "down", "tab", "s")
        await screen.shows("it made the steps that owner asked for")
        screen.burst("t", "y", "y")
        await screen.shows("1 terminated")

    pilot(live, steps)
    [snapshot] = live.client.status("trainer")
    assert (snapshot.state, snapshot.params["weight"]) == ("terminated", 3)


def test_it_begins_with_the_journal_says_that_it_is_cut_off_and_reconnects(live):
    live.held_trainer()
    live.client.step("trainer", 5)
    live.client.abort("trainer")
    live.client.step("trainer", 2)
    assert live.steps() == [1, 2]
    live.kill_coordinator()

    async def steps(screen):
        await screen.shows("cut off from the coordinator", "2/30", "│ abort")
        assert screen.app.board.curves.draw("trainer", "loss", 100).steps.tolist() == [1, 2]
        await screen.resize(80, 20)
        for step in (3, 4):
            live.start_coordinator()
            await screen.shows("1 interrupted", without=["cut off"])
            await screen.press("s")
            await screen.shows(f"{step}/30", f"applied at step {step}")
            live.kill_coordinator()
            await screen.shows("cut off from the coordinator")
        assert screen.app.board.curves.draw("trainer", "loss", 100).steps.tolist() == [1, 2, 3, 4]
        (live.path / "bus.json").write_text(
            json.dumps(json.loads((live.path / "bus.json").read_text()) | {"protocol": 9})
        )
        # Single words, since the lines break wherever the length of the path has them.
        await screen.shows("speaks", "sides.")

    pilot(live, steps)


@pytest.mark.parametrize("no_color", [False, True])
def test_users_text_odd_numbers_many_workers_and_any_size(live, monkeypatch, no_color):
    if no_color:
        monkeypatch.setenv("NO_COLOR", "1")
    workers, key = swarm.join(live.path, 200), "[/b]\x1b[2J[@click=x]"
    values = [math.nan, math.inf, -math.inf, 1e308, -1e308, 5e-324]
    workers[0].deliver([msgpack.packb([(step, 0.0, {key: each}) for step, each in enumerate(values)])])
    workers[1].deliver([msgpack.packb([(2**63 - 1, 1e300, {key: -1e20})])])
    failure = {"state": "failed", "reason": "[red]no\x07", "traceback": "[/i] \x1b]0;title", "metrics": {key: math.nan}}
    workers[0].send("report", snapshot=workers[0].snapshot | failure)

    async def steps(screen):
        await screen.shows(
            "199 running, 1 failed", "[/b]\\x1b[2J[@click=x] (3 not finite)", "[red]no\\x07", "[/i] \\x1b]0;"
        )
        await screen.press("m")
        await screen.shows("[x] [/b]\\x1b[2J[@click=x]")
        await screen.press("escape", "down")
        await screen.shows("● worker-0001", "-1.05e+20")
        for size in ((20, 5), (200, 60), (80, 24)):
            await screen.resize(*size)
        await screen.press("ctrl+end")
        await screen.shows("worker-0199: epoch 0")
        await screen.press("q")
        assert screen.app.return_code == 0

    pilot(live, steps)


def test_in_a_terminal_monitor_is_the_dashboard_with_no_colour_if_told_so_and_cleans_up(live):
    [worker] = swarm.join(live.path, 1)
    worker.deliver(swarm.batches(100))
    terminal, other_end = pty.openpty()
    command, seen = [sys.executable, "-m", "busrun", "monitor", "--bus", live.path], bytearray()

    def has_shown(text):
        if select.select([terminal], [], [], 0.1)[0]:
            seen.extend(os.read(terminal, 65536))
        return text in seen

    environment = os.environ | {"NO_COLOR": "1", "TERM": "xterm-256color", "COLUMNS": "80", "LINES": "24"}
    with subprocess.Popen(command, stdin=other_end, stdout=other_end, stderr=other_end, env=environment) as monitor:
        try:
            eventually(functools.partial(has_shown, b"worker-0000 loss"))
            monitor.terminate()
            eventually(lambda: has_shown(b"\x1b[?1049l") and monitor.poll() is not None)
        finally:
            monitor.kill()
    assert monitor.returncode == 143
    assert not re.search(rb"\x1b\[([0-9;]*;)?(38|48|3[0-7]|4[0-7]|9[0-7])[;m]", seen)
