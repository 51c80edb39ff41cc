"""The stored form of found state: a graph of numbered objects in MessagePack, beside a list of its larger tensors."""

from collections.abc import Mapping
from typing import Any, Final, NamedTuple

import msgpack
import numpy as np
import torch

FORMAT: Final = 1

# A part is a scalar, or a list that begins with the spelling of a value or with one of these.
NODE: Final = "node"
KEEP: Final = "keep"
"""Whatever the process has there."""
UNBOUND: Final = "unbound"
AS_MADE: Final = "as made"
"""A text that the loop has not changed. It may be a corpus or a password, and the script makes it again."""
CLOCK: Final = "clock"

_LARGE_NUMBER = 1


class Saved(NamedTuple):
    kind: str
    origin: str | None
    type: str
    slots: dict[Any, Any]
    items: list[Any] | None
    detail: Any


class Graph(NamedTuple):
    scopes: dict[str, dict[Any, Any]]
    nodes: dict[int, Any]

    def under(self, other: "Graph") -> "Graph":
        """With the other's objects and variables in place of its own."""
        scopes = {name: {**self.scopes.get(name, {}), **each} for name, each in other.scopes.items()}
        return Graph(self.scopes | scopes, self.nodes | other.nodes)


def pack(content: Mapping[str, Any]) -> torch.Tensor:
    """One tensor loads at once, where torch's safe unpickler would take a microsecond for each byte."""

    def large_number(value: int) -> msgpack.ExtType:
        return msgpack.ExtType(_LARGE_NUMBER, hex(value).encode())

    packed = msgpack.packb(content, default=large_number, unicode_errors="surrogatepass")
    return torch.from_numpy(np.frombuffer(bytearray(packed), np.uint8))


def unpack(packed: torch.Tensor) -> Any:
    return msgpack.unpackb(
        packed.numpy().data,
        strict_map_key=False,
        ext_hook=lambda _, text: int(text, 16),
        unicode_errors="surrogatepass",
    )
