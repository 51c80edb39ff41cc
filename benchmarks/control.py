"""How quickly commands are acknowledged."""

import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

from benchmarks.harness import Row, live_bus, medians, process, timed

STEP_SECONDS = 0.001


def interrupt() -> Iterator[Row]:
    pauses = random.Random(0)
    for kind, label in (("torch", "of torch"), ("python", "of pure Python")):
        with live_bus() as (directory, bus), process("-m", "benchmarks.trainer", str(directory), kind, "1"):
            bus.wait("trainer", step=100)
            latencies = []
            for _ in range(200):
                time.sleep(pauses.uniform(0.005, 0.02))
                latencies.append(timed(lambda: bus.interrupt("trainer")))
                bus.resume("trainer")
            median = statistics.median(latencies)
        yield Row(f"Interrupt, with 1 ms steps {label}", median, "The step", STEP_SECONDS, "3 ms", median <= 0.003)


def status() -> Iterator[Row]:
    def run(*arguments: str) -> float:
        return timed(lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True))

    with live_bus() as (directory, bus), process("-m", "benchmarks.trainer", str(directory), "torch", "1"):
        bus.wait("trainer", step=1)
        ours, bare = medians(
            [
                lambda: run("-m", "busrun", "status", "--bus", str(directory)),
                lambda: run("-c", "import click, msgpack, zmq; from pydantic import BaseModel"),
            ],
            rounds=11,
        )
    yield Row("`busrun status`", ours, "Python importing its libraries", bare, "0.5 s", ours < 0.5)


def command_during_transfer() -> Iterator[Row]:
    fetch = "import sys, busrun\nwith busrun.connect(sys.argv[1]) as bus:\n    while True: bus.weights('trainer')"
    with live_bus() as (directory, bus), process("-m", "benchmarks.trainer", str(directory), "torch", "400"):
        bus.wait("trainer", step=1)
        bus.interrupt("trainer")

        def round_trip() -> float:
            latencies = []
            for _ in range(500):
                time.sleep(0.01)
                latencies.append(timed(lambda: bus.interrupt("trainer")))
            return statistics.median(latencies)

        idle = round_trip()
        with process("-c", fetch, str(directory)):
            while not any((directory / "weights").iterdir()):
                time.sleep(0.01)
            busy = round_trip()
    yield Row(
        "Command to a held worker while its 400 MB cross", busy, "The same on an idle bus", idle, "20 ms", busy <= 0.02
    )
