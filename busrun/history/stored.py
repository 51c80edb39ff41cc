"""What the directory of a bus with no coordinator tells of its workers. Nothing here writes to it."""

import contextlib
import socket
from pathlib import Path

import psutil

from busrun.coordinator.journal import Journal
from busrun.coordinator.spilled import members_in, read_spilled, take_news
from busrun.protocol.lifecycle import LIVE
from busrun.protocol.snapshot import Snapshot
from busrun.transport.directory import BusDirectory


def last_words(directory: BusDirectory) -> list[Snapshot]:
    """Of all ranks, with paths that lead into this directory, wherever it was when they were said."""
    # In this order, since a coordinator that has just started moves them into the journal.
    spilled = [each.member for each in read_spilled(directory) if each.member]
    with contextlib.closing(Journal(directory, writable=False)) as journal:
        members = members_in(journal)
    for late in spilled:
        take_news(members, late)
    ranks = (each for name in sorted(members) for each in (members[name].snapshot, *members[name].others))
    return [_moved_to(directory, each) for each in ranks]


def is_at_work_here(snapshot: Snapshot, directory: BusDirectory) -> bool:
    if snapshot.state not in LIVE or snapshot.host != socket.gethostname():
        return False
    try:
        process = psutil.Process(snapshot.pid)
        # Its id may have gone to another since. The start of a process is known only to a second or so.
        last_write = max(each.stat().st_mtime for each in directory.path.glob("journal.*"))
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < last_write + 2
    except (psutil.Error, OSError, ValueError, OverflowError):
        return False


def given_up(snapshot: Snapshot) -> Snapshot:
    if snapshot.state not in LIVE:
        return snapshot
    reason = f"it was {snapshot.state} when the coordinator last heard of it, and that has ended since"
    return snapshot.replace(state="lost", reason=reason)


def _moved_to(directory: BusDirectory, snapshot: Snapshot) -> Snapshot:
    def here(path: str | None) -> str | None:
        _, found, rest = (path or "").rpartition(f"/checkpoints/{snapshot.worker}/")
        is_inside = found and ".." not in Path(rest).parts and not Path(rest).is_absolute()
        own = directory.checkpoints(snapshot.worker) / rest
        return str(own) if is_inside and own.exists() else path

    best = snapshot.best and snapshot.best.replace(path=here(snapshot.best.path))
    return snapshot.replace(checkpoint=here(snapshot.checkpoint), best=best)
