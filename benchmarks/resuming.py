"""What exact resuming costs: checkpoints, seeded loading, and finding the position again."""

import collections
import contextlib
import itertools
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import busrun
from benchmarks.harness import Row, medians, timed
from busrun.protocol.settings import Order

_ORDERS: tuple[tuple[Order, str, float], ...] = (
    ("loader", "the loader's order", 1.05),
    ("seeded", "the seeded order", 1.1),
)
_TURN = 50


class Images(Dataset[tuple[torch.Tensor, int]]):
    """Cheap samples with a little random augmentation: the cheaper they are, the more seeding shows."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._image = torch.rand(3, 32, 32)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = self._image.flip(-1) if np.random.random() < 0.5 else self._image
        return image * torch.rand(()), index


def checkpoint_stall() -> Iterator[Row]:
    model = torch.nn.ParameterList(torch.rand(1_000_000) for _ in range(100))
    with tempfile.TemporaryDirectory() as directory:
        stalls: list[float] = []
        saves = []
        with busrun.attach(
            state={"model": model}, bus=False, checkpoint_dir=directory, checkpoint_every=1, keep=1
        ) as run:
            step_ended = None
            for step in run.batches(range(8)):
                stalls += [time.perf_counter() - step_ended] if step_ended else []
                # A stall is measured with the writer idle, as it is between checkpoints that are minutes apart.
                while [path.name.endswith(f"-step-{step}") for path in Path(directory).glob("*-step-*")] != [True]:
                    time.sleep(0.01)
                Path(directory, "plain.pt").unlink(missing_ok=True)
                saves.append(timed(lambda: torch.save(model.state_dict(), Path(directory, "plain.pt"))))
                step_ended = time.perf_counter()
    stall, save = statistics.median(stalls), statistics.median(saves)
    yield Row("Stall of a checkpoint of 400 MB", stall, "`torch.save`", save, "0.2x", stall <= 0.2 * save)


def exact_loading() -> Iterator[Row]:
    loader = DataLoader(Images(16_000), batch_size=32, shuffle=True, num_workers=2)

    for order, name, most in _ORDERS:
        turns: list[list[float]] = []
        with (
            tempfile.TemporaryDirectory() as directory,
            busrun.attach(state={}, order=order, bus=False, checkpoint_dir=directory) as run,
        ):
            for epoch in run.epochs(16):
                turns.append(_epochs_in_turns([loader, run.batches(loader)], len(loader), first=epoch % 2))
        plain = statistics.median(each[0] for each in turns) / len(loader)
        exact = plain * statistics.median(each[1] / each[0] for each in turns)
        yield Row(f"A batch in {name}, 2 workers", exact, "Plain DataLoader", plain, f"{most}x", exact <= most * plain)


def _epochs_in_turns(loaders: list[Iterable[Any]], length: int, first: int) -> list[float]:
    """The time for an epoch of each. Two whole epochs in a row differ by a fifth, with the machine's other work."""
    seconds, iterators = [0.0, 0.0], {}
    for _ in range(length // _TURN + 1):
        for number in (first, 1 - first):
            start = time.perf_counter()
            if number not in iterators:
                iterators[number] = iter(loaders[number])
            collections.deque(itertools.islice(iterators[number], _TURN), maxlen=0)
            seconds[number] += time.perf_counter() - start
    return seconds


def resume_position() -> Iterator[Row]:
    for order, name, _ in _ORDERS:
        late, early = _restarts(order)
        yield Row(f"Restart at batch 15,000, in {name}", late, "At batch 10", early, "2x", late <= 2 * early)


def _restarts(order: Order) -> list[float]:
    model = torch.nn.Linear(8, 8)

    def until_first_batch(directory: Path, stop: int | None) -> None:
        data: Any = range(16_000 * 32)
        with busrun.attach(
            state={"model": model}, bus=False, checkpoint_dir=directory, order=order, resume="always"
        ) as run:
            for _ in run.batches(DataLoader(data, batch_size=32, shuffle=True)):
                if stop is None:
                    raise StopIteration
                if run.step + 1 == stop:
                    run.terminate("far enough")

    with tempfile.TemporaryDirectory() as name:

        def resume(batch: int) -> float:
            directory = Path(name, "copy")
            shutil.rmtree(directory, ignore_errors=True)
            shutil.copytree(Path(name, str(batch)), directory)
            start = time.perf_counter()
            with contextlib.suppress(StopIteration):
                until_first_batch(directory, None)
            return time.perf_counter() - start

        for batch in (15_000, 10):
            until_first_batch(Path(name, str(batch)), batch)
        return medians([lambda: resume(15_000), lambda: resume(10)], rounds=7)
