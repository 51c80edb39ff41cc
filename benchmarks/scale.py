"""Whether cost grows faster than the work."""

import contextlib
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

import busrun
from benchmarks import raw, swarm
from benchmarks.harness import Row, live_bus, medians, process, timed
from busrun.client.session import Deadline
from busrun.protocol.events import RecordsEvent

SOAK_SECONDS = 600


def fan_out() -> Iterator[Row]:
    (few, _), (many, floor) = _fan_out_seconds(100), _fan_out_seconds(1000)
    yield Row("One command to 1,000 simulated workers", many, "Raw pyzmq fan-out", floor, "2x", many <= 2 * floor)
    yield Row("The same", many, "The same to 100", few, "About 10x", many <= 12 * few)


def wide_fan_out() -> Iterator[Row]:
    ours, floor = _fan_out_seconds(10_000, rounds=5)
    yield Row("One command to 10,000 simulated workers", ours, "Raw pyzmq fan-out", floor, "2x", ours <= 2 * floor)


def _fan_out_seconds(count: int, rounds: int = 21) -> list[float]:
    with live_bus() as (directory, bus), contextlib.ExitStack() as stack:
        for number, part in enumerate(swarm.parts_of(count)):
            stack.enter_context(process("-m", "benchmarks.swarm", str(directory), str(part), f"worker{number}"))
            bus.wait([f"worker{number}-{index:04d}" for index in range(part)], timeout=120)
        client = stack.enter_context(raw.client_of(directory, "fanning_relay", "swarm", count=count))
        commands = itertools.cycle([bus.interrupt, bus.resume])

        def ours() -> None:
            assert len(next(commands)("*")) == count

        def after_a_pause(command: Callable[[], object]) -> float:
            # In which the journal catches up, so that the baseline does not pay for that.
            time.sleep(0.4)
            return timed(command)

        return medians([lambda: after_a_pause(ours), lambda: after_a_pause(raw.round_trip(client))], rounds=rounds)


def long_journal() -> Iterator[Row]:
    short, long = _journal_seconds(1_000_000), _journal_seconds(10_000_000)
    works = ("Replay of 10 million records", "The records of one of their 100 workers", "Restart of their coordinator")
    for work, ours, baseline in zip(works, long, short, strict=True):
        yield Row(work, ours, "The same with 1 million", baseline, "About 10x", ours <= 12 * baseline)


def _journal_seconds(records: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        directory, share = Path(folder), list(swarm.batches(records // 100))
        with process("-m", "busrun", "coordinator", "--bus", folder), busrun.connect(folder, timeout=30) as bus:
            workers = swarm.join(directory, 100)
            for start in range(0, len(share), 50):
                for worker in workers:
                    worker.deliver(share[start : start + 50])

            def query() -> None:
                assert len(bus.metrics("worker-0042")) == records // 100

            seconds = medians([lambda: timed(lambda: _replay(bus, records)), lambda: timed(query)], rounds=3)
        for worker in workers:
            worker.socket.close()

        def restart() -> None:
            with process("-m", "busrun", "coordinator", "--bus", folder):
                busrun.connect(folder, timeout=30).close()

        return [*seconds, *medians([lambda: timed(restart)], rounds=3)]


def _replay(bus: busrun.Bus, records: int) -> None:
    """As `monitor` reads them."""
    events = bus._reader.events(["*"], ["records"]).past(Deadline(None))
    assert sum(1 for each in events if isinstance(each, RecordsEvent) for _ in each.records()) == records


def soak() -> Iterator[Row]:
    """A trainer, its evaluator and a monitor, with commands and new clients all the while."""
    with (
        live_bus() as (directory, bus),
        process("-m", "benchmarks.trainer", str(directory), "python", "1"),
        process("-m", "benchmarks.trainer", str(directory), "evaluator", "1", "evaluator", "100"),
        process("-m", "busrun", "monitor", "--json", "--bus", str(directory)),
    ):
        bus.wait(["trainer", "evaluator"], step=0)
        peers, end, samples = psutil.Process().children(), time.monotonic() + SOAK_SECONDS, []
        while time.monotonic() < end:
            with busrun.connect(directory) as client:
                client.interrupt("trainer")
                client.step("trainer", 3)
                client.set("trainer", {"unused": 1})
                client.checkpoint("trainer")
                client.resume("trainer")
            time.sleep(0.2)
            samples.append(sum(each.memory_info().rss for each in peers))
    minute = len(samples) // 10
    early, late = statistics.median(samples[2 * minute : 3 * minute]), statistics.median(samples[-minute:])
    work = "Memory of coordinator, trainer, evaluator and monitor in the tenth minute"
    yield Row(work, late, "The same in the third", early, "1.02x", late <= 1.02 * early, unit="bytes")
