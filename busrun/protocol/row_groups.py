"""Batches of records turned into compressed columns, and back. It needs no NumPy, which a coordinator never loads."""

import itertools
import operator
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgpack
from zlib_ng import zlib_ng

from busrun.protocol.events import RecordsEvent, RowGroupEvent
from busrun.protocol.records import Mark, pack_rows, unpack_rows
from busrun.protocol.regular_rows import LEAST_ROWS, Layout, as_regular, packed_again

GROUP_BYTES = 72 * 1024
"""Of batches, for each key. That is about 3,000 rows, and so bounds what one damaged page can take."""
_WIDTH = 8
_LEVEL = 2


class Head(NamedTuple):
    """All of a row group but its values. The numbers are as `transposed` gives them."""

    seqs: bytes
    arrivals: bytes
    bases: bytes
    lengths: bytes
    """These four have a number for each batch, and the next three one for each row."""
    steps: bytes
    times: bytes
    shape_numbers: bytes
    shapes: list[list[int]]
    """Each is the keys that a row has, in its order, as places among the group's."""

    @classmethod
    def of(cls, packed: bytes) -> "Head":
        return cls(*msgpack.unpackb(zlib_ng.decompress(packed)))


def transposed(code: str, numbers: Iterable[Any]) -> bytes:
    """All first bytes, then all second bytes, and so on. Those of an exponent or a counter are then alike."""
    items = array(code, numbers)
    if sys.byteorder == "big":
        items.byteswap()
    plain = items.tobytes()
    return b"".join([plain[place::_WIDTH] for place in range(_WIDTH)])


def numbers_in(code: str, planes: bytes) -> list[Any]:
    plain, count = bytearray(len(planes)), len(planes) // _WIDTH
    for place in range(_WIDTH):
        plain[place::_WIDTH] = planes[place * count : (place + 1) * count]
    items = array(code, plain)
    if sys.byteorder == "big":
        items.byteswap()
    return items.tolist()


def runs_of(
    events: Iterable[RecordsEvent], origin: Callable[[RecordsEvent], object] = lambda _: None
) -> Iterator[list[RecordsEvent]]:
    """The batches that make a group: consecutive ones of a rank, with one origin, that belong to one branch."""
    source = operator.attrgetter("worker", "rank")
    for _, run in itertools.groupby(
        sorted(events, key=source), lambda each: (source(each), origin(each), each.basis and each.basis.branch)
    ):
        batches = list(run)
        most = GROUP_BYTES * max(_keys_in_first_row(batches[0].rows), 1)
        numbers = [size // most for size in itertools.accumulate(len(each.rows) for each in batches)]
        for _, pairs in itertools.groupby(zip(numbers, batches, strict=True), operator.itemgetter(0)):
            yield [batch for _, batch in pairs]


class _Rows(NamedTuple):
    """Of several batches. The numbers are as `transposed` gives them."""

    lengths: list[int]
    steps: bytes
    times: bytes
    shapes: list[tuple[str, ...]]
    shape_numbers: bytes
    columns: dict[str, bytes]


def row_group(batches: Sequence[RecordsEvent], is_wanted: Callable[[str], bool] = lambda _: True) -> RowGroupEvent:
    rows = _regular_rows(batches, is_wanted) or _any_rows(batches, is_wanted)
    keys = {key: place for place, key in enumerate(dict.fromkeys(itertools.chain.from_iterable(rows.shapes)))}
    head = Head(
        transposed("q", [each.seq for each in batches]),
        transposed("d", [each.time for each in batches]),
        transposed("q", [each.basis.number if each.basis else 0 for each in batches]),
        transposed("q", rows.lengths),
        *(rows.steps, rows.times, rows.shape_numbers),
        [[keys[key] for key in shape] for shape in rows.shapes],
    )
    first, steps = batches[0], numbers_in("q", rows.steps)
    return RowGroupEvent(
        seq=first.seq,
        worker=first.worker,
        rank=first.rank,
        branch=first.basis and first.basis.branch,
        first_step=min(steps, default=0),
        last_step=max(steps, default=0),
        keys=list(keys),
        head=zlib_ng.compress(msgpack.packb(head), _LEVEL),
        columns={key: _compress(column) for key, column in rows.columns.items()},
    )


def _regular_rows(batches: Sequence[RecordsEvent], is_wanted: Callable[[str], bool]) -> _Rows | None:
    if (found := as_regular([each.rows for each in batches])) is None:
        return None
    steps, times, *values = found.numbers
    columns = {key: b"".join(planes) for key, planes in zip(found.keys, values, strict=True) if is_wanted(key)}
    shape_numbers = bytes(_WIDTH * sum(found.lengths))
    return _Rows(found.lengths, b"".join(steps), b"".join(times), [found.keys], shape_numbers, columns)


def _any_rows(batches: Sequence[RecordsEvent], is_wanted: Callable[[str], bool]) -> _Rows:
    unpacked = [unpack_rows(each.rows) for each in batches]
    rows = list(itertools.chain.from_iterable(unpacked))
    steps, times, values = zip(*rows, strict=True) if rows else ((), (), ())
    keys_of_rows = list(map(tuple, values))
    shapes = {shape: number for number, shape in enumerate(dict.fromkeys(keys_of_rows))}
    columns: dict[str, list[float]] = {key: [] for key in dict.fromkeys(itertools.chain(*shapes)) if is_wanted(key)}
    for key, value in itertools.chain.from_iterable(map(dict.items, values)):
        if key in columns:
            columns[key].append(value)
    return _Rows(
        *(list(map(len, unpacked)), transposed("q", steps), transposed("d", times), list(shapes)),
        transposed("q", [shapes[each] for each in keys_of_rows]),
        {key: transposed("d", column) for key, column in columns.items()},
    )


def batches_in(group: RowGroupEvent) -> list[RecordsEvent]:
    """As they were, but for the values of any column that it lacks."""
    head = Head.of(group.head)
    columns = {key: zlib_ng.decompress(each) for key, each in group.columns.items()}
    shapes = [[key for place in shape if (key := group.keys[place]) in columns] for shape in head.shapes]
    lengths = numbers_in("q", head.lengths)
    is_regular = len(shapes) == 1 and sum(lengths) >= LEAST_ROWS
    # The step takes as many bytes in each row only if it does in the first and in the last.
    layouts = [Layout.of(step, shapes[0]) for step in (group.first_step, group.last_step)] if is_regular else [None]
    if layouts[0] and layouts[0] == layouts[-1]:
        packed = _packed_regularly(layouts[0], lengths, [head.steps, head.times, *map(columns.__getitem__, shapes[0])])
    else:
        left = {key: iter(numbers_in("d", column)) for key, column in columns.items()}
        values = ({key: next(left[key]) for key in shapes[n]} for n in numbers_in("q", head.shape_numbers))
        rows = zip(numbers_in("q", head.steps), numbers_in("d", head.times), values, strict=True)
        packed = (pack_rows(list(itertools.islice(rows, length))) for length in lengths)
    return [
        RecordsEvent(
            seq=seq,
            time=arrival,
            worker=group.worker,
            rank=group.rank,
            basis=Mark(group.branch, basis) if group.branch else None,
            rows=each,
        )
        for seq, arrival, basis, each in zip(*map(numbers_in, "qdq", head[:3]), packed, strict=True)
    ]


def _packed_regularly(layout: Layout, lengths: Sequence[int], numbers: Sequence[bytes]) -> Iterator[bytes]:
    total = sum(lengths)
    starts = range(0, _WIDTH * total, total)
    return packed_again(layout, lengths, [[each[start : start + total] for start in starts] for each in numbers])


def _keys_in_first_row(packed: bytes) -> int:
    unpacker = msgpack.Unpacker()
    unpacker.feed(packed)
    return len(unpacker.unpack()[2]) if unpacker.read_array_header() else 0


def _compress(planes: bytes) -> bytes:
    # A mantissa has no repeats to look for, and looking takes as long again.
    packer = zlib_ng.compressobj(_LEVEL, strategy=zlib_ng.Z_RLE)
    return packer.compress(planes) + packer.flush()
