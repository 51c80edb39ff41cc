"""What a run has come to, as `busrun runs` and `busrun show` tell it."""

import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from busrun.client.session import Deadline
from busrun.history.reader import BusReader
from busrun.protocol.errors import BusrunError, UsageError
from busrun.protocol.lifecycle import LIVE
from busrun.protocol.masking import masked
from busrun.protocol.messages import Columns
from busrun.protocol.names import matches, unknown
from busrun.protocol.ranks import by_worker, summary
from busrun.protocol.snapshot import Snapshot
from busrun.run_folders.folder import RUN_LOCK
from busrun.run_folders.starts import Start, named_arguments, read_starts
from busrun.transport.directory import CONNECTION_FILE, RUNS, BusDirectory, locate

_HELD_OUT = re.compile(r"(^|[^a-z])(val|valid|validation|eval|test|dev)([^a-z]|$)", re.I)
_LOWER = re.compile(r"loss|err|perplexity|(^|[^a-z])(ppl|nll|mse|rmse|mae|wer|cer|bpb|bpc|fid|bits)([^a-z]|$)", re.I)
_HIGHER = re.compile(
    r"accuracy|reward|return|score|precision|recall|(^|[^a-z])(acc|auc|auroc|f1|m?iou|dice|map|bleu|rouge|psnr|ssim|top)"
    r"([^a-z]|$)",
    re.I,
)


class Scores(NamedTuple):
    metric: str
    last: float
    best: float | None = None
    best_step: int | None = None


class Summary(NamedTuple):
    directory: BusDirectory
    workers: Sequence[Snapshot] = ()
    """Its main trainer first."""
    starts: Sequence[Start] = ()
    """That one's."""
    scores: Scores | None = None
    problem: str | None = None
    """Why it cannot be read, or what damage has taken from it."""

    @property
    def state(self) -> str:
        at_work = (each for each in self.workers if each.state in LIVE and each.role == "trainer")
        main = next(at_work, next(iter(self.workers), None))
        return main.state if main else "unreadable" if self.problem else "empty"

    def began(self) -> float:
        files = [self.directory.keys, self.directory.path]
        return self.starts[0].time if self.starts else next(each.stat().st_mtime for each in files if each.exists())


def runs_in(folder: Path) -> list[BusDirectory]:
    if is_a_run(folder):
        return [BusDirectory(folder.absolute())]
    try:
        return [BusDirectory(each.absolute()) for each in sorted(folder.iterdir()) if is_a_run(each)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def is_a_run(folder: Path) -> bool:
    names = (CONNECTION_FILE, "journal.sqlite", "journal.length", RUN_LOCK)
    return any(os.access(folder / name, os.F_OK) for name in names)


def find_run(given: Path) -> BusDirectory:
    """By its path, or its name under runs/."""
    if (found := next(filter(is_a_run, (given, RUNS / given)), None)) is None:
        names = [each.path.name for each in runs_in(RUNS)]
        raise UsageError(unknown("run", str(given), names) if names else f"{given} is no run, and {RUNS}/ has none.")
    return BusDirectory(found.absolute())


def summarize(directory: BusDirectory, metric: str | None = None) -> Summary:
    losses: list[str] = []
    try:
        with BusReader(locate(directory.path), lambda _: None, losses.append) as reader:
            known = reader.standing(["*"]) if reader.offline() or directory.has_coordinator() else []
            workers = sorted(map(_masked, map(summary, by_worker(known))), key=_precedence)
            scores = _scores(reader, workers, metric) if workers else None
            if not workers and reader.offline():
                reader.history(["*"], Columns(metrics=[]), Deadline(None))
    except (BusrunError, OSError) as error:
        return Summary(directory, problem=str(error))
    return Summary(
        directory,
        workers,
        read_starts(directory, workers[0].worker) if workers else (),
        scores,
        next(iter(losses), None),
    )


def _masked(snapshot: Snapshot) -> Snapshot:
    return snapshot.replace(params=masked(snapshot.params))


def _precedence(snapshot: Snapshot) -> tuple[bool, bool, bool]:
    return snapshot.role != "trainer", snapshot.parent is not None, snapshot.worker != "trainer"


def choose_score(workers: Sequence[Snapshot], wanted: str | None) -> tuple[str, str] | None:
    """A worker and a key: early stopping's, or else one of held-out data, or else a loss. Pure."""
    main = workers[0]
    family = [each for each in workers if each is main or each.follows == main.worker]
    known = [(each, key) for each in family for key in each.metrics]
    if wanted:
        known = [(each, key) for each, key in known if key == wanted or matches(key, [wanted])]

    def precedence(pair: tuple[Snapshot, str]) -> tuple[bool, ...]:
        snapshot, key = pair
        is_held_out = snapshot.role == "evaluator" or bool(_HELD_OUT.search(key))
        is_watched = bool(main.best and main.best.metric == key)
        return not is_watched, lower_is_better(key) is None, not is_held_out, key != "loss" and not is_held_out

    return next(((each.worker, key) for each, key in sorted(known, key=precedence)), None)


def lower_is_better(key: str) -> bool | None:
    """As far as its name tells."""
    return True if _LOWER.search(key) else False if _HIGHER.search(key) else None


def _scores(reader: BusReader, workers: Sequence[Snapshot], wanted: str | None) -> Scores | None:
    if (chosen := choose_score(workers, wanted)) is None:
        return None
    worker, key = chosen
    table = reader.history([worker], Columns(metrics=[key]), Deadline(None)).table().over_ranks()
    if key not in table.columns:
        return None
    rows, values = table.columns[key]
    if (best := workers[0].best) and best.metric == key:
        return Scores(key, float(values[-1]), best.value, best.step)
    if (is_lower := lower_is_better(key)) is None or np.isnan(values).all():
        return Scores(key, float(values[-1]))
    place = np.nanargmin(values) if is_lower else np.nanargmax(values)
    return Scores(key, float(values[-1]), float(values[place]), int(table.steps[rows[place]]))


def differences(starts: Sequence[Start | None]) -> list[dict[str, str]]:
    """For each, the arguments in which the runs of its program differ. Settings tell the rest apart."""

    def differing(own: dict[str, str], others: Iterable[dict[str, str]]) -> dict[str, str]:
        return {key: text for key, text in own.items() if any(each.get(key) != text for each in others)}

    def of(start: Start) -> dict[str, str]:
        siblings = [each for each in starts if each and _script(each) == _script(start)]
        own, theirs = named_arguments(start.arguments), [named_arguments(each.arguments) for each in siblings]
        alike = [each.settings for each, arguments in zip(siblings, theirs, strict=True) if arguments == own]
        settings = differing(start.settings, alike)
        # Each group of an optimizer has the rate, and so has its scheduler.
        rates = [key for key in settings if re.search(r"(^|[\W_])lrs?\W*$", key)]
        repeats = {key for key in rates[1:] if settings[key].strip("[]") == settings[rates[0]]}
        return differing(own, theirs) | {key: text for key, text in settings.items() if key not in repeats}

    return [of(each) if each else {} for each in starts]


def _script(start: Start) -> str:
    return Path(start.program[-1]).name


def size_of(paths: Iterable[Path], only_unshared: bool = False) -> int:
    """A file with several names counts once or, if `only_unshared`, only when all of them are among these."""
    seen: dict[tuple[int, int], list[os.stat_result]] = {}
    for path in paths:
        for file in [Path(home, name) for home, _, names in os.walk(path) for name in names]:
            # A live run may delete it meanwhile.
            with contextlib.suppress(OSError):
                status = file.lstat()
                seen.setdefault((status.st_dev, status.st_ino), []).append(status)
    return sum(each[0].st_size for each in seen.values() if not only_unshared or len(each) >= each[0].st_nlink)
