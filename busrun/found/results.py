"""What a script makes between two loops may stem from the weights, which a restart does not always have there. Pure.

What it adds to a list or a dict of before is a result, and is saved as if a loop had changed it. The rest may as well
be the next stage's settings. Its numbers are put back only for a script that is unedited, and its texts never.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from busrun.found import arrays, bulk
from busrun.found.baseline import WHOLE
from busrun.found.kinds import Kind
from busrun.found.node import Context, Node
from busrun.found.values import TEXTS
from busrun.protocol.masking import names_a_secret

Made = tuple[str, Node, Collection[Any]]
"""An object or a scope: its origin, its node, and its new slots."""


def sort_results(made: Sequence[Made]) -> tuple[dict[str, list[Any]], set[tuple[str, Any]]]:
    """The marks of those that were gathered, by origin, and the derived parts of the others."""
    marks: dict[str, list[Any]] = {}
    derived: set[tuple[str, Any]] = set()
    new = {node for _, node, _ in made if node.kind is not Kind.SCOPE}
    for origin, node, keys in (each for each in made if _may_be_result(each[1])):
        holder = node
        while holder in new and holder.parent:
            holder = holder.parent
        if holder.kind in (Kind.LIST, Kind.DICT) and not node.context:
            texts = (key for key in keys if isinstance(node.slots[key], TEXTS) and not names_a_secret(str(key)))
            marks[origin] = [WHOLE, *texts]
        else:
            derived |= {(origin, key) for key in (*keys, WHOLE)}
    return marks, derived


def _may_be_result(node: Node) -> bool:
    """Not a model, which is saved anyway, nor a file or a fold's samples."""
    if node.context & Context.WEIGHTS or issubclass(type(node.value), DataLoader | np.memmap):
        return False
    if node.kind is Kind.ARRAY:
        return arrays.is_readable(node.value) and not (node.context or arrays.is_sampled(node.value))
    if node.is_bulk:
        return node.kind is not Kind.DICT and all(bulk.packed(each) is not None for each in node.items or ())
    return node.kind in (Kind.SCOPE, Kind.CELL, Kind.OBJECT, Kind.DICT, Kind.LIST, Kind.TUPLE)
