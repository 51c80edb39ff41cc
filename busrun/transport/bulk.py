"""Moving a blob of any size to or from the coordinator, in chunks that are small enough never to delay a command."""

import zlib
from collections.abc import Callable, Iterable, Iterator

from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import CHUNK_BYTES, Blob, Get, Put, new_id
from busrun.transport.channel import Channel

_WINDOW = 8


def upload(channel: Channel, pieces: Iterable[memoryview]) -> Blob:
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
    check_blob(blob, size, crc32)


def check_blob(blob: Blob, size: int, crc32: int) -> None:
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
