"""What the benchmarks share: a row of the table, timing, and a bus with real processes on it."""

import contextlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import busrun

STEP_SECONDS = 0.001


@dataclass(frozen=True)
class Row:
    work: str
    figure: float
    baseline: str
    baseline_figure: float
    target: str
    met: bool
    unit: Literal["seconds", "bytes", "bytes/s", "records/s", "values/s"] = "seconds"


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def spaced(command: Callable[[], object]) -> float:
    """The median time of a command that is given every 10 ms."""
    seconds = []
    for _ in range(400):
        time.sleep(0.01)
        seconds.append(timed(command))
    return statistics.median(seconds)


def medians(measures: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """In turns, so that a busy moment of the machine falls on all of them alike."""
    results = [[measure() for measure in measures] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def against_first(measures: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """For differences of a few percent: each is the first one's median, times its median ratio to that in a round."""
    results = [[measure() for measure in measures] for _ in range(rounds)]
    baseline = statistics.median(row[0] for row in results)
    return [baseline * statistics.median(row[index] / row[0] for row in results) for index in range(len(measures))]


@contextlib.contextmanager
def process(*arguments: str) -> Iterator[None]:
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        try:
            yield
        finally:
            child.kill()


def from_afar(directory: Path) -> Path:
    """A connection file by which a peer cannot reach the bus directory, so that its weights cross the sockets."""
    file = directory / "afar" / "connection.json"
    if not file.exists():
        file.parent.mkdir()
        shutil.copy(directory / "bus.json", file)
    return file


@contextlib.contextmanager
def live_bus() -> Iterator[tuple[Path, busrun.Bus]]:
    with (
        tempfile.TemporaryDirectory() as directory,
        process("-m", "busrun", "coordinator", "--bus", directory),
        busrun.connect(directory, timeout=30) as bus,
    ):
        yield Path(directory), bus
