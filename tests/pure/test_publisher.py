import contextlib
import os
import sqlite3
import time

import pytest

from busrun.coordinator.directory_guard import DirectoryGuard
from busrun.coordinator.effects import DropBlobs, Remember
from busrun.coordinator.following import Source
from busrun.coordinator.journal import Journal
from busrun.coordinator.publisher import Publisher, Reading
from busrun.coordinator.store import ABANDONED_SECONDS, Store, Sweep, Transfer
from busrun.protocol.messages import Put, Read
from busrun.transport.directory import BusDirectory


@pytest.mark.parametrize("is_full", [False, True])
def test_blobs_are_deleted_after_the_write_that_forgets_them_has_been_tried(tmp_path, is_full):
    order = []

    class Watched(Journal):
        def write(self, *items):
            order.append("write")
            if is_full:
                raise sqlite3.OperationalError("database or disk is full")
            super().write(*items)

    drop = DropBlobs(frozenset({"blob"}))
    with contextlib.closing(DirectoryGuard(BusDirectory(tmp_path))) as guard:
        guard.journal = Watched(guard.directory, writable=True)
        Publisher(guard, order.append, order.append).work([Remember("source", "trainer", Source()), drop])
    assert order == ["write", drop]


def test_a_reader_is_told_while_the_journal_cannot_be_written(tmp_path):
    class Full(Journal):
        def write(self, *_):
            raise sqlite3.OperationalError("database or disk is full")

    answers = []
    with contextlib.closing(DirectoryGuard(BusDirectory(tmp_path))) as guard:
        guard.journal = Full(guard.directory, writable=True)
        publisher = Publisher(guard, answers.append, answers.append)
        publisher.work([Reading(b"a", Read()), Remember("source", "trainer", Source())])
        publisher.work([Reading(b"a", Read())])
    assert [each.message.type for each in answers] == ["reply", "progress", "reply"]


def test_only_old_blobs_that_nobody_uses_are_swept(tmp_path):
    store = Store(BusDirectory(tmp_path), lambda _: None)
    store.work([Transfer(b"a", Put(blob=name, offset=0, data=b"w")) for name in ("used", "abandoned", "new")])
    for name in ("used", "abandoned"):
        os.utime(tmp_path / "weights" / name, (0, time.time() - ABANDONED_SECONDS - 1))
    store.work([Sweep(frozenset({"used"}))])
    assert sorted(each.name for each in (tmp_path / "weights").iterdir()) == ["new", "used"]
