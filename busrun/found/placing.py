"""Whether an iterator's place can be saved whole. If not, the way back to it is through its items."""

import io
import threading
import types
from collections.abc import Callable, Iterable

from busrun.found.definitions import Definitions
from busrun.found.iterators import is_iterator
from busrun.found.kinds import Kind, Sorter
from busrun.found.node import Context, Node
from busrun.torch_compat import loader_iterators

# Their generators have been read, and keep their place in their variables alone.
_KNOWN_MODULES = ("torch.utils.data.", "accelerate.data_loader")


def can_be_placed(
    nodes: Iterable[Node], is_made_again: Callable[[Node], bool], sorter: Sorter, made: Definitions
) -> bool:
    """What `is_made_again` was there before the first item, and so is after a restart."""
    return all(_is_seen_whole(each, sorter, made) and (is_made_again(each) or _can_make(each, made)) for each in nodes)


def _is_seen_whole(node: Node, sorter: Sorter, definitions: Definitions) -> bool:
    value = node.value
    match node.kind:
        case Kind.GENERATOR if node.detail:
            module = str(node.detail[1])
            is_known = sorter.is_own_file(value.gi_code.co_filename) or module.startswith(_KNOWN_MODULES)
            return is_known and definitions.find_code(definitions.name_of_code(value.gi_code, module)) is not None
        case Kind.LOADER:
            return not loader_iterators.reads_stream(value) or loader_iterators.stream_of(node.slots) is not None
        case Kind.OPAQUE:
            return bool(node.context & Context.DATA) and not is_iterator(value)
        case Kind.PROCESS | Kind.SEALED:
            runs_on = is_iterator(value) or issubclass(type(value), threading.Thread)
            return not runs_on or issubclass(type(value), io.IOBase)
    return True


def _can_make(node: Node, definitions: Definitions) -> bool:
    if node.kind in (Kind.OBJECT, Kind.DICT, Kind.LIST, Kind.TUPLE):
        return definitions.can_make(type(node.value))
    if node.kind is Kind.NAMED and type(node.value) is types.FunctionType:
        return "<locals>" not in node.value.__code__.co_qualname
    return node.kind not in (Kind.OPAQUE, Kind.SEALED, Kind.FILE)
