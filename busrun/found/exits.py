"""Whether the code that opens an epoch may leave the loop on account of the model."""

import ast
import functools
import linecache
from collections.abc import Iterator
from types import CodeType

_LOOPS = (ast.For, ast.While)
_ENDING_CALLS = frozenset({"exit", "quit"})
_IDLE_CALLS = frozenset(
    {"train", "eval", "zero_grad", "set_epoch", "print", "info", "format", "time", "len", "int", "min", "max", "exists"}
)
"""None of these runs a model. Each one that is missing here only costs a copy of the weights."""


@functools.lru_cache(64)
def may_leave_by_weights(code: CodeType, loop_line: int, line: int) -> bool:
    """Between the `for` at `loop_line` and the statement at `line`: a call, and with or after it a way out."""
    loop = next((each for each in nodes_of(code.co_filename) if _is_loop_at(each, loop_line)), None)
    body = loop.body if isinstance(loop, _LOOPS) else []
    opening = [node for each in body for node in ast.walk(each) if getattr(node, "lineno", line) < line]
    exits = [each for each in _exits_in(body) if each < line]
    calls = [each.lineno for each in opening if isinstance(each, ast.Call) and _name_of(each) not in _IDLE_CALLS]
    return bool(exits and calls) and min(calls) <= max(exits)


def nodes_of(file: str) -> Iterator[ast.AST]:
    """None for a file whose source is not to be had."""
    try:
        yield from ast.walk(ast.parse("".join(linecache.getlines(file))))
    except SyntaxError:
        return


def _is_loop_at(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.For) and node.lineno <= line <= (node.iter.end_lineno or 0)


def _exits_in(statements: list[ast.stmt]) -> Iterator[int]:
    """Their lines."""
    inner_loops = (each for statement in statements for each in ast.walk(statement) if isinstance(each, _LOOPS))
    inside = {each for loop in inner_loops for each in ast.walk(loop)}
    for node in (each for statement in statements for each in ast.walk(statement)):
        is_jump = isinstance(node, ast.Return) or (isinstance(node, ast.Break | ast.Continue) and node not in inside)
        if is_jump or (isinstance(node, ast.Call) and _name_of(node) in _ENDING_CALLS):
            yield node.lineno  # type: ignore[attr-defined]


def _name_of(call: ast.Call) -> str | None:
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", None)
