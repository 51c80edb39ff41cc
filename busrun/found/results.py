"""What a script makes between two loops may stem from the weights, which a restart does not always have there. Pure."""

from collections.abc import Collection, Iterable
from typing import Any

from torch.utils.data import DataLoader

from busrun.found import arrays, bulk
from busrun.found.baseline import WHOLE
from busrun.found.kinds import Kind
from busrun.found.node import Context, Node
from busrun.found.values import TEXTS
from busrun.protocol.masking import names_a_secret

_MOST_DATA_BYTES = 16 * 2**20


def marks_for_results(made: Iterable[tuple[str, Node, Collection[Any]]]) -> dict[str, list[Any]]:
    """By origin, what is saved as if a loop had changed it. `made` are objects with their new slots."""
    marks: dict[str, list[Any]] = {}
    for origin, node, keys in made:
        if _may_be_result(node):
            is_holder = node.kind in (Kind.SCOPE, Kind.CELL)
            named = (key for key in keys if is_holder or isinstance(node.slots[key], TEXTS))
            own = [key for key in named if not names_a_secret(str(key))] + [WHOLE] * (not is_holder)
            marks.setdefault(origin, []).extend(own)
    return {origin: each for origin, each in marks.items() if each}


def _may_be_result(node: Node) -> bool:
    """Not a model, which is saved anyway, nor a fold's samples."""
    if node.context & Context.WEIGHTS or issubclass(type(node.value), DataLoader):
        return False
    if node.kind is Kind.ARRAY:
        is_large = node.context & Context.DATA and arrays.size_of(node.value) > _MOST_DATA_BYTES
        return arrays.is_readable(node.value) and not (is_large or arrays.is_sampled(node.value))
    if node.is_bulk:
        return all(bulk.packed(each) is not None for each in node.items or ())
    return node.kind in (Kind.SCOPE, Kind.CELL, Kind.OBJECT, Kind.DICT, Kind.LIST, Kind.TUPLE)
