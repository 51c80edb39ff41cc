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

GROUP_BYTES = 24 * 1024
"""Of batches, for each key. That is about 1,000 rows, and so bounds what one damaged page can take."""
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


def row_group(batches: Sequence[RecordsEvent], is_wanted: Callable[[str], bool] = lambda _: True) -> RowGroupEvent:
    unpacked = [unpack_rows(each.rows) for each in batches]
    rows = list(itertools.chain.from_iterable(unpacked))
    steps, times, values = zip(*rows, strict=True) if rows else ((), (), ())
    keys_of_rows = list(map(tuple, values))
    shapes = {shape: number for number, shape in enumerate(dict.fromkeys(keys_of_rows))}
    keys = {key: place for place, key in enumerate(dict.fromkeys(itertools.chain.from_iterable(shapes)))}
    columns: dict[str, Any] = {key: [] for key in keys if is_wanted(key)}
    if len(shapes) == 1:
        columns = {key: map(operator.itemgetter(key), values) for key in columns}
    else:
        for key, value in itertools.chain.from_iterable(map(dict.items, values)):
            if key in columns:
                columns[key].append(value)
    head = Head(
        transposed("q", [each.seq for each in batches]),
        transposed("d", [each.time for each in batches]),
        transposed("q", [each.basis.number if each.basis else 0 for each in batches]),
        transposed("q", map(len, unpacked)),
        transposed("q", steps),
        transposed("d", times),
        transposed("q", map(shapes.__getitem__, keys_of_rows)),
        [[keys[key] for key in shape] for shape in shapes],
    )
    first = batches[0]
    return RowGroupEvent(
        seq=first.seq,
        worker=first.worker,
        rank=first.rank,
        branch=first.basis and first.basis.branch,
        first_step=min(steps, default=0),
        last_step=max(steps, default=0),
        keys=list(keys),
        head=zlib_ng.compress(msgpack.packb(head), _LEVEL),
        columns={key: _compress(transposed("d", list(column))) for key, column in columns.items()},
    )


def batches_in(group: RowGroupEvent) -> list[RecordsEvent]:
    """As they were, but for the values of any column that it lacks."""
    head = Head.of(group.head)
    columns = {key: numbers_in("d", zlib_ng.decompress(each)) for key, each in group.columns.items()}
    shapes = [[key for place in shape if (key := group.keys[place]) in columns] for shape in head.shapes]
    values: Iterator[dict[str, float]]
    if len(shapes) == 1 and columns:
        rows_of_values = zip(*(columns[key] for key in shapes[0]), strict=True)
        values = map(dict, map(zip, itertools.repeat(shapes[0]), rows_of_values))
    else:
        left = {key: iter(column) for key, column in columns.items()}
        values = ({key: next(left[key]) for key in shapes[n]} for n in numbers_in("q", head.shape_numbers))
    rows = zip(numbers_in("q", head.steps), numbers_in("d", head.times), values, strict=True)
    return [
        RecordsEvent(
            seq=seq,
            time=arrival,
            worker=group.worker,
            rank=group.rank,
            basis=Mark(group.branch, basis) if group.branch else None,
            rows=pack_rows(list(itertools.islice(rows, length))),
        )
        for seq, arrival, basis, length in zip(*map(numbers_in, "qdqq", head[:4]), strict=True)
    ]


def _keys_in_first_row(packed: bytes) -> int:
    unpacker = msgpack.Unpacker()
    unpacker.feed(packed)
    return len(unpacker.unpack()[2]) if unpacker.read_array_header() else 0


def _compress(planes: bytes) -> bytes:
    # A mantissa has no repeats to look for, and looking takes as long again.
    packer = zlib_ng.compressobj(_LEVEL, strategy=zlib_ng.Z_RLE)
    return packer.compress(planes) + packer.flush()
