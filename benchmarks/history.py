"""A long history: its size on disk, and how soon it is read."""

import itertools
import json
import os
import pty
import random
import re
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import msgpack
import psutil

import busrun
from benchmarks import swarm
from benchmarks.harness import Row, live_bus, medians, timed

STEPS = 1_000_000
KEYS = ["loss", *(f"train/metric_{number}" for number in range(9))]
_BATCH_ROWS = 900
_SCAN = """
import json, sys
for line in open(sys.argv[1]):
    row = json.loads(line)
    print(json.dumps({**row, "values": {"loss": row["values"]["loss"]}}))
"""


def random_batches(steps: int) -> Iterator[bytes]:
    """Random doubles are the worst case for compression."""
    draw = random.Random(0).random
    for first in range(1, steps + 1, _BATCH_ROWS):
        numbers = range(first, min(first + _BATCH_ROWS, steps + 1))
        yield msgpack.packb([(step, 1.8e9 + step + draw(), {key: draw() for key in KEYS}) for step in numbers])


def long_history() -> Iterator[Row]:
    with live_bus() as (directory, bus), tempfile.TemporaryDirectory() as scratch:
        [worker], plain, values = swarm.join(directory, 1), Path(scratch, "plain.jsonl"), STEPS * len(KEYS)
        worker.deliver(random_batches(STEPS))
        history = ["-m", "busrun", "history", "--json", "--bus", str(directory)]
        with plain.open("wb") as file:
            subprocess.run([sys.executable, *history], stdout=file, check=True)
        stored = sum(each.stat().st_size for each in directory.glob("journal*"))
        ours = sorted(_cost_of([*history, "-m", "loss"], Path(scratch, "output")) for _ in range(3))[1]
        scan = _cost_of(["-c", _SCAN, str(plain)], Path(scratch, "output"))
        [columns] = medians([lambda: timed(lambda: bus.history(metrics=["loss"]))], rounds=3)
        picture, short = medians([lambda: _first_picture(directory), _first_picture_of_a_short_run], rounds=3)
        size, baseline = plain.stat().st_size, "A scan of the same as JSON Lines"
    work = "One metric of 10 million values, as JSON Lines from `busrun history`"
    yield Row(work, ours[0], baseline, scan[0], "1 s", ours[0] <= 1)
    yield Row("Its peak memory", ours[1], baseline, scan[1], "200 MB", ours[1] <= 200e6, unit="bytes")
    yield Row("The same metric from `Bus.history`", columns, baseline, scan[0], "1 s", columns <= 1)
    yield Row("The dashboard's first picture of that history", picture, "Of 1,000 steps", short, "2 s", picture <= 2)
    yield Row("That history on disk", stored, "JSON Lines", size, "100 MB", stored <= 10 * values, unit="bytes")


def _cost_of(arguments: list[str], output: Path) -> tuple[float, int]:
    """Seconds, and peak resident bytes. The kernel's own peak for a child starts at its parent's."""
    began, peak = time.perf_counter(), 0
    with output.open("wb") as file, psutil.Popen([sys.executable, *arguments], stdout=file) as child:
        while child.poll() is None:
            peak = max(peak, child.memory_info().rss)
            time.sleep(0.005)
    seconds = time.perf_counter() - began
    with output.open("rb") as lines:
        assert [json.loads(line)["step"] for line in lines.readlines()[-1:]] == [STEPS]
    return seconds, peak


def _first_picture(directory: Path, axis: bytes = b"800000") -> float:
    """From the start of `busrun monitor` in a terminal, until its axis has that step."""
    (terminal, other_end), seen, began = pty.openpty(), b"", time.perf_counter()
    command = [sys.executable, "-m", "busrun", "monitor", "--bus", str(directory)]
    environment = os.environ | {"TERM": "xterm-256color", "COLUMNS": "120", "LINES": "40", "NO_COLOR": "1"}
    with subprocess.Popen(command, stdin=other_end, stdout=other_end, stderr=other_end, env=environment) as monitor:
        try:
            while axis not in re.sub(rb"\x1b\[[0-9;]*m", b"", seen):
                assert select.select([terminal], [], [], 60)[0], seen
                seen = seen[-10_000:] + os.read(terminal, 1 << 20)
            return time.perf_counter() - began
        finally:
            monitor.kill()
            os.close(terminal)
            os.close(other_end)


def _first_picture_of_a_short_run() -> float:
    with live_bus() as (directory, _):
        swarm.join(directory, 1)[0].deliver(random_batches(1000))
        return _first_picture(directory, b" 800 ")


def wide_steps() -> Iterator[Row]:
    def seconds(keys: int) -> float:
        values: dict[str, float | None] = {f"layer{number}/norm": number + 0.5 for number in range(keys)}
        values |= dict.fromkeys(list(values)[::10])
        with busrun.attach(state={}, bus=directory, name=f"w{next(numbers)}") as run:
            run.log(values)
            began = time.process_time()
            for _ in run.batches(range(100_000 // keys)):
                run.log(values)
            # For the link's thread to pack and send them.
            time.sleep(0.6)
            used = time.process_time() - began
        return used * keys / 100_000

    numbers = itertools.count()
    with live_bus() as (directory, _):
        narrow, wide = medians([lambda: seconds(100), lambda: seconds(1000)], rounds=5)
    yield Row("A step with 1,000 keys, a tenth of them unusable", wide, "100 keys", narrow, "13x", wide <= 13 * narrow)
