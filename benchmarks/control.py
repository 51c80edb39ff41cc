"""How quickly commands are acknowledged."""

import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

from benchmarks import raw
from benchmarks.harness import STEP_SECONDS, Row, from_afar, live_bus, medians, process, spaced, timed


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
        if kind == "python":
            yield Row("The same", median, "The step", STEP_SECONDS, "+ 2 ms", median <= STEP_SECONDS + 0.002)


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
        bus.terminate("trainer", checkpoint=False)
        with raw.client_of(directory, "relay", "busy_worker") as client:
            return [median, *medians([lambda: after_a_pause(raw.round_trip(client))], rounds=300)]


def held_command() -> Iterator[Row]:
    with (
        live_bus() as (directory, bus),
        process("-m", "benchmarks.trainer", str(directory), "site", "1"),
        raw.client_of(directory, "relay", "held_worker") as client,
    ):
        bus.wait("trainer", state="interrupted")
        ours, bare = list[float](), list[float]()
        for _ in range(20):
            ours += [timed(lambda: bus.interrupt("trainer")) for _ in range(100)]
            bare += [timed(raw.round_trip(client)) for _ in range(100)]
    median, floor = statistics.median(ours), statistics.median(bare)
    yield Row("Command to a held worker and back", median, "Raw pyzmq, same hops", floor, "2x", median <= 2 * floor)
    worst, floor = (statistics.quantiles(each, n=100)[-1] for each in (ours, bare))
    yield Row("The same, 99th percentile", worst, "Raw pyzmq, same hops", floor, "5 ms", worst < 0.005)


def command_beside_a_flood() -> Iterator[Row]:
    with live_bus() as (directory, bus), process("-m", "benchmarks.trainer", str(directory), "site", "1"):
        bus.wait("trainer", state="interrupted")
        idle = spaced(lambda: bus.interrupt("trainer"))
        with process("-m", "benchmarks.swarm", str(directory), "flood"):
            bus.wait("worker-0000")
            busy = spaced(lambda: bus.interrupt("trainer"))
    work = "Command beside a flooding worker and a stalled subscriber"
    yield Row(work, busy, "The same on an idle bus", idle, "20 ms", busy <= 0.02)


def status() -> Iterator[Row]:
    def run(*arguments: str) -> float:
        return timed(lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True))

    with live_bus() as (directory, bus), process("-m", "benchmarks.trainer", str(directory), "torch", "1"):
        bus.wait("trainer", step=1)
        ours, bare = medians(
            [
                lambda: run("-m", "busrun", "status", "--bus", str(directory)),
                lambda: run("-c", "import click, msgpack, msgspec, zmq"),
            ],
            rounds=11,
        )
    yield Row("`busrun status`", ours, "Python importing its libraries", bare, "0.5 s", ours < 0.5)


def command_during_transfer() -> Iterator[Row]:
    fetch = "import sys, busrun\nwith busrun.connect(sys.argv[1]) as bus:\n    while True: bus.weights('trainer')"
    with live_bus() as (directory, bus), process("-m", "benchmarks.trainer", str(from_afar(directory)), "torch", "400"):
        bus.wait("trainer", step=1)
        bus.interrupt("trainer")
        idle = spaced(lambda: bus.interrupt("trainer"))
        with process("-c", fetch, str(from_afar(directory))):
            while not any((directory / "weights").iterdir()):
                time.sleep(0.01)
            busy = spaced(lambda: bus.interrupt("trainer"))
    yield Row(
        "Command to a held worker while its 400 MB cross", busy, "The same on an idle bus", idle, "20 ms", busy <= 0.02
    )
