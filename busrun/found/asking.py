"""The frame whose `for` line has an iterator of busrun's: how it has left its loop, and raising in it."""

import sys
from types import FrameType
from typing import Any

from busrun.found.bytecode import flow_of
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


def is_breaking(frame: FrameType, first_asked_at: tuple[int, int] | None) -> bool:
    """For a generator that is being closed, to which `break` and an exception are the same."""
    return _operation_of(frame) in _DROPPING or place_of(frame) == first_asked_at


def place_of(frame: FrameType | None) -> tuple[int, int] | None:
    return (id(frame.f_code), frame.f_lasti) if frame and _operation_of(frame) == "FOR_ITER" else None


def raise_in(frame: FrameType, error: BaseException) -> None:
    """At its next instruction. Python would print and drop what a generator raises as it is freed."""

    def trace(*_event: object) -> Any:
        raise error

    frame.f_trace, frame.f_trace_opcodes = trace, True
    # That turns tracing on, and the exception turns it off again.
    sys.settrace(lambda *_: None)


def _operation_of(frame: FrameType) -> str:
    return flow_of(frame.f_code).operation_at(frame.f_lasti)
