"""Records that the journal has turned into columns are the same records, also after damage and a kill."""

import contextlib
import json
import math
import multiprocessing
import os
import random
import shutil
import signal
import sqlite3
import struct

import numpy as np
import pytest

from busrun.coordinator import compacted, rows
from busrun.coordinator.journal import Journal
from busrun.coordinator.rows import published
from busrun.history.json_text import json_text
from busrun.protocol.events import RecordsEvent, RowGroupEvent, parse_events
from busrun.protocol.messages import Branch, Columns, Read, Records
from busrun.protocol.records import Mark, Record, pack_rows, unpack_rows
from busrun.protocol.regular_rows import regular_keys
from busrun.protocol.row_groups import batches_in, row_group
from busrun.transport.directory import BusDirectory
from tests.pure.records import history, plain_history, table

ODD = (math.nan, math.inf, -math.inf, -0.0, 5e-324, 1e300, 1e-7, 3.0)


@pytest.fixture
def small_spans(monkeypatch):
    monkeypatch.setattr(rows, "SPAN_BYTES", 6000)


def messy_run(seed, length=150):
    """Workers and ranks that take turns, with keys that come and go, steps logged twice, and aborts."""
    choose, events, steps = random.Random(seed), [], {}
    branches, marks = dict.fromkeys("ab"), {}
    for number in range(1, length):
        worker, rank = choose.choice([("a", 0), ("a", 0), ("a", 1), ("b", 0), ("scorer", 0)])
        trainer = "a" if worker == "scorer" else worker
        if branches[trainer] is None or choose.random() < 0.04:
            ancestors = [Mark(branches[trainer], number - choose.randrange(20) % number)] if branches[trainer] else []
            branches[trainer] = f"{trainer}{number}"
            events.append(published(Branch(branch=branches[trainer], ancestors=ancestors), trainer, 0, 0.0))
            steps = {source: max(step - 9, 0) for source, step in steps.items()}
        batch = []
        for _ in range(choose.randrange(8)):
            step = steps[worker, rank] = steps.get((worker, rank), 0) + choose.choice((0, 1, 1, 1))
            keys = choose.sample(["loss", "lr", "step", 'é "q"'], choose.randrange(5)) if seed % 2 else ["loss", "lr"]
            values = {key: choose.choice(ODD) if choose.random() < 0.1 else choose.random() for key in keys}
            batch.append((step, 1e9 + choose.random(), values))
        origin = f"{branches[trainer]}-{rank}"
        marks[worker, origin] = marks.get((worker, origin), 0) + choose.choice((1, 1, 2))
        basis = None if worker == "scorer" and seed % 3 == 0 else Mark(branches[trainer], number)
        message = Records(mark=Mark(origin, marks[worker, origin]), basis=basis, rows=pack_rows(batch))
        events.append(published(message, worker, rank, float(number)))
    return events


def opened(path, writable=True):
    return contextlib.closing(Journal(BusDirectory(path), writable))


def read(journal, after=0, **request):
    events, newest, lost = [], after + 1, 0
    while after < newest:
        page, after, newest, missing = journal.read(Read(after=after, **request))
        events, lost = events + parse_events(page), lost + missing
    return events, lost


def compact(journal):
    while journal.compact(1):
        pass


def bits(records):
    def of(values):
        return {key: struct.pack("d", value) for key, value in values.items()}

    return [(each.worker, each.rank, each.step, each.time, of(each.values)) for each in records]


@pytest.mark.parametrize("seed", range(6))
def test_a_subscriber_gets_the_same_events_from_any_cursor(tmp_path, small_spans, seed):
    with opened(tmp_path) as journal:
        journal.write(messy_run(seed), [])
        before, _ = read(journal)
        compact(journal)
        assert any(isinstance(each, RowGroupEvent) for each in read(journal, columns=Columns())[0])
        for cursor in range(0, len(before), 7):
            assert read(journal, cursor) == (before[cursor:], 0)
            as_columns, lost = read(journal, cursor, columns=Columns())
            assert (bits(history(as_columns)), lost) == (bits(plain_history(before[cursor:])), 0)
        assert read(journal, target=["b"], kinds=["records"])[0] == [
            each for each in before if (each.worker, each.kind) == ("b", "records")
        ]


@pytest.mark.parametrize("seed", range(6))
def test_a_table_has_what_was_asked_for(tmp_path, small_spans, seed):
    with opened(tmp_path) as journal:
        journal.write(messy_run(seed), [])
        before, _ = read(journal)
        compact(journal)
        wanted = {"metrics": ["lo*", 'é "q"'], "first_step": 20, "last_step": 45}
        everything, some = (read(journal, columns=Columns(**each))[0] for each in ({}, wanted))
    assert bits(history(everything, abandoned=True)) == bits(plain_history(before, abandoned=True)) != []
    expected = [
        (*record[:3], chosen)
        for record in bits(plain_history(before))
        if 20 <= record[2] <= 45 and (chosen := {k: v for k, v in record[4].items() if k in ("loss", 'é "q"')})
    ]
    assert [(*each[:3], each[4]) for each in bits(history(some, **wanted))] == expected != []
    assert not any("lr" in each.columns for each in some if isinstance(each, RowGroupEvent))

    lines = map(json.loads, b"".join(json_text(table(everything))).splitlines())
    printed = [Record(**line | {"values": {k: float(v) for k, v in line["values"].items()}}) for line in lines]
    assert bits(printed) == bits(plain_history(before))
    arrays = table(everything).arrays()
    np.testing.assert_array_equal(arrays["loss"], [each.values.get("loss", math.nan) for each in printed])
    assert list(zip(*(arrays[key] for key in ("worker", "rank", "step", "time")), strict=True)) == [
        each[:4] for each in bits(printed)
    ]
    assert ("values.step" in arrays) == bool(seed % 2)


@pytest.mark.parametrize("first_step", [0, 128, 200, 65_500, 2**32 - 40, 2**40])
@pytest.mark.parametrize("keys", [[], ["loss"], ["é" * 40, *"abcdefghijklmnopq"]], ids=len)
def test_long_batches_of_like_rows_come_back_byte_for_byte(first_step, keys):
    choose, place = random.Random(0), {"time": 0, "worker": "a", "rank": 0, "basis": None}
    steps = [range(start, start + 35) for start in (first_step, first_step + 35)]
    packed = [pack_rows([(n, choose.random(), {key: choose.choice(ODD) for key in keys}) for n in x]) for x in steps]
    batches = [RecordsEvent(seq=seq, rows=each, **place) for seq, each in enumerate(packed)]
    assert bool(regular_keys(packed[0])) == (bool(keys) and 128 <= first_step < 2**32)
    assert batches_in(row_group(batches)) == batches
    assert bits(history(batches)) == bits(plain_history(batches))


def test_a_batch_passes_as_regular_only_if_it_is_sound():
    packed = pack_rows([(step, 0.5, {"a": 1.0, "b": 2.0}) for step in range(300, 340)])
    passed = 0
    for at in range(len(packed)):
        changed = packed[:at] + bytes([packed[at] ^ 0x41]) + packed[at + 1 :]
        if regular_keys(changed):
            passed += 1
            assert [(type(x[0]), type(x[1]), *map(type, x[2].values())) for x in unpack_rows(changed)] == [
                (int, *[float] * 3)
            ] * 40
    assert passed == 40 * (2 + 3 * 8)


def test_a_batch_that_comes_again_is_stored_once_and_a_late_one_is_stored(tmp_path, small_spans):
    events = messy_run(0)
    late = [each for each in events if each.event.kind == "records"][40]
    with opened(tmp_path) as journal:
        journal.write([each for each in events if each is not late], [])
        compact(journal)
        assert [each for each in events if not journal.has(each.once)] == [late]
        journal.write(events, [])
        assert len(read(journal)[0]) == len(events)


@pytest.mark.parametrize(("rows_in_batch", "batches"), [(1000, 30), (1, 10_000)], ids=["fast steps", "slow steps"])
def test_a_random_double_takes_less_than_ten_bytes(tmp_path, rows_in_batch, batches):
    choose, keys = random.Random(0), [f"train/metric_{number}" for number in range(10)]

    def batch(number):
        steps = range(number * rows_in_batch, (number + 1) * rows_in_batch)
        packed = pack_rows([(n, 1.8e9 + n + choose.random(), {key: choose.random() for key in keys}) for n in steps])
        mark = Mark("0123456789abcdef01234567", number)
        return published(Records(mark=mark, basis=mark, rows=packed), "trainer", 0, 1.8e9 + number + choose.random())

    with opened(tmp_path) as journal:
        journal.write([*map(batch, range(batches)), published(Branch(branch="b", ancestors=[]), "other", 0, 0.0)], [])
        journal.shrink()
    assert sum(each.stat().st_size for each in tmp_path.iterdir()) < 10 * len(keys) * rows_in_batch * batches


def test_damage_to_columns_gives_no_wrong_value_and_is_told(tmp_path, small_spans):
    (tmp_path / "whole").mkdir()
    with opened(tmp_path / "whole") as journal:
        journal.write(messy_run(1, length=300), [])
        whole = {each.seq: each for each in read(journal)[0] if isinstance(each, RecordsEvent)}
        compact(journal)
    content, choose, least = (tmp_path / "whole" / "journal.sqlite").read_bytes(), random.Random(0), len(whole)
    pages = [(start, b"\xa5" * 4096) for start in range(0, len(content), 4096)]
    flips = [(at, bytes([content[at] ^ 1 << choose.randrange(8)])) for at in choose.sample(range(len(content)), 30)]
    for number, (start, harm) in enumerate(pages + flips):
        copy = shutil.copytree(tmp_path / "whole", tmp_path / str(number))
        (copy / "journal.sqlite").write_bytes(content[:start] + harm + content[start + len(harm) :])
        with opened(copy, writable=number % 2 == 0) as journal:
            events, lost = read(journal)
        found = [each for each in events if isinstance(each, RecordsEvent)]
        assert len({each.seq for each in found}) == len(found)
        for event in found:
            for part, record in zip(bits(event.records()), bits(whole[event.seq].records()), strict=True):
                assert part[:4] == record[:4] and part[4].items() <= record[4].items()
        intact = sum(each == whole[each.seq] for each in found)
        assert len(whole) - intact <= lost
        least = min(least, intact)
    assert 0.4 * len(whole) < least < len(whole)


def as_format_1(path):
    with contextlib.closing(sqlite3.connect(path / "journal.sqlite")) as database:
        database.executescript("DROP TABLE row_groups; DROP TABLE chunks; PRAGMA user_version = 1")


def migrate_until(path, statements):
    """Killed before that statement."""
    connect, left = sqlite3.connect, iter(range(statements))

    def traced(*arguments, **keywords):
        database = connect(*arguments, **keywords)
        database.set_trace_callback(lambda _: next(left, None) is None and os.kill(os.getpid(), signal.SIGKILL))
        return database

    sqlite3.connect = traced
    with opened(path) as journal:
        compact(journal)
        journal.compact_all()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_kill_at_any_point_of_the_migration_loses_nothing(tmp_path, small_spans):
    (old := tmp_path / "old").mkdir()
    with opened(old) as journal:
        journal.write(messy_run(1, length=60), [])
        before = read(journal)
    as_format_1(old)
    content = (old / "journal.sqlite").read_bytes()
    with opened(old, writable=False) as journal:
        assert read(journal) == before
    assert (old / "journal.sqlite").read_bytes() == content
    for statements in [*range(12), *range(12, 1000, 17)]:
        copy = shutil.copytree(old, tmp_path / str(statements))
        (child := multiprocessing.get_context("fork").Process(target=migrate_until, args=(copy, statements))).start()
        child.join()
        for writable in (False, True):
            with opened(copy, writable) as journal:
                assert read(journal) == before
        if child.exitcode == 0:
            break
    with contextlib.closing(sqlite3.connect(copy / "journal.sqlite")) as database:
        assert statements > 100 and child.exitcode == 0 and compacted.end_of(database) == len(before[0]) - 1
