"""A batch whose rows all have the same keys, and so their numbers at the same places.

Its bytes can be checked, turned into columns and put back a stride at a time, with no object for any value. That is ten
times as fast as unpacking it.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgpack
import msgspec

LEAST_ROWS = 32
_WIDTH = 8
_LARGEST_STEPS = 2**8 - 1, 2**16 - 1, 2**32 - 1
"""Of each of MessagePack's widths."""

Planes = list[bytes]
"""Of some numbers: each one's lowest byte, then each one's next, and so on to the eighth."""


class Layout(NamedTuple):
    row: bytes
    """With 0 for every byte of a number."""
    places: list[range]
    """Of the step, the time and each value, from the lowest byte on."""

    @staticmethod
    def of(step: int, keys: Iterable[str]) -> "Layout | None":
        """None for a step that has no byte of its own to say how long it is."""
        largest = next((each for each in _LARGEST_STEPS if 128 <= step <= each), None)
        return _layout_of(largest, tuple(keys)) if largest else None


@functools.lru_cache(16)
def _layout_of(step: int, keys: tuple[str, ...]) -> Layout | None:
    packed = msgpack.packb(step)
    names = [msgpack.packb(key) for key in keys]
    row, places = b"\x93" + packed[:1] + bytes(len(packed) - 1), [range(len(packed), 1, -1)]
    opening = msgpack.Packer().pack_map_header(len(names))
    pieces, end = [row], len(row)
    for before in (b"", *(opening * (not number) + name for number, name in enumerate(names))):
        pieces.append(before + b"\xcb" + bytes(_WIDTH))
        end += len(pieces[-1])
        places.append(range(end - 1, end - 1 - _WIDTH, -1))
    return Layout(b"".join(pieces), places) if names else None


class Regular(NamedTuple):
    keys: tuple[str, ...]
    lengths: list[int]
    numbers: list[Planes]
    """The steps, the times, and the values of each key."""


def regular_keys(packed: bytes) -> tuple[str, ...] | None:
    """None for any other batch, which may also be malformed."""
    found = _joined([packed])
    return found and found[0]


def as_regular(batches: Sequence[bytes]) -> Regular | None:
    """Of all of them together, since a stride through a few rows costs as much as one through thousands."""
    if (found := _joined(batches)) is None:
        return None
    keys, layout, lengths, rows = found
    stride, zeros = len(layout.row), bytes(sum(lengths))
    numbers = [[rows[place::stride] for place in places] + [zeros] * (_WIDTH - len(places)) for places in layout.places]
    return Regular(keys, lengths, numbers)


def packed_again(layout: Layout, lengths: Sequence[int], numbers: Sequence[Planes]) -> Iterator[bytes]:
    rows, stride, packer = bytearray(layout.row) * sum(lengths), len(layout.row), msgpack.Packer()
    for places, planes in zip(layout.places, numbers, strict=True):
        for place, plane in zip(places, planes, strict=False):
            rows[place::stride] = plane
    for start, length in zip(itertools.accumulate(lengths, initial=0), lengths, strict=False):
        yield bytes(packer.pack_array_header(length) + rows[start * stride : (start + length) * stride])


def packed_series(key: str, steps: Sequence[int], times: Sequence[float], values: Sequence[float]) -> bytes | None:
    """Rows of one key, in rising steps. None if those differ in width."""
    layout = Layout.of(steps[0], [key])
    if layout is None or layout != Layout.of(steps[-1], [key]):
        return None
    planes = []
    for column, places in zip((steps, times, values), layout.places, strict=True):
        stride = 1 + len(places)
        packed = msgspec.msgpack.encode(column)[-stride * len(steps) :]
        planes.append([packed[place::stride] for place in range(len(places), 0, -1)])
    return next(packed_again(layout, [len(steps)], planes))


def _joined(batches: Sequence[bytes]) -> tuple[tuple[str, ...], Layout, list[int], bytes] | None:
    lengths, bodies = [], []
    try:
        for packed in batches:
            (unpacker := msgpack.Unpacker()).feed(packed)
            lengths.append(unpacker.read_array_header())
            bodies.append(packed[unpacker.tell() :])
        step, _, values = unpacker.unpack() if sum(lengths) >= LEAST_ROWS else (None, None, None)
    except (ValueError, TypeError, msgpack.UnpackException):
        return None
    if not (type(step) is int and type(values) is dict and all(type(key) is str for key in values)):
        return None
    if (layout := Layout.of(step, values)) is None or [*map(len, bodies)] != [n * len(layout.row) for n in lengths]:
        return None
    rows, count = b"".join(bodies), sum(lengths)
    rest, stride, zeros = bytearray(rows), len(layout.row), bytearray(count)
    for place in itertools.chain.from_iterable(layout.places):
        rest[place::stride] = zeros
    return (tuple(values), layout, lengths, rows) if rest == layout.row * count else None
