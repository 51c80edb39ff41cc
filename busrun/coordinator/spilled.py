"""What workers have spilled into the bus directory, on its way into the history."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from busrun.coordinator.effects import Publish, Remember
from busrun.coordinator.journal import Journal
from busrun.coordinator.roster import StoredMember
from busrun.coordinator.rows import published
from busrun.notices import say
from busrun.transport.directory import BusDirectory
from busrun.transport.spill import DamagedSegment, read_segment, remove_segment, segments_in


class Spilled(NamedTuple):
    path: Path
    events: list[Publish] = []
    member: StoredMember | None = None
    """For a worker that the journal may never have heard of."""
    damage: str | None = None


def read_spilled(directory: BusDirectory) -> Iterator[Spilled]:
    for path in segments_in(directory.spill):
        try:
            segment = read_segment(path)
        except DamagedSegment as error:
            yield Spilled(path, damage=str(error))
            continue
        if segment:
            told = segment.snapshot
            events = [published(each, told.worker, told.rank, segment.time) for each in segment.messages]
            yield Spilled(
                path, events, None if told.rank else StoredMember(incarnation=segment.incarnation, snapshot=told)
            )


def take_in_spilled(directory: BusDirectory, journal: Journal) -> None:
    """Raises as the journal does. What is left then waits for the next time."""
    strangers: dict[str, bool] = {}
    for path, events, member, damage in read_spilled(directory):
        if damage:
            journal.note_loss()
            say(damage)
        name = member.snapshot.worker if member else None
        if name and name not in strangers:
            strangers[name] = name not in journal.memory().get("member", {})
        journal.write(events, [Remember("member", name, member)] if member and name and strangers[name] else [])
        remove_segment(path, is_damaged=damage is not None)
