"""The ways back to a step: a checkpoint before it, and the commands to make again from there.

A line is one course that the run has taken. The present one has the checkpoints in the directory, and each discarded
checkpoint has a note of its own.
"""

import contextlib
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import NamedTuple

from busrun.checkpoint.manifest import (
    DISCARDED,
    FORMAT,
    Damaged,
    Entry,
    check_files,
    entries_in,
    labels_of,
    read_manifest,
)
from busrun.checkpoint.since import Since
from busrun.files import MISSING, Unreadable, read_patiently
from busrun.notices import say
from busrun.protocol.errors import BusrunError
from busrun.protocol.model import Invalid, Model
from busrun.protocol.names import listing
from busrun.protocol.records import Mark

LINE = "line.json"


class Line(Model, kw_only=True):
    format: int = FORMAT
    checkpoints: list[str]
    """Their names, oldest first."""
    last_step: int
    since: Since
    lineage: list[Mark] = []
    """Of its records."""


class Kept(NamedTuple):
    entry: Entry
    labels: Sequence[str] = ()
    after_command: bool = False
    is_finite: bool = True


class Route(Model):
    line: Line
    start: str
    """The path of the checkpoint."""
    serial: int
    step: int

    def checkpoints(self) -> list[str]:
        """Those that the run has once it has gone back."""
        return self.line.checkpoints[: self.line.checkpoints.index(Path(self.start).name) + 1]


class Reach:
    """Pure."""

    def __init__(self, present: Line, discarded: Sequence[Line], kept: Sequence[Kept]) -> None:
        """The newest discarded line comes first."""
        self._present, self._discarded = present, discarded
        self._kept = {each.entry.path.name: each for each in kept}

    def route_to(self, place: int | str | None) -> Route:
        """To a step, a label, a checkpoint's name, or else the newest checkpoint whose weights are finite."""
        if isinstance(place, str):
            named = (each for name, each in self._kept.items() if place == name or place in each.labels)
            if (start := next(named, None)) is None:
                labels = [label for each in self._kept.values() for label in each.labels]
                raise BusrunError(f"no checkpoint has the label {place}; there are {listing(labels) or 'no pins'}")
            return self.route_from(start.entry)
        if place is None:
            finite = [each for each in self._along(self._present) if each.is_finite]
            if not finite:
                raise BusrunError("it has no checkpoint with finite weights")
            return self.route_from(([each for each in finite if not each.after_command] or finite)[-1].entry)
        line = next((each for each in (self._present, *self._discarded) if place <= each.last_step), None)
        if line is None:
            now, furthest = self._present.last_step, max((each.last_step for each in self._discarded), default=0)
            kept = (
                f"what was discarded can be had back up to step {furthest}"
                if furthest > now
                else "nothing later is kept"
            )
            raise BusrunError(f"it has come only to step {now}, and {kept}")
        before = [each for each in self._along(line) if each.entry.step <= place]
        # What commands have changed at that step comes after it.
        starts = [each for each in before if each.entry.step < place or not each.after_command]
        return self._route(line, starts or before, place)

    def route_with_commands(self, step: int, is_finite: bool = False) -> Route:
        """To a step of the present line, with all that was changed at it."""
        before = [each for each in self._along(self._present) if each.entry.step <= step]
        return self._route(self._present, [each for each in before if each.is_finite or not is_finite], step)

    def without(self, damaged: Container[str]) -> "Reach":
        return Reach(self._present, self._discarded, [each for name, each in self._kept.items() if name not in damaged])

    def route_from(self, start: Entry) -> Route:
        alone = Line(checkpoints=[start.path.name], last_step=start.step, since=Since())
        line = next(each for each in (self._present, *self._discarded, alone) if start.path.name in each.checkpoints)
        return Route(line=line, start=str(start.path), serial=start.serial, step=start.step)

    def _route(self, line: Line, starts: Sequence[Kept], step: int) -> Route:
        if not starts:
            oldest = next((f"is of step {each.entry.step}" for each in self._along(line)), "has been deleted")
            raise BusrunError(f"step {step} is out of reach: the oldest checkpoint that is kept {oldest}")
        start = starts[-1].entry
        if lost := [at for serial, at in line.since.breaks if serial > start.serial and at < step]:
            later = next((each.entry.step for each in self._along(line) if each.entry.step > step), line.last_step)
            raise BusrunError(
                f"step {step} is out of reach: a `load` or a `call` at step {lost[0]} cannot be made again, and its "
                f"checkpoint was pruned. Go back to {lost[0]} or before, or to {later}"
            )
        return Route(line=line, start=str(start.path), serial=start.serial, step=step)

    def _along(self, line: Line) -> list[Kept]:
        return [self._kept[name] for name in line.checkpoints if name in self._kept]


def describe(entry: Entry) -> Kept:
    try:
        manifest = read_manifest(entry.path)
    except Unreadable:
        raise
    except BusrunError:
        return Kept(entry, labels_of(entry), is_finite=False)
    return Kept(entry, labels_of(entry), manifest.after_command, manifest.finite)


def route_past_damage(reach: Reach, choose: Callable[[Reach], Route]) -> Route:
    """From an earlier checkpoint if the nearest is damaged. It is only further to go."""
    damaged: set[str] = set()
    while True:
        route = choose(reach.without(damaged))
        try:
            check_files(Path(route.start))
        except Damaged as error:
            say(f"the checkpoint {route.start} is damaged, since {error}. An earlier one is tried.")
            damaged.add(Path(route.start).name)
        else:
            return route


def present_line(directory: Path, step: int, since: Since, lineage: Sequence[Mark] = ()) -> Line:
    names = [each.path.name for each in entries_in(directory)]
    return Line(checkpoints=names, last_step=step, since=since, lineage=list(lineage))


def read_reach(directory: Path, present: Line) -> Reach:
    discarded, lines = entries_in(directory / DISCARDED), []
    for entry in reversed(discarded):
        # Without its note, a checkpoint is a line by itself.
        with contextlib.suppress(*MISSING, Invalid):
            lines.append(Line.from_json(read_patiently(entry.path / LINE, Path.read_bytes)))
    return Reach(present, lines, [describe(each) for each in (*entries_in(directory), *discarded)])
