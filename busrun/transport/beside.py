"""Blobs for a peer that can reach the bus directory, and so the coordinator's store, with no socket in between."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from zlib_ng import zlib_ng

from busrun.protocol.messages import Blob
from busrun.protocol.names import new_id

# Small enough to still be in the processor's cache for its checksum.
_PART_BYTES = 512 * 1024


def write_blob(store: Path, pieces: Sequence[memoryview]) -> Blob:
    """May raise an OSError. Leaves nothing then, nor after Ctrl-C."""
    path, crc32 = store / new_id(), 0
    try:
        with path.open("xb") as file:
            for part in (
                each[start : start + _PART_BYTES] for each in pieces for start in range(0, len(each), _PART_BYTES)
            ):
                crc32 = zlib_ng.crc32(part, crc32)
                file.write(part)
    except BaseException:
        with contextlib.suppress(OSError):
            path.unlink()
        raise
    return Blob(id=path.name, size=sum(map(len, pieces)), crc32=crc32)


def read_blob(path: Path, content: memoryview) -> int:
    """Fills `content`, and returns its checksum."""
    crc32 = 0
    with path.open("rb") as file:
        for start in range(0, len(content), _PART_BYTES):
            part = content[start : start + _PART_BYTES]
            crc32 = zlib_ng.crc32(part[: file.readinto(part)], crc32)
    return crc32


def link_blob(store: Path, blob: Blob, path: Path) -> bool:
    """Whether `path` now has the whole of it. Otherwise there is no such file."""
    try:
        path.hardlink_to(store / blob.id)
    except OSError:
        return False
    if (path.stat().st_size, _checksum_of(path)) == (blob.size, blob.crc32):
        return True
    # The store may be a copy. A download must not write through the link.
    path.unlink()
    return False


def _checksum_of(path: Path) -> int:
    crc32 = 0
    with path.open("rb", buffering=0) as file:
        while part := file.read(_PART_BYTES):
            crc32 = zlib_ng.crc32(part, crc32)
    return crc32
