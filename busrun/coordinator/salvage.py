"""The rows in a damaged SQLite file, found page by page with no use of its trees.

The format is that of sqlite.org/fileformat2.html. SQLite's own recovery is not part of Python's module.
"""

import contextlib
import mmap
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

PAGE_BYTES = 4096
_TABLE_LEAF = 13
_WAL_HEADER_BYTES, _FRAME_HEADER_BYTES = 32, 24
_MOST_LOCAL = PAGE_BYTES - 35
_LEAST_LOCAL = (PAGE_BYTES - 12) * 32 // 255 - 23
_INTEGER_BYTES = {1: 1, 2: 2, 3: 3, 4: 4, 5: 6, 6: 8}
_CONSTANTS = {0: None, 8: 0, 9: 1}

Value = int | str | bytes | None
Content = bytes | mmap.mmap
Place = tuple[Content, int]


def salvage_rows(database: Path) -> Iterator[tuple[int, list[Value]]]:
    """Each row's id and columns, of all tables. A row may come in several versions, and any may be wrong."""
    with _mapped(database) as main, _mapped(Path(f"{database}-wal")) as log:
        versions: list[tuple[int, Place]] = [
            (start // PAGE_BYTES + 1, (main, start)) for start in range(0, len(main), PAGE_BYTES)
        ]
        versions += _frames(log)
        newest = dict(versions)

        def read(place: Place) -> bytes:
            return place[0][place[1] : place[1] + PAGE_BYTES]

        for _, place in versions:
            yield from _rows_in(read(place), lambda number: read(newest[number]), len(newest))


@contextlib.contextmanager
def _mapped(path: Path) -> Iterator[Content]:
    if not (path.exists() and path.stat().st_size):
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content


def _frames(log: Content) -> Iterator[tuple[int, Place]]:
    """SQLite itself gives up all that follows a damaged one."""
    starts = range(_WAL_HEADER_BYTES, len(log) - _FRAME_HEADER_BYTES, _FRAME_HEADER_BYTES + PAGE_BYTES)
    # A log is written over from its start, and its salt tells the new frames from the old.
    salts = {log[16:24], *(log[start + 8 : start + 16] for start in starts[:3])}
    for start in starts:
        if log[start + 8 : start + 16] in salts:
            yield int.from_bytes(log[start : start + 4]), (log, start + _FRAME_HEADER_BYTES)


def _rows_in(page: bytes, read_page: Callable[[int], bytes], pages: int) -> Iterator[tuple[int, list[Value]]]:
    if page[0] != _TABLE_LEAF:
        return
    for cell in range(min(int.from_bytes(page[3:5]), PAGE_BYTES // 2)):
        with contextlib.suppress(LookupError, ValueError, struct.error):
            size, at = _varint(page, struct.unpack_from(">H", page, 8 + 2 * cell)[0])
            row_id, at = _varint(page, at)
            if size <= pages * PAGE_BYTES:
                yield row_id, _columns(_payload(page, at, size, read_page))


def _payload(page: bytes, at: int, size: int, read_page: Callable[[int], bytes]) -> bytes:
    local = size if size <= _MOST_LOCAL else _LEAST_LOCAL + (size - _LEAST_LOCAL) % (PAGE_BYTES - 4)
    local = local if local <= _MOST_LOCAL else _LEAST_LOCAL
    parts, following = [page[at : at + local]], page[at + local : at + local + 4]
    for _ in range(local, size, PAGE_BYTES - 4):
        overflow = read_page(int.from_bytes(following))
        following = overflow[:4]
        parts.append(overflow[4:])
    if len(payload := b"".join(parts)[:size]) < size:
        raise ValueError("the row is cut short")
    return payload


def _columns(record: bytes) -> list[Value]:
    header_end, at = _varint(record, 0)
    values: list[Value] = []
    start = header_end
    while at < header_end:
        kind, at = _varint(record, at)
        size = 0 if kind in _CONSTANTS else _INTEGER_BYTES[kind] if kind < 12 else (kind - 12) // 2
        content, start = record[start : start + size], start + size
        if kind < 12:
            values.append(_CONSTANTS[kind] if kind in _CONSTANTS else int.from_bytes(content, signed=True))
        else:
            values.append(content.decode() if kind % 2 else content)
    return values


def _varint(content: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index in range(at, at + 8):
        value = value << 7 | content[index] & 0x7F
        if content[index] < 0x80:
            return value, index + 1
    raise ValueError("no size or id of a journal's is that large")
