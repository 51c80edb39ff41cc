"""Whether code that a restart runs again may leave a loop on account of the model."""

import ast
import functools
from collections.abc import Iterator
from types import CodeType

from busrun.found.syntax import name_called, nodes_of

_LOOPS = (ast.For, ast.While)
_ENDING_CALLS = frozenset({"exit", "quit"})
_IDLE_CALLS = frozenset({"print", "info", "format", "time", "len", "int", "min", "max", "exists"})
_IDLE_METHODS = frozenset({"train", "eval", "zero_grad", "set_epoch"})
"""None of these runs a model. Each one that is missing here only costs a copy of the weights."""


@functools.lru_cache(64)
def may_leave_by_weights(code: CodeType, loop_line: int, line: int, own_names: frozenset[str]) -> bool:
    """Between the `for` at `loop_line` and the statement at `line`: a call, and with or after it a way out.

    `own_names` are those of the script's functions, which may do anything.
    """
    loops = (each for each in nodes_of(code.co_filename) if isinstance(each, ast.For))
    body = next((each.body for each in loops if each.lineno <= loop_line <= (each.iter.end_lineno or 0)), [])
    opening = [node for each in body for node in ast.walk(each) if getattr(node, "lineno", line) < line]
    exits = [each.lineno for each in _exits_in(body) if each.lineno < line]
    calls = [each.lineno for each in opening if isinstance(each, ast.Call) and not _is_idle(each, own_names)]
    return bool(exits and calls) and min(calls) <= max(exits)


@functools.lru_cache(256)
def exits_of_loops_around(code: CodeType, line: int) -> list[bool]:
    """For each loop that has that line in its body, outermost first: whether a test can end it."""
    return list(map(_has_exit, _loops_around(code, line)))


@functools.lru_cache(256)
def is_in_retry(code: CodeType, line: int) -> bool:
    """Whether that line is in a `try` in a loop that a success can end."""
    statements = (each for loop in filter(_has_exit, _loops_around(code, line)) for each in loop.body)
    return any(isinstance(each, ast.Try) and each.lineno <= line <= (each.end_lineno or 0) for each in statements)


def _loops_around(code: CodeType, line: int) -> Iterator[ast.For | ast.While]:
    loops = (each for each in nodes_of(code.co_filename) if isinstance(each, _LOOPS))
    own = (each for each in loops if code.co_firstlineno <= each.lineno)
    return (each for each in own if each.body[0].lineno <= line <= (each.end_lineno or 0))


def _has_exit(loop: ast.For | ast.While) -> bool:
    return isinstance(loop, ast.While) or any(not isinstance(each, ast.Continue) for each in _exits_in(loop.body))


def _is_idle(call: ast.Call, own_names: frozenset[str]) -> bool:
    name = name_called(call)
    is_idle = name in _IDLE_CALLS or (name in _IDLE_METHODS and isinstance(call.func, ast.Attribute))
    return is_idle and name not in own_names


def _exits_in(statements: list[ast.stmt]) -> Iterator[ast.stmt | ast.expr]:
    inner_loops = (each for statement in statements for each in ast.walk(statement) if isinstance(each, _LOOPS))
    inside = {each for loop in inner_loops for each in ast.walk(loop)}
    for node in (each for statement in statements for each in ast.walk(statement)):
        is_jump = isinstance(node, ast.Return) or (isinstance(node, ast.Break | ast.Continue) and node not in inside)
        if is_jump or name_called(node) in _ENDING_CALLS:
            yield node  # type: ignore[misc]
