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


def members_in(journal: Journal) -> dict[str, StoredMember]:
    return {name: StoredMember.parse(each) for name, each in journal.memory().get("member", {}).items()}


def take_news(known: dict[str, StoredMember], spilled: StoredMember) -> bool:
    name = spilled.snapshot.worker
    if is_news := name not in known or spilled.supersedes(known[name]):
        known[name] = spilled
    return is_news


def take_in_spilled(directory: BusDirectory, journal: Journal) -> None:
    """Raises as the journal does. What is left then waits for the next time."""
    known: dict[str, StoredMember] | None = None
    for path, events, member, damage in read_spilled(directory):
        if damage:
            journal.note_loss()
            say(damage)
        if known is None:
            known = members_in(journal)
        news = [Remember("member", member.snapshot.worker, member)] if member and take_news(known, member) else []
        journal.write(events, news)
        remove_segment(path, is_damaged=damage is not None)
