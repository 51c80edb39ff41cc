"""The script's source as a tree."""

import ast
import functools
import linecache

from busrun.garbage import collection_paused


def nodes_of(file: str) -> list[ast.AST]:
    """Outer ones first. None for a file whose source is not to be had."""
    return _nodes_in("".join(linecache.getlines(file)))


@functools.lru_cache(16)
def _nodes_in(source: str) -> list[ast.AST]:
    try:
        # Python 3.11 fails a parse during which a finalizer begins another.
        with collection_paused():
            return list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return []


def name_called(node: ast.AST) -> str | None:
    """Of a call's function or method."""
    if not isinstance(node, ast.Call):
        return None
    return node.func.attr if isinstance(node.func, ast.Attribute) else getattr(node.func, "id", "")
