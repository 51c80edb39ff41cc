"""A worker's checkpoint directory: which checkpoint is the head, what is kept, and what is put aside."""

import contextlib
import functools
import os
import shutil
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from msgspec import structs

from busrun.checkpoint.claim import Claim
from busrun.checkpoint.content import Content
from busrun.checkpoint.files import (
    CannotWrite,
    Checkpoint,
    Enclose,
    Occasion,
    Writers,
    read_checkpoint,
    write_checkpoint,
)
from busrun.checkpoint.forks import FORK
from busrun.checkpoint.frozen import FrozenFiles
from busrun.checkpoint.lines import LINE, Line, Route, describe
from busrun.checkpoint.manifest import (
    BEST,
    DISCARDED,
    EARLIER_BESTS,
    EARLIER_RUNS,
    HISTORY,
    MIRRORED,
    PARTIAL,
    STATE,
    Damaged,
    Entry,
    delete_checkpoint,
    entries_in,
    entry_name,
    labels_of,
)
from busrun.checkpoint.pruning import entries_to_keep
from busrun.checkpoint.since import SINCE, SPARE, Since, writing_since
from busrun.checkpoint.waiting import WAITING
from busrun.files import FULL, Unreadable, sync, write_atomically
from busrun.notices import warn
from busrun.protocol.errors import START_OVER, BusrunError
from busrun.state.exchange import Exchange
from busrun.state.kept_buffers import Large

_SHARING_SECONDS = 3.0
_DAMAGED = "damaged"


def directory_of(claim: Claim) -> Path:
    try:
        return claim.path
    except OSError as error:
        raise CannotWrite(f"the checkpoint directory is gone, and cannot be made again: {error}") from error


class CheckpointStore:
    def __init__(self, claim: Claim, keep: int, keep_every: int | None, ranks: Exchange) -> None:
        """Each rank has one and writes its own part of a checkpoint. All else is rank 0's to do."""
        self._claim = claim
        self._ranks = ranks
        self._writers = Writers(ranks, frozen=FrozenFiles(self._head) if ranks.leads else None)
        self._keep, self.keep_every = keep, keep_every
        self._damaged: list[Entry] = []
        if not ranks.leads:
            return
        claim.acquire()
        try:
            path = self.path
            for leftover in (*path.glob(f"{PARTIAL}*"), *path.glob(f"{DISCARDED}/{PARTIAL}*")):
                shutil.rmtree(leftover, ignore_errors=True)
            for leftover in path.glob(f".{SINCE}.*"):
                leftover.unlink()
            _check_renaming(path)
            known = [entry for folder in ("", DISCARDED, _DAMAGED) for entry in entries_in(path / folder)]
        except BaseException:
            claim.release()
            raise
        self._serial = max((entry.serial for entry in known), default=0)

    @property
    def path(self) -> Path:
        return directory_of(self._claim)

    def prepare(self, is_sharded: bool) -> None:
        if self._ranks.size > 1:
            self._check_is_shared()
        if is_sharded:
            self._writers = structs.replace(self._writers, group=torch.distributed.new_group(backend="gloo"))

    def close(self) -> None:
        self._claim.release()
        if self._writers.group and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group(self._writers.group)
        self._writers = Writers(self._ranks)

    def entries(self) -> list[Entry]:
        return entries_in(self.path)

    def is_emptied(self) -> bool:
        """For any thread. It makes nothing again, since a deletion may be under way."""
        place = self._claim.find()
        return place is None or not entries_in(place)

    def read_head(self) -> Checkpoint | None:
        """The newest checkpoint that is whole, or None if there never was one. Changes nothing on disk."""
        checkpoint, self._damaged = read_newest(self.path)
        return checkpoint

    def put_damaged_aside(self) -> None:
        self._move(self._damaged, self.path / _DAMAGED)
        self._damaged = []

    def put_run_aside(self) -> Path | None:
        others = (SINCE, SPARE, DISCARDED, _DAMAGED, WAITING, BEST, EARLIER_BESTS, HISTORY, MIRRORED, FORK)
        contents = [self.path / name for name in others if (self.path / name).exists()]
        # Oldest first, so that a kill half-way leaves the head in place and not some older state.
        contents = [*(entry.path for entry in self.entries()), *contents]
        if not contents:
            return None
        home = self.path / EARLIER_RUNS
        aside = home / f"{len(list(home.glob('*'))) + 1:03d}-{time.strftime('%Y%m%d-%H%M%S')}"
        aside.mkdir(parents=True)
        for path in contents:
            path.rename(aside / path.name)
        sync(self.path)
        self._serial = 0
        return aside

    def skip_to(self, serial: int) -> None:
        """The next checkpoint gets a higher number than this, which another machine may have used."""
        self._serial = max(self._serial, serial)

    def add(
        self, content: Content, large: Mapping[int, Large], occasion: Occasion, enclose: Enclose | None = None
    ) -> Path:
        while True:
            path, moves = self._next_path(content), self._claim.moves
            try:
                write_checkpoint(path, content, large, occasion, self._writers, enclose)
                break
            except CannotWrite:
                if not self._ranks.decide("a failed checkpoint", functools.partial(self._has_moved, moves)):
                    raise
        if self._ranks.leads:
            # What cannot be read now may be the last one that is finite.
            with contextlib.suppress(Unreadable):
                self._prune()
        if self._writers.frozen:
            self._writers.frozen.settle(path)
        return path

    def keep_aside(self, present: Content, large: Mapping[int, Large]) -> str:
        path = self._next_path(present)
        write_checkpoint(path.parent / DISCARDED / path.name, present, large, Occasion(reason="aborted"), self._writers)
        return path.name

    def go_back(self, route: Route, since: Since, present_line: Callable[[], Line], kept_aside: str) -> None:
        """Make the route's start the head, durably. What it leaves can be had back only if its end was `kept_aside`."""

        def move() -> None:
            wanted, discarded, line = route.checkpoints(), self.path / DISCARDED, present_line()
            if not Path(route.start).exists():
                raise BusrunError(f"the checkpoint {route.start} has been deleted")
            leaving = [each for each in self.entries() if each.path.name not in wanted]
            try:
                if kept_aside:
                    note = line.replace(checkpoints=[*line.checkpoints, kept_aside]).to_json()
                    for folder in (discarded / kept_aside, *(each.path for each in leaving)):
                        write_atomically(folder / LINE, note.encode())
                with writing_since(self.path, since):
                    # These first, so that there is a checkpoint at every moment.
                    for entry in (each for each in entries_in(discarded) if each.path.name in wanted):
                        entry.path.rename(self.path / entry.path.name)
                    self._move(leaving, discarded)
            except OSError as error:
                raise CannotWrite(f"cannot move checkpoints in {self.path}: {error.strerror}") from error
            entries = entries_in(discarded)
            if kept_aside:
                unwanted = [each for each in entries[: -self._keep] if each.path.name not in line.checkpoints]
            else:
                unwanted = [each for each in entries if each.path.name in line.checkpoints]
            for entry in unwanted:
                _delete_unless_pinned(entry)

        self._ranks.decide("going back", move)

    def _head(self) -> Path | None:
        return next((entry.path for entry in reversed(self.entries())), None)

    def _has_moved(self, moves: int) -> bool:
        self.entries()  # Looks for the directory.
        return self._claim.moves != moves

    def _next_path(self, content: Content) -> Path:
        def choose() -> tuple[str, str | None]:
            self._serial += 1
            path = self.path
            return entry_name(self._serial, content["position"]["step"]), str(path) if self._claim.moves else None

        name, moved_to = self._ranks.decide("a checkpoint's name", choose)
        if moved_to and not self._ranks.leads:
            self._claim.point_to(Path(moved_to))
        return self.path / name

    def _check_is_shared(self) -> None:
        def leave_token() -> str:
            name = PARTIAL + os.urandom(8).hex()
            (self.path / name).mkdir()
            return name

        def look() -> None:
            # A network file system may take a moment.
            deadline = time.monotonic() + _SHARING_SECONDS
            while not os.access(token, os.W_OK):
                if time.monotonic() > deadline:
                    raise BusrunError(
                        f"{self.path} on {socket.gethostname()} is not the directory that rank 0 writes its "
                        "checkpoints to. Set checkpoint_dir to one on a file system that all ranks share."
                    )
                time.sleep(0.05)

        token = self.path / self._ranks.decide("the directory", leave_token)
        try:
            self._ranks.together("the directory", look)
        finally:
            if self._ranks.leads:
                token.rmdir()

    def _move(self, entries: list[Entry], folder: Path) -> None:
        # Newest first, so that after a kill half-way the head is still a state that the run went through.
        for entry in reversed(entries):
            folder.mkdir(exist_ok=True)
            entry.path.rename(folder / entry.path.name)
        sync(self.path)

    def _prune(self) -> None:
        described = [describe(entry) for entry in self.entries()]
        kept = entries_to_keep(described, self._keep, self.keep_every)
        for entry in (each.entry for each in described if each.entry not in kept):
            _delete_unless_pinned(entry)


def read_newest(directory: Path) -> tuple[Checkpoint | None, list[Entry]]:
    """The newest checkpoint that is whole, and the damaged ones after it."""
    damaged: dict[Entry, str] = {}
    for entry in reversed(entries_in(directory)):
        try:
            checkpoint = read_checkpoint(entry.path)
        except Damaged as error:
            damaged[entry] = f"{entry.path} is damaged: {error}"
            continue
        for problem in damaged.values():
            warn(f"the checkpoint {problem}. Falling back to the one at step {entry.step}.")
        return checkpoint, sorted(damaged)
    if damaged:
        raise BusrunError(
            f"no checkpoint in {directory} is readable:\n  " + "\n  ".join(damaged.values()) + "\n"
            f"Restore one from a backup, or {START_OVER}."
        )
    return None, []


def _check_renaming(directory: Path) -> None:
    trial = directory / f"{PARTIAL}trial"
    renamed = trial.with_name(f"{trial.name}-renamed")
    try:
        # Whatever keeps this from being made is told with the first checkpoint.
        with contextlib.suppress(OSError):
            trial.mkdir()
            (trial / STATE).touch()
        if trial.exists():
            trial.rename(renamed)
    except OSError as error:
        if error.errno not in FULL:
            raise BusrunError(
                f"a folder in {directory} cannot be renamed ({error.strerror}), as on a bucket that is mounted. "
                "That is how a checkpoint appears whole. Set checkpoint_dir to a local folder, and mirror to the "
                "bucket's URL."
            ) from None
    finally:
        for each in (trial, renamed):
            shutil.rmtree(each, ignore_errors=True)


def _delete_unless_pinned(entry: Entry) -> None:
    with contextlib.suppress(OSError, Unreadable):
        if not labels_of(entry):
            delete_checkpoint(entry.path)
