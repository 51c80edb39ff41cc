"""How quickly commands are acknowledged."""

import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

from benchmarks.harness import Row, live_bus, medians, process, timed
from benchmarks.raw import raw_interrupt


def interrupt() -> Iterator[Row]:
    # A script that steers in a loop finds the caches warm. After a longer pause, every process on the way is cold.
    cases = (
        ("torch", "1 ms steps of torch", (0.001, 0.003)),
        ("python", "1 ms steps of pure Python", (0.001, 0.003)),
        ("torch", "1 ms steps of torch, on a bus that was idle", (0.01, 0.03)),
    )
    for kind, label, pauses in cases:
        median, floor = _interrupt_latencies(kind, pauses)
        yield Row(f"Interrupt, {label}", median, "Raw pyzmq, same hops", floor, "3 ms", median <= 0.003)


def _interrupt_latencies(kind: str, pauses: tuple[float, float]) -> list[float]:
    moments = random.Random(0)

    def after_a_pause(command: Callable[[], object]) -> float:
        # Random, so that it arrives at any moment of a step.
        time.sleep(moments.uniform(*pauses))
        return timed(command)

    with live_bus() as (directory, bus), process("-m", "benchmarks.trainer", str(directory), kind, "1"):

        def ours() -> float:
            bus.resume("trainer")
            return after_a_pause(lambda: bus.interrupt("trainer"))

        bus.wait("trainer", step=100)
        [median] = medians([ours], rounds=300)
        with raw_interrupt(directory) as raw:
            return [median, *medians([lambda: after_a_pause(raw)], rounds=300)]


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
