"""Messages to frames and back. A message is a msgpack map with the protocol's version, and maybe a chunk behind it."""

import re
from collections.abc import Sized
from typing import Any, TypeVar, get_args

import msgpack
import msgspec

from busrun.protocol import messages
from busrun.protocol.errors import BusrunError, Malformed, UsageError, WrongVersion
from busrun.protocol.model import Invalid, as_builtin

VERSION = 1
MOST_REQUEST_BYTES = 1024 * 1024
MOST_REPLY_BYTES = 256 * 1024 * 1024
# A megabyte of empty maps would decode to 74 MB.
MOST_REQUEST_CONTAINERS = 50_000
# Each wrong one costs an error in validation. The largest result of a `call` has 262,144.
MOST_REQUEST_VALUES = 300_000
# Far less than what validating or storing it could take, also once it is wrapped in a reply.
MOST_REQUEST_DEPTH = 64

# Every byte but those with which msgpack begins a map or an array.
_OPENS_NOTHING = bytes([*range(0x80), *range(0xA0, 0xDC), *range(0xE0, 0x100)])

Frames = tuple[bytes, messages.Chunk]
"""An empty chunk is no frame."""

_Container = TypeVar("_Container", bound=Sized)


def _by_type(union: Any) -> dict[str, type[messages.Message]]:
    return {kind.__struct_config__.tag: kind for kind in get_args(union)}


_REQUESTS = _by_type(messages.FromClient | messages.FromWorker)
_ANSWERS = _by_type(messages.FromCoordinator)


class Undecodable(Exception):
    """A frame was refused. `id` is that of the request, as far as it could be read."""

    def __init__(self, error: BusrunError, fields: object = None) -> None:
        given = fields.get("id") if isinstance(fields, dict) else None
        self.id = given if isinstance(given, str) and re.fullmatch(r"[0-9a-zA-Z_-]{1,64}", given) else "unknown"
        self.error = error


def encode(message: messages.Message) -> Frames:
    fields = {"v": VERSION, "type": message.__struct_config__.tag, **msgspec.structs.asdict(message)}
    chunk = fields.pop("data", b"")
    try:
        return pack(fields), chunk
    except (OverflowError, ValueError, RecursionError) as error:
        raise UsageError(f"a value cannot be sent over the bus: {error}") from None


def pack(value: object) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=as_builtin)


def encode_request(message: messages.Message) -> Frames:
    frame, chunk = encode(message)
    if len(frame) > MOST_REQUEST_BYTES:
        raise UsageError(f"a message of {len(frame):,} bytes is over the limit of {MOST_REQUEST_BYTES:,}.")
    if len(frame) > MOST_REQUEST_CONTAINERS and isinstance(message, messages.Command):
        # The coordinator would stop reading before it had the id, and its refusal would end no wait.
        try:
            decode_request(frame)
        except Undecodable as refusal:
            raise UsageError(f"the arguments cannot be sent over the bus: {refusal.error}") from None
    return frame, chunk


def decode_request(frame: bytes, chunk: messages.Chunk = b"") -> messages.Message:
    """Read what a peer sent to the coordinator, within bounded memory."""
    containers = values = 0

    def count(container: _Container) -> _Container:
        nonlocal containers, values
        containers, values = containers + 1, values + len(container)
        if containers > MOST_REQUEST_CONTAINERS:
            raise ValueError(f"more than {MOST_REQUEST_CONTAINERS} maps and arrays")
        return container

    # A short frame cannot hold too many, and the hooks would double the time of the usual message.
    hooks = {"list_hook": count, "object_hook": count} if len(frame) > MOST_REQUEST_CONTAINERS else {}
    fields = _unpack(frame, chunk, **hooks)
    if chunk and fields.get("type") != "put":
        raise Undecodable(Malformed("only a put has a second frame"), fields)
    if values > MOST_REQUEST_VALUES:
        raise Undecodable(Malformed(f"the message has more than {MOST_REQUEST_VALUES:,} values"), fields)
    may_be_deep = bool(hooks) or len(frame.translate(None, _OPENS_NOTHING)) > MOST_REQUEST_DEPTH
    if may_be_deep and _is_too_deep(fields):
        raise Undecodable(Malformed(f"the message is nested more than {MOST_REQUEST_DEPTH} deep"), fields)
    return _validate(fields, _REQUESTS, "the coordinator", "the sender")


def decode_answer(frame: bytes, chunk: messages.Chunk = b"") -> messages.Message:
    return _validate(_unpack(frame, chunk), _ANSWERS, "this busrun", "the coordinator")


def _is_too_deep(fields: dict[Any, Any]) -> bool:
    level: list[Any] = [fields]
    for _ in range(MOST_REQUEST_DEPTH):
        items = (item for each in level for item in (each.values() if type(each) is dict else each))
        if not (level := [item for item in items if type(item) in (dict, list)]):
            return False
    return True


def _unpack(frame: bytes, chunk: messages.Chunk, **hooks: Any) -> dict[Any, Any]:
    try:
        fields = msgpack.unpackb(frame, **hooks)
    except (ValueError, TypeError) as error:
        raise Undecodable(Malformed(f"the message is not acceptable msgpack: {error!r:.200}")) from None
    if not isinstance(fields, dict):
        raise Undecodable(Malformed("a message must be a map"))
    if len(chunk) > messages.CHUNK_BYTES:
        raise Undecodable(Malformed(f"a chunk has at most {messages.CHUNK_BYTES:,} bytes"), fields)
    fields["data"] = chunk
    return fields


def _validate(
    fields: dict[Any, Any], kinds: dict[str, type[messages.Message]], reader: str, writer: str
) -> messages.Message:
    version, name = fields.get("v"), fields.get("type")
    if version != VERSION:
        raise Undecodable(version_mismatch(reader, writer, version if isinstance(version, int) else None), fields)
    if not isinstance(name, str) or name not in kinds:
        raise Undecodable(Malformed(f"the message's type must be one of {', '.join(kinds)}"), fields)
    try:
        return kinds[name].parse(fields)
    except Invalid as error:
        raise Undecodable(Malformed(f"a {name!r} message is malformed. {error}"), fields) from None


def version_mismatch(reader: str, writer: str, version: int | None) -> WrongVersion:
    return WrongVersion(
        f"{writer} speaks protocol version {version}, and {reader} speaks version {VERSION}. "
        "Install the same release of busrun on both sides."
    )
