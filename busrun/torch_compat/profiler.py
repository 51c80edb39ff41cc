"""What it takes to run torch's profiler in someone else's process. Checked against torch 2.6 and 2.13."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.autograd.profiler import profile as Session


def is_profiling(scheduled: Iterable[torch.profiler.profile]) -> bool:
    """Also if one of those has been started, and only waits for its schedule. Older ones look so when stopped."""
    return torch._C._autograd._profiler_enabled() or any(getattr(each, "step_rec_fn", None) for each in scheduled)


def record_on_this_thread(is_on: bool) -> None:
    torch._C._autograd._enable_record_function(is_on)


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """For gloo's work that may outlast a profiler. Its end would be written into that one's freed memory."""
    record_on_this_thread(False)
    try:
        yield
    finally:
        record_on_this_thread(True)


def has_compiled() -> bool:
    converter = sys.modules.get("torch._dynamo.convert_frame")
    return converter is not None and bool(converter.input_codes.seen)


@contextlib.contextmanager
def before_another_profiler(make_way: Callable[[], None]) -> Iterator[None]:
    """A process can have only one, and a second would break both."""
    prepare: Callable[[Any], None] = Session._prepare_trace

    def prepare_alone(session: Any) -> None:
        make_way()
        prepare(session)

    Session._prepare_trace = prepare_alone  # type: ignore[method-assign]
    try:
        yield
    finally:
        Session._prepare_trace = prepare  # type: ignore[method-assign]
