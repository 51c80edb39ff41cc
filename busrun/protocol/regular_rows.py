"""A batch whose rows all have the same keys, and so their numbers at the same places.

Its bytes can be checked, turned into columns and put back a stride at a time, with no object for any value. That is ten
times as fast as unpacking it.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgpack

LEAST_ROWS = 32
_WIDTH = 8

Planes = list[bytes]
"""Of some numbers: each one's lowest byte, then each one's next, and so on to the eighth."""


class Layout(NamedTuple):
    row: bytes
    """With 0 for every byte of a number."""
    places: list[range]
    """Of the step, the time and each value, from the lowest byte on."""

    @classmethod
    def of(cls, step: int, keys: Iterable[str]) -> "Layout | None":
        """None for a step that has no byte of its own to say how long it is."""
        if not 128 <= step < 2**32:
            return None
        packed = msgpack.packb(step)
        names = [msgpack.packb(key) for key in keys]
        row, places = b"\x93" + packed[:1] + bytes(len(packed) - 1), [range(len(packed), 1, -1)]
        opening = msgpack.Packer().pack_map_header(len(names))
        pieces, end = [row], len(row)
        for before in (b"", *(opening * (not number) + name for number, name in enumerate(names))):
            pieces.append(before + b"\xcb" + bytes(_WIDTH))
            end += len(pieces[-1])
            places.append(range(end - 1, end - 1 - _WIDTH, -1))
        return cls(b"".join(pieces), places) if names else None


class Regular(NamedTuple):
    keys: tuple[str, ...]
    length: int
    numbers: list[Planes]
    """The steps, the times, and the values of each key."""


def as_regular(packed: bytes) -> Regular | None:
    """None for any other, which may also be malformed."""
    unpacker = msgpack.Unpacker()
    unpacker.feed(packed)
    try:
        count, start = unpacker.read_array_header(), unpacker.tell()
        step, _, values = unpacker.unpack() if count >= LEAST_ROWS else (None, None, None)
    except (ValueError, TypeError, msgpack.UnpackException):
        return None
    if not (type(step) is int and type(values) is dict and all(type(key) is str for key in values)):
        return None
    if (layout := Layout.of(step, values)) is None or len(packed) - start != count * len(layout.row):
        return None
    rest, stride, zeros = bytearray(packed[start:]), len(layout.row), bytearray(count)
    numbers = []
    for places in layout.places:
        numbers.append([packed[start + place :: stride] for place in places] + [bytes(count)] * (_WIDTH - len(places)))
        for place in places:
            rest[place::stride] = zeros
    return Regular(tuple(values), count, numbers) if rest == layout.row * count else None


def packed_again(layout: Layout, count: int, numbers: Sequence[Planes]) -> bytes:
    rows, stride = bytearray(layout.row) * count, len(layout.row)
    for places, planes in zip(layout.places, numbers, strict=True):
        for place, plane in zip(places, planes, strict=False):
            rows[place::stride] = plane
    return bytes(msgpack.Packer().pack_array_header(count) + rows)
