"""torch's profiler, with spans for the steps, the fetches and the forward passes. It leaves nothing behind."""

import contextlib
import json
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.autograd.profiler import record_function
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from busrun.protocol.errors import BusrunError
from busrun.protocol.profiles import Profile
from busrun.state.instances import instances_of
from busrun.state.randomness import randomness_kept
from busrun.torch_compat import profiler
from busrun.worker.features.profiling.breakdown import DATA, FORWARD, STEP, seconds_by_part

# A validation between two safe points would fill the memory with its events.
_MOST_CALLS_WITHOUT_GRADIENTS = 200

_open: list["Recording"] = []


def check_is_free() -> None:
    if profiler.is_profiling(instances_of(torch.profiler.profile)):
        raise BusrunError("its script has a profiler of its own running, and torch allows only one")


class Recording:
    """For the training thread."""

    def __init__(self, has_device: bool) -> None:
        self.has_given_way = False
        """To a profiler that the script has started meanwhile."""
        self._thread = threading.get_ident()
        self._steps: set[str] = set()
        self._step: record_function | None = None
        self._forward: record_function | None = None
        self._spans = self._depth = self._calls_without_gradients = 0
        activities = torch.profiler.supported_activities() if has_device else [torch.profiler.ProfilerActivity.CPU]
        self._profiler = torch.profiler.profile(activities=activities)
        self._hooks, self._rest = contextlib.ExitStack(), contextlib.ExitStack()
        try:
            with randomness_kept():
                self._rest.enter_context(self._profiler)
        except Exception as error:
            raise BusrunError(f"torch's profiler did not start: {error}") from None
        self._rest.enter_context(profiler.before_another_profiler(self._give_way))
        self._rest.callback(profiler.record_on_this_thread, True)
        # New hooks would have a compiled model compiled again, and that has spans of its own.
        if not profiler.has_compiled():
            self._hooks.enter_context(register_module_forward_pre_hook(self._enter_module))
            self._hooks.enter_context(register_module_forward_hook(self._leave_module, always_call=True))
        _open.append(self)

    def begin_span(self) -> None:
        """From one safe point to the next."""
        self.end_span(is_step=False)
        if _open:
            profiler.record_on_this_thread(True)
            self._spans, self._calls_without_gradients = self._spans + 1, 0
            self._step = record_function(f"{STEP}{self._spans}").__enter__()

    def end_span(self, is_step: bool) -> None:
        step, self._step = self._step, None
        if step:
            step.__exit__(None, None, None)
            self._steps |= {step.name} if is_step else set()

    def timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        def fetch() -> Any:
            try:
                with record_function(DATA):
                    return next(batches)
            except StopIteration:
                # The epoch's closing code comes next.
                if self in _open:
                    profiler.record_on_this_thread(False)
                raise

        # Not a generator, which would keep its last batch alive.
        return iter(fetch, object())

    def stop(self) -> None:
        if self in _open:
            _open.remove(self)
            self.end_span(is_step=False)
            self._hooks.close()
            self._rest.close()

    def write(self, path: Path, steps: int) -> Profile:
        """Once it has stopped."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._profiler.export_chrome_trace(str(path))
            events = json.loads(path.read_text(errors="replace"), strict=False)["traceEvents"]
            totals = seconds_by_part(events, self._steps)
        except Exception as error:
            with contextlib.suppress(OSError):
                path.unlink()
            raise BusrunError(f"cannot write the trace {path}: {getattr(error, 'strerror', error)}") from None
        seconds = {part: total / steps for part, total in totals.items()}
        return Profile(seconds=seconds, trace=str(path), steps=steps)

    def leave_child(self) -> None:
        """A loader's worker that is forked now would record for as long as it lives."""
        self._hooks.close()
        profiler.record_on_this_thread(False)

    def _give_way(self) -> None:
        self.has_given_way = True
        self.stop()

    def _enter_module(self, _module: object, _inputs: object) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return
        self._depth += 1
        if self._depth == 1:
            self._calls_without_gradients += not torch.is_grad_enabled()
            if self._calls_without_gradients > _MOST_CALLS_WITHOUT_GRADIENTS:
                profiler.record_on_this_thread(False)
            self._forward = record_function(FORWARD).__enter__()

    def _leave_module(self, _module: object, _inputs: object, _output: object) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread or not self._depth:
            return
        self._depth -= 1
        if self._forward and not self._depth:
            self._forward.__exit__(None, None, None)


def _after_fork() -> None:
    while _open:
        _open.pop().leave_child()


os.register_at_fork(after_in_child=_after_fork)
