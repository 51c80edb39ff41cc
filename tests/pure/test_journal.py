"""A damaged journal loses what was damaged, says so, and goes on."""

import contextlib
import random
import shutil
import sqlite3
import typing

import pytest

from busrun.coordinator.alerts import Told
from busrun.coordinator.effects import Remember, Topic
from busrun.coordinator.following import Source
from busrun.coordinator.journal import Journal
from busrun.coordinator.rows import _TOPICS, published
from busrun.protocol.errors import BusrunError
from busrun.protocol.events import parse_events
from busrun.protocol.messages import Branch, Read, Records
from busrun.protocol.records import Mark, pack_rows
from busrun.transport.directory import BusDirectory
from tests.pure.records import history
from tests.support import every_other

PAGE, BATCHES = 4096, 60


def batch(number):
    # Some take several pages.
    rows = [(number, 0.0, {f"key{each}": number + each / 7 for each in range(1 + 600 * (number % 9 == 0) + number)})]
    return published(Records(mark=Mark("b", number), basis=Mark("b", number), rows=pack_rows(rows)), "trainer", 0, 0.0)


def read(directory, writable):
    events, cursor, newest, lost = [], 0, 1, 0
    with contextlib.closing(Journal(BusDirectory(directory), writable)) as journal:
        journal.memory()
        while cursor < newest:
            page, cursor, newest, missing = journal.read(Read(after=cursor))
            events, lost = events + parse_events(page), lost + missing
        if writable:
            journal.write([batch(1000)], [])
            assert journal.read(Read(after=cursor)).events[-1]["rows"] == batch(1000).event.rows
    return {each.step: each.values for each in history(events)}, lost


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """As a kill leaves it, with all in the log, and as an orderly end does."""
    home = tmp_path_factory.mktemp("journals")
    (home / "ended").mkdir()
    with contextlib.closing(Journal(BusDirectory(home / "ended"), writable=True)) as journal:
        opening = published(Branch(branch="b", ancestors=[]), "trainer", 0, 0.0)
        journal.write([opening], [Remember("source", "trainer", Source(branch="b"))])
        for number in range(1, BATCHES + 1):
            journal.write([batch(number)], [])
        shutil.copytree(home / "ended", home / "killed", ignore=shutil.ignore_patterns("*-shm"))
    whole, lost = read(home / "ended", writable=False)
    assert (len(whole), lost) == (BATCHES, 0)
    return home, whole


def check(directory, whole, most_lost):
    for writable in (False, True):
        found, lost = read(directory, writable)
        assert found == {step: whole[step] for step in found}
        assert len(whole) - len(found) <= min(lost, most_lost)
    return len(found)


@pytest.mark.parametrize("filling", every_other([b"\0", b"\xa5"]))
def test_any_page_loses_its_own_events_only(stored, tmp_path, filling):
    home, whole = stored
    size, kept = (home / "ended" / "journal.sqlite").stat().st_size, []
    for start in range(0, size, PAGE):
        copy = shutil.copytree(home / "ended", tmp_path / str(start))
        with (copy / "journal.sqlite").open("r+b") as file:
            file.seek(start)
            file.write(filling * PAGE)
        kept.append(check(copy, whole, most_lost=16))
    assert kept[:2] == [BATCHES] * 2, "the header and the tree's root have no events"
    assert min(kept) < BATCHES


@pytest.mark.parametrize(("kind", "name"), every_other([("ended", "journal.sqlite"), ("killed", "journal.sqlite-wal")]))
def test_a_changed_byte_never_gives_a_wrong_value(stored, tmp_path, kind, name):
    (home, whole), choose = stored, random.Random(0)
    for number in range(40):
        path = shutil.copytree(home / kind, tmp_path / str(number)) / name
        content = bytearray(path.read_bytes())
        content[choose.randrange(len(content))] ^= 1 << choose.randrange(8)
        path.write_bytes(content)
        check(path.parent, whole, most_lost=16)


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.9])
def test_a_truncated_journal_keeps_its_beginning(stored, tmp_path, share):
    home, whole = stored
    path = shutil.copytree(home / "ended", tmp_path / "bus") / "journal.sqlite"
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    assert BATCHES * (share - 0.2) <= check(path.parent, whole, most_lost=BATCHES) < BATCHES


@pytest.mark.parametrize("writable", [False, True])
def test_a_journal_of_a_later_format_is_refused_and_left_alone(tmp_path, writable):
    with contextlib.closing(sqlite3.connect(tmp_path / "journal.sqlite")) as database:
        database.execute("PRAGMA user_version = 3")
    with pytest.raises(BusrunError, match="format version 3"):
        read(tmp_path, writable)
    assert [each.name for each in tmp_path.glob("journal*")] == ["journal.sqlite"]


def test_what_alerts_have_told_is_remembered_and_is_no_damage(tmp_path):
    told = Told(incarnation="one", condition="stalled")
    with contextlib.closing(Journal(BusDirectory(tmp_path), writable=True)) as journal:
        journal.write([], [Remember("alert", "trainer", told)])
    with contextlib.closing(Journal(BusDirectory(tmp_path), writable=True)) as journal:
        assert journal.memory() == {"alert": {"trainer": told.as_dict()}}
    assert not list(tmp_path.glob("*damaged*"))
    assert set(_TOPICS) == set(typing.get_args(Topic))
