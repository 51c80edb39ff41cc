"""Moving a blob of any size to or from the coordinator, in chunks that are small enough never to delay a command."""

import contextlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import CHUNK_BYTES, Blob, Get, Put, new_id
from busrun.transport import beside
from busrun.transport.channel import Broken, Channel

_WINDOW = 8


def upload(channel: Channel, pieces: Sequence[memoryview]) -> Blob:
    return _put_beside(channel, pieces) or _put_in_chunks(channel, pieces)


def _put_beside(channel: Channel, pieces: Sequence[memoryview]) -> Blob | None:
    if (directory := channel.bus.directory) is None:
        return None
    try:
        blob = beside.write_blob(directory.weights, pieces)
    except OSError:
        return None
    is_stored = False
    try:
        # The directory may be a copy of the coordinator's, or one that it sees late and in part.
        is_stored = bool(channel.ask(Get(blob=blob.id, offset=max(blob.size - 1, 0))).data)
    except Broken:
        raise
    except BusrunError:
        pass
    finally:
        if not is_stored:
            with contextlib.suppress(OSError):
                (directory.weights / blob.id).unlink()
    return blob if is_stored else None


def _put_in_chunks(channel: Channel, pieces: Iterable[memoryview]) -> Blob:
    blob_id, size, crc32 = new_id(), 0, 0

    def puts() -> Iterator[Put]:
        nonlocal size, crc32
        for chunk in _chunks(pieces):
            yield Put(blob=blob_id, offset=size, data=chunk)
            size += len(chunk)
            crc32 = zlib.crc32(chunk, crc32)

    for _ in channel.ask_many(puts(), _WINDOW):
        pass
    return Blob(id=blob_id, size=size, crc32=crc32)


def download(channel: Channel, blob: Blob) -> bytearray:
    if directory := channel.bus.directory:
        with contextlib.suppress(OSError):
            content, crc32 = beside.read_blob(directory.weights / blob.id)
            # In a copy of the directory it may be cut short, while the coordinator has all of it.
            if (len(content), crc32) == (blob.size, blob.crc32):
                return content
    # Grown as chunks arrive, so that a wrong size in a message cannot claim memory.
    content = bytearray()
    download_to(channel, blob, content.extend)
    return content


def download_to(channel: Channel, blob: Blob, write: Callable[[bytes], object]) -> None:
    size, crc32 = 0, 0
    gets = (Get(blob=blob.id, offset=offset) for offset in range(0, blob.size, CHUNK_BYTES))
    for _, reply in channel.ask_many(gets, _WINDOW):
        if not reply.data:
            break
        write(reply.data)
        size += len(reply.data)
        crc32 = zlib.crc32(reply.data, crc32)
    if (size, crc32) != (blob.size, blob.crc32):
        raise BusrunError("the weights were damaged in the bus directory: their checksum does not match.")


def _chunks(pieces: Iterable[memoryview]) -> Iterator[bytes]:
    """Small pieces are joined and large ones are cut, so that every chunk but the last is full."""
    parts: list[memoryview] = []
    room = CHUNK_BYTES
    for piece in pieces:
        while len(piece) >= room:
            yield b"".join([*parts, piece[:room]])
            piece, parts, room = piece[room:], [], CHUNK_BYTES
        parts.append(piece)
        room -= len(piece)
    if room < CHUNK_BYTES:
        yield b"".join(parts)
