"""One object, as a walk saw it."""

from collections.abc import Iterable
from typing import Any, Final

from torch import Tensor, nn

from busrun.found.bytecode import spot
from busrun.found.kinds import Kind

ABSENT: Final = object()
"""Stands for a variable that has no value."""
VARS: Final = b"vars"
FACTORY: Final = b"factory"
"""Keys that are bytes name parts which no script spells."""


class Context:
    """Bits for what a node was first found in."""

    DATA: Final = 1
    WEIGHTS: Final = 2
    """A module or an optimizer."""
    SHARDED: Final = 4
    BASE: Final = 8
    """The frozen base under PEFT's adapters. Like data, it is made by the script and known by its fingerprint."""
    WRITTEN: Final = 16
    """A mapped file that the script's code stores into."""


class Node:
    """Its `slots` and `items` hold nodes, and values that cannot change."""

    __slots__ = (
        *("_path", "context", "detail", "hidden", "is_bulk", "items"),
        *("key", "kind", "parent", "prefix", "slots", "value"),
    )

    def __init__(
        self,
        value: Any,
        kind: Kind,
        path: str | None,
        parent: "Node | None",
        key: Any,
        context: int,
        prefix: str | None = None,
    ) -> None:
        self.value, self.kind, self._path, self.parent, self.key, self.context = value, kind, path, parent, key, context
        self.slots: dict[Any, Any] = _NO_SLOTS
        """Parts that have names, and can change one by one."""
        self.items: list[Any] | None = None
        self.is_bulk = False
        """Whether it has too many items to go into. `items` then has a list of them, or of keys and one of values."""
        self.detail: Any = None
        self.prefix = prefix
        """What comes before a slot's name, if that is spelled as an attribute or a variable."""
        self.hidden: frozenset[Any] = frozenset()
        """Slots that were left out."""

    @property
    def path(self) -> str:
        """As the script spells it."""
        unspelled = [self]
        while unspelled[-1]._path is None and unspelled[-1].parent:
            unspelled.append(unspelled[-1].parent)
        for node in reversed(unspelled[:-1]):
            assert node.parent
            node._path = node.parent.path_of(node.key)
        assert self._path is not None
        return self._path

    @property
    def is_weight_like(self) -> bool:
        """A parameter, or a module's buffer. Its owner holds on to it, so it gets other memory only by its `data`."""
        is_buffer = type(self.value) is Tensor and self.context & Context.WEIGHTS and not self.value.requires_grad
        return bool(is_buffer) or isinstance(self.value, nn.Parameter)

    def path_of(self, key: Any) -> str:
        if type(key) is bytes:
            return self.path
        if self.prefix is not None:
            return f"{self.prefix}{key}"
        return f"{self.path}.{key}" if self.key == VARS else f"{self.path}[{key!r}]"

    def spellings_of(self, key: Any) -> list[str]:
        is_global = self.kind is Kind.SCOPE and type(self.value) is dict
        return [self.path_of(key), *[f"{self.value.get('__name__')}.{key}" for _ in range(is_global)]]

    def spot_of(self, key: Any) -> str:
        """A slot, as the script's code names it."""
        if self.kind is Kind.CELL:
            return spot("cell", self.key)
        if self.kind is Kind.SCOPE and not isinstance(self.value, type):
            return spot("global" if self.value is not None else self.key.partition(" ")[2].rstrip("'"), key)
        return spot("part", key)

    def parts(self) -> Iterable[Any]:
        return (*self.slots.values(), *(() if self.is_bulk else self.items or ()))


_NO_SLOTS: dict[Any, Any] = {}
