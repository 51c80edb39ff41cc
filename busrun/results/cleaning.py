"""What a run that is not live can do without: checkpoints that only going back would need."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from filelock import Timeout

from busrun.checkpoint.claim import LOCK
from busrun.checkpoint.lines import describe
from busrun.checkpoint.manifest import (
    DISCARDED,
    EARLIER_RUNS,
    PARTIAL,
    Damaged,
    check_files,
    delete_checkpoint,
    entries_in,
    labels_of,
)
from busrun.checkpoint.pruning import entries_to_keep
from busrun.coordinator.journal import FAILURES, Journal
from busrun.history.stored import is_at_work_here, last_words
from busrun.locks import Lock, is_held
from busrun.protocol.errors import BusrunError
from busrun.protocol.lifecycle import FINISHED
from busrun.run_folders.folder import RUN_LOCK
from busrun.transport.directory import BusDirectory

_WORTH_COMPACTING = 4 * 1024 * 1024


class Spare(NamedTuple):
    path: Path
    kind: str


class Plan(NamedTuple):
    directory: BusDirectory
    spare: list[Spare]
    compacts_journal: bool
    notes: list[str]
    """On what is left alone."""


def plan_cleaning(directory: BusDirectory) -> Plan:
    try:
        locks = [directory.lock, directory.path / RUN_LOCK, *(each / LOCK for each in _homes(directory))]
        is_locked = any(map(is_held, locks))
        known = [] if is_locked else last_words(directory)
        if is_locked or any(is_at_work_here(each, directory) for each in known):
            return Plan(directory, [], False, ["it is live, and is left alone"])
        with contextlib.closing(Journal(directory, writable=False)) as journal:
            compacts = journal.has_uncompacted(_WORTH_COMPACTING)
    except (BusrunError, OSError) as error:
        return Plan(directory, [], False, [f"it is left alone: {error}"])
    sites = {each.worker for each in known if each.round is not None and each.state not in FINISHED}
    spare, notes = list[Spare](), list[str]()
    for home in _homes(directory):
        if (home / EARLIER_RUNS).is_dir():
            notes.append(
                f"{home.relative_to(directory.path) / EARLIER_RUNS} has runs that were started over, and stays"
            )
        try:
            if home.name in sites:
                raise BusrunError("its federation may have to go back to one")
            spare += _spare_in(home)
        except (BusrunError, OSError) as error:
            notes.append(f"{home.name} keeps all its checkpoints: {error}")
    return Plan(directory, spare, compacts, notes)


def carry_out(plan: Plan) -> None:
    """Under the run's own locks, and only what is still spare then: the question may have waited for long."""
    directory = plan.directory
    try:
        with contextlib.ExitStack() as held:
            homes = _homes(directory)
            own = [each for each in (directory.path / RUN_LOCK,) if each.exists()]
            for lock in (*own, directory.lock, *(each / LOCK for each in homes)):
                held.callback(Lock(lock, patience=0).release)
            listed = [home for home in homes if any(each.path.is_relative_to(home) for each in plan.spare)]
            for path, _ in [each for home in listed for each in _spare_in(home) if each in plan.spare]:
                delete_checkpoint(path)
            if plan.compacts_journal:
                with contextlib.closing(Journal(directory, writable=True)) as journal:
                    journal.compact_all()
    except Timeout:
        raise BusrunError(f"{directory.path} has been started meanwhile, and is left alone.") from None
    except FAILURES as error:
        raise BusrunError(f"cannot clean {directory.path}: {getattr(error, 'strerror', error)}.") from None


def _homes(directory: BusDirectory) -> list[Path]:
    """Not one that a link leads to: that may be another run's."""
    found = directory.checkpoints("").glob("[!.]*")
    return sorted(each for each in found if each.is_dir() and each.resolve().is_relative_to(directory.path.resolve()))


def _spare_in(home: Path) -> list[Spare]:
    entries = entries_in(home)
    kept = entries_to_keep([describe(each) for each in entries], keep=1, keep_every=None) | set(entries[-1:])

    def found() -> Iterator[Spare]:
        yield from (Spare(each.path, "older") for each in entries if each not in kept)
        yield from (Spare(each.path, "discarded") for each in entries_in(home / DISCARDED) if not labels_of(each))
        yield from (Spare(each, "half written") for each in sorted(home.glob(f"{PARTIAL}*")) if each.is_dir())

    if spare := [each for each in found() if not each.path.is_symlink()]:
        try:
            for head in entries[-1:]:
                check_files(head.path)
        except Damaged as error:
            raise BusrunError(f"the newest is damaged, since {error}") from None
    return spare
