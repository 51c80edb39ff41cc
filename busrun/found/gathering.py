"""Whether a function's results go where no search reaches, as in `sum(map(train, seeds))`."""

import ast
import functools
import inspect
import itertools
import linecache
import re
from collections.abc import Sequence
from types import CodeType, FrameType

from busrun.found.bytecode import flow_of
from busrun.found.syntax import nodes_of

_MAP = re.compile(r"\b(star)?map\(")
_OUR_LOOP = re.compile(r"\b(epochs|batches|steps)\(")
_KEEPS_NOTHING = re.compile(r"\b(_*next_*|send|deque|any|all)\(")
_HANDING_ON = ("FOR_ITER", "SEND")


def yielding_unseen(frames: Sequence[FrameType]) -> str | None:
    """As in `sum(train())`, where `train` yields each step's loss. The script's functions come innermost first."""
    is_yielding = False
    for frame, caller in itertools.pairwise(frames):
        code = frame.f_code
        is_generator = bool(code.co_flags & inspect.CO_GENERATOR)
        is_yielding = is_generator and (is_yielding or _yields_in_loop(code, frame.f_lineno, frame is frames[0]))
        if is_yielding and flow_of(caller.f_code).operation_at(caller.f_lasti) not in _HANDING_ON:
            line = linecache.getline(caller.f_code.co_filename, caller.f_lineno)
            return None if _KEEPS_NOTHING.search(line) else code.co_name
    return None


@functools.lru_cache(256)
def _yields_in_loop(code: CodeType, line: int, is_asking: bool) -> bool:
    """In one of busrun's. If it `is_asking`, that is the one at this line."""
    if code.co_name == "<genexpr>":
        return is_asking
    loops = (each for each in nodes_of(code.co_filename) if isinstance(each, ast.For))
    around = (each for each in loops if code.co_firstlineno < each.lineno <= line <= (each.end_lineno or 0))
    ours = (each for each in around if (is_asking and each.lineno == line) or _OUR_LOOP.search(ast.unparse(each.iter)))
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for each in ours for node in ast.walk(each))


def is_gathered_unseen(frame: FrameType, caller: FrameType) -> bool:
    """`caller` is the script's next function further out. In between may be a library's, or code in C."""
    code = frame.f_code
    if frame.f_back is caller and flow_of(caller.f_code).operation_at(caller.f_lasti) == "FOR_ITER":
        return False
    if code.co_flags & inspect.CO_GENERATOR or code.co_name == "<lambda>":
        return True
    is_mapped = _MAP.search(linecache.getline(caller.f_code.co_filename, caller.f_lineno))
    return bool(is_mapped or code.co_name in _passed_on_in(caller.f_code)) and _returns_something(code)


@functools.lru_cache(256)
def _returns_something(code: CodeType) -> bool:
    functions = (each for each in nodes_of(code.co_filename) if isinstance(each, ast.FunctionDef))
    inside = (node for each in functions if each.name == code.co_name for node in ast.walk(each))
    return any(isinstance(each, ast.Return) and each.value for each in inside)


@functools.lru_cache(256)
def _passed_on_in(code: CodeType) -> frozenset[str]:
    """The names that its file gives to a call as arguments."""
    calls = (each for each in nodes_of(code.co_filename) if isinstance(each, ast.Call))
    arguments = [each for call in calls for each in (*call.args, *(keyword.value for keyword in call.keywords))]
    return frozenset(getattr(each, "id", None) or getattr(each, "attr", "") for each in arguments)
