import contextlib
import sqlite3

import pytest

from busrun.coordinator.effects import DropBlobs, Remember
from busrun.coordinator.following import Source
from busrun.coordinator.journal import Journal
from busrun.coordinator.publisher import Publisher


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
    with contextlib.closing(Watched(tmp_path / "journal", writable=True)) as journal:
        Publisher(journal, order.append, order.append).work([Remember("source", "trainer", Source()), drop])
    assert order == ["write", drop]
