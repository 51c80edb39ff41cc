"""What a stack says of where the loop stands. Pure."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePath
from typing import NamedTuple

import xxhash

from busrun.torch_compat import stacks


class Call(NamedTuple):
    file: str
    line: int
    function: str


Stack = Sequence[Call]
"""Innermost first."""
IsOwn = Callable[[str], bool]

# The first that any call fits. With no function, each of the file's does.
_DOINGS = (
    ("/busrun/distributed/group.py", "wait_for", "it waits for the other ranks"),
    # A checkpoint asks them for their state, and so may be the first to meet a hung one.
    (*stacks.LOADER_WAIT, "it waits for its loader's workers"),
    ("/busrun/worker/features/checkpoints/", None, "it writes a checkpoint"),
    ("/busrun/worker/safe_point.py", "_do", "it applies a command"),
    *stacks.DOINGS,
)


def number_of(stack: Stack, is_own: IsOwn) -> int:
    """The same in another process. A library's lines are left out, so that one wait of its is one place."""
    calls = [(PurePath(each.file).name, each.function, each.line if is_own(each.file) else 0) for each in stack]
    return xxhash.xxh3_64_intdigest(ascii(calls).encode()) >> 1


def has_run_a_model(stack: Stack, before: Stack) -> bool:
    """Whether it is in a module, and has come there since. A loop that spins inside one does not count."""
    return bool(way := _way_to_module(stack)) and way != _way_to_module(before)


def waits_for_loader(stack: Stack) -> bool:
    return _has(stack, *stacks.LOADER_WAIT)


def compiles(threads: Iterable[Stack]) -> bool:
    """The backward pass may be compiled on a thread of autograd's."""
    return any(_has(stack, file, None) for stack in threads for file in stacks.COMPILERS)


def describe(stack: Stack, is_own: IsOwn, excuse: str | None) -> str:
    doing = excuse or next((words for file, function, words in _DOINGS if _has(stack, file, function)), "it stands")
    call = next((each for each in stack if is_own(each.file)), None)
    if call is None:
        return f"{doing} in a library"
    function = "" if call.function == "<module>" else f", in {call.function}"
    return f"{doing} at {PurePath(call.file).name}:{call.line}{function}"


def _way_to_module(stack: Stack) -> Stack:
    return next((stack[depth:] for depth, each in enumerate(stack) if _has([each], *stacks.MODULE_CALL)), ())


def _has(stack: Stack, file: str, function: str | None) -> bool:
    return any(file in each.file and function in (None, each.function) for each in stack)
