"""Moving a blob of any size to or from the coordinator, in chunks that are small enough never to delay a command."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from zlib_ng import zlib_ng

from busrun.memory import reserve
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Blob, Chunk, Get, Put
from busrun.protocol.names import new_id
from busrun.transport import beside
from busrun.transport.channel import Broken, Channel
from busrun.transport.pace import Pace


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
    blob_id, size, crc32, pace = new_id(), 0, 0, Pace()

    def puts() -> Iterator[Put]:
        nonlocal size, crc32
        for chunk in _chunks(pieces, pace.chunk_bytes):
            yield Put(blob=blob_id, offset=size, data=chunk)
            size += len(chunk)
            crc32 = zlib_ng.crc32(chunk, crc32)

    for put, reply in channel.ask_many(puts(), pace.window):
        pace.note(len(put.data), reply.allowance)
    return Blob(id=blob_id, size=size, crc32=crc32)


def download(channel: Channel, blob: Blob) -> memoryview:
    content, filled = reserve(blob.size), 0
    if directory := channel.bus.directory:
        with contextlib.suppress(OSError):
            # In a copy of the directory it may be cut short, while the coordinator has all of it.
            if beside.read_blob(directory.weights / blob.id, content) == blob.crc32:
                return content

    def append(chunk: Chunk) -> None:
        nonlocal filled
        content[filled : filled + len(chunk)] = chunk
        filled += len(chunk)

    download_to(channel, blob, append)
    return content


def download_to(channel: Channel, blob: Blob, write: Callable[[Chunk], object]) -> None:
    crc32, pace = 0, Pace()

    def gets() -> Iterator[Get]:
        offset = 0
        while offset < blob.size:
            yield (get := Get(blob=blob.id, offset=offset, size=pace.chunk_bytes()))
            offset += get.size

    for _, reply in channel.ask_many(gets(), pace.window):
        pace.note(len(reply.data), reply.allowance)
        if not reply.data or pace.moved > blob.size:
            break
        write(reply.data)
        crc32 = zlib_ng.crc32(reply.data, crc32)
    if (pace.moved, crc32) != (blob.size, blob.crc32):
        raise BusrunError("the weights were damaged in the bus directory: their checksum does not match.")


def _chunks(pieces: Iterable[memoryview], next_size: Callable[[], int]) -> Iterator[Chunk]:
    """Small pieces are joined and large ones are cut, so that every chunk but the last is full."""
    parts: list[memoryview] = []
    room = next_size()
    for piece in pieces:
        while len(piece) >= room:
            yield b"".join([*parts, piece[:room]]) if parts else piece[:room]
            piece, parts, room = piece[room:], [], next_size()
        parts += [piece] if piece else []
        room -= len(piece)
    if parts:
        yield b"".join(parts)
