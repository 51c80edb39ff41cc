"""Whether the dashboard still answers keys when the bus is large."""

import asyncio
import gc
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import swarm
from benchmarks.harness import Row, live_bus, process
from busrun.dashboard.app import Dashboard
from busrun.dashboard.board import Board
from busrun.dashboard.feed import Feed
from busrun.dashboard.workers import Workers
from busrun.transport.directory import locate


def dashboard_keys() -> Iterator[Row]:
    small, large = _key_seconds(2, 1000), _key_seconds(200, 1_000_000)
    work = "A key in the dashboard, with 200 workers and a million points (90th percentile)"
    yield Row(work, large, "The same with 2 and 1,000", small, "100 ms", large <= 0.1)


def _key_seconds(count: int, points: int) -> float:
    with live_bus() as (directory, _), process("-m", "benchmarks.console", str(directory), str(count), str(points)):
        # As `busrun monitor` does.
        gc.freeze()
        try:
            return asyncio.run(_press_keys(directory, points))
        finally:
            gc.unfreeze()


def _train(directory: Path, count: int, points: int) -> None:
    """In a process of its own, since real workers do not share the dashboard's GIL either."""
    workers = swarm.join(directory, count)
    workers[0].deliver(swarm.batches(points))
    while True:
        time.sleep(0.25)
        for worker in workers:
            step = int(time.monotonic() * 100) % 10**6
            worker.snapshot |= {"step": step, "metrics": {"loss": 1 / (step + 1)}}
            worker.send("report", snapshot=worker.snapshot)
        workers[0].deliver(swarm.batches(1))


async def _press_keys(directory: Path, points: int) -> float:
    """From when a key is due until the row that it has chosen is drawn. Every other one brings up the long curve."""
    app, seconds = Dashboard(Feed(locate(directory), ["*"], Board())), []
    async with app.run_test(size=(120, 40)):
        table, curves = app.query_one(Workers), app.board.curves

        def has_all_points() -> bool:
            with app.feed.lock:
                return bool(curves.keys("worker-0000")) and curves.draw("worker-0000", "loss", 1).steps[-1] >= points

        while not (table.selected and has_all_points()):
            await asyncio.sleep(0.1)
        for number in range(100):
            due = time.perf_counter() + 0.13
            await asyncio.sleep(0.13)
            app.simulate_key("up" if number % 2 else "down")
            while table.cursor_row == number % 2:
                await asyncio.sleep(0.001)
            await table.wait_for_refresh()
            seconds.append(time.perf_counter() - due)
    return statistics.quantiles(seconds, n=10)[-1]


if __name__ == "__main__":
    _train(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
