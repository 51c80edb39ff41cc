"""The frame whose `for` line has an iterator of busrun's: how it has left its loop, and raising in it."""

import inspect
import sys
import traceback
from types import CodeType, FrameType
from typing import Any, NamedTuple

from busrun.found.bytecode import flow_of
from busrun.found.exits import may_leave_by_weights
from busrun.found.kinds import is_busruns

# The instructions that drop a loop's iterator: for `break` and `return`, and as a `zip` around it runs out.
_DROPPING = frozenset({"POP_TOP", "POP_ITER", "END_FOR"})
_SUSPENDED = frozenset({"YIELD_VALUE", "RESUME"})


def asking_frame() -> FrameType | None:
    """Not that of a generator in between, as tqdm's is."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (is_busruns(frame.f_code.co_filename) or _operation_of(frame) in _SUSPENDED):
        frame = frame.f_back
    return frame


class ForLine(NamedTuple):
    code: CodeType
    offset: int

    def is_running(self) -> bool:
        lines = flow_of(self.code).lines_of_loop(self.offset)
        return any(frame.f_code is self.code and line in lines for frame, line in traceback.walk_stack(sys._getframe()))

    def may_have_left_by_weights(self, own_names: frozenset[str]) -> bool:
        """Between this line and where its frame stands now."""
        lines = (line for frame, line in traceback.walk_stack(sys._getframe()) if frame.f_code is self.code)
        start = flow_of(self.code).lines_of_loop(self.offset).start
        return may_leave_by_weights(self.code, start, next(lines, 0), own_names)


def asking_line() -> ForLine | None:
    """None if the script calls `next` by itself."""
    frame = asking_frame()
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR and _operation_of(frame) == "FOR_ITER":
        frame = frame.f_back
    return ForLine(frame.f_code, frame.f_lasti) if frame and _operation_of(frame) == "FOR_ITER" else None


def is_breaking(frame: FrameType, line: ForLine | None) -> bool:
    """For a generator that is being closed, to which `break` and an exception are the same."""
    return _operation_of(frame) in _DROPPING or line == (frame.f_code, frame.f_lasti)


def raise_in(frame: FrameType, error: BaseException) -> None:
    """At its next instruction. Python would print and drop what a generator raises as it is freed."""

    def trace(*_event: object) -> Any:
        raise error

    frame.f_trace, frame.f_trace_opcodes = trace, True
    # That turns tracing on, and the exception turns it off again.
    sys.settrace(lambda *_: None)


def _operation_of(frame: FrameType) -> str:
    return flow_of(frame.f_code).operation_at(frame.f_lasti)
