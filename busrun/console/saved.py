"""What a worker has on disk, as far as that can be told without loading torch."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from busrun.checkpoint.manifest import DISCARDED, MANIFEST, Entry, directory_with, entries_in, labels_of, read_manifest
from busrun.console import text
from busrun.notices import printable
from busrun.protocol.errors import BusrunError
from busrun.protocol.snapshot import Snapshot
from busrun.transport.directory import BusLocation


class Saved(NamedTuple):
    worker: str
    step: int | None
    path: str
    note: str
    epoch: int | None = None
    batch: int | None = None
    time: float | None = None
    bytes: int | None = None
    labels: Sequence[str] = ()


def directory_of(snapshot: Snapshot, bus: BusLocation) -> Path | None:
    """That of its checkpoints, if it is on this machine and has any."""
    return directory_with(snapshot.checkpoint, bus.directory.checkpoints(snapshot.worker) if bus.directory else None)


def find(snapshot: Snapshot, bus: BusLocation) -> Iterator[Saved]:
    """Oldest first."""
    worker, latest = snapshot.worker, snapshot.checkpoint and Path(snapshot.checkpoint)
    home = directory_of(snapshot, bus)
    entries = entries_in(home) if home else []
    for entry in entries_in(home / DISCARDED) if home else ():
        yield _describe(worker, entry, "discarded")
    for entry in entries:
        yield _describe(worker, entry, "newest" if entry is entries[-1] else None)
    if latest and not any(latest.is_relative_to(entry.path) for entry in entries):
        if latest.exists() and not (latest / MANIFEST).exists():
            yield Saved(worker, None, str(latest), "the framework's own", bytes=_size(latest))
        elif not entries:
            yield Saved(worker, None, str(latest), f"on {snapshot.host}, and not to be found here")
    if (best := snapshot.best) and best.path:
        yield Saved(worker, best.step, best.path, f"best weights: {best.metric}={text.number(best.value)}")


def table(found: Sequence[Saved]) -> list[str]:
    def cells(each: Saved) -> Sequence[str]:
        numbers = ("" if value is None else str(value) for value in (each.step, each.epoch, each.batch))
        written, size = text.date(each.time) if each.time else "", text.size(each.bytes) if each.bytes else ""
        return each.worker, *numbers, written, size, printable(text.near(each.path)), printable(each.note)

    return text.columns([("WORKER", "STEP", "EPOCH", "BATCH", "WRITTEN", "SIZE", "PATH", "NOTE"), *map(cells, found)])


def _describe(worker: str, entry: Entry, standing: str | None) -> Saved:
    try:
        manifest = read_manifest(entry.path)
    except BusrunError as error:
        return Saved(worker, entry.step, str(entry.path), f"unusable: {error}")
    labels = labels_of(entry)
    pinned = f"pinned as {' and '.join(labels)}" if labels else None
    notes = (pinned, standing, manifest.outcome, None if manifest.finite else "has NaN or an infinity")
    place = (manifest.epoch, manifest.batch, manifest.time)
    note = ", ".join(filter(None, notes))
    return Saved(worker, manifest.step, str(entry.path), note, *place, _size(entry.path), labels)


def _size(folder: Path) -> int | None:
    # Its trainer may delete it meanwhile.
    with contextlib.suppress(OSError):
        return sum(each.stat().st_size for each in folder.rglob("*") if each.is_file())
    return None
