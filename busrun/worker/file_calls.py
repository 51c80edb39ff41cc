"""The calls through which a script reaches its files, and a way to come between them and their paths."""

import builtins
import contextlib
import functools
import inspect
import io
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

Use = Literal["read", "change", "overwrite", "remove", "mkdir", "rmtree"]
Route = Callable[[str, Use], str]
"""Hears what is about to be done with a path, and returns the path to do it with."""


class Call(NamedTuple):
    owner: Any
    name: str
    paths: dict[str, Use | None]
    """Its parameters that are paths, in order. None goes by the `mode` that follows."""
    first: int = 0
    """The position of the first of them."""


WRITING = (
    Call(builtins, "open", {"file": None}),
    Call(io, "open", {"file": None}),
    Call(os, "remove", {"path": "remove"}),
    Call(os, "unlink", {"path": "remove"}),
    Call(os, "rename", {"src": "remove", "dst": "overwrite"}),
    Call(os, "replace", {"src": "remove", "dst": "overwrite"}),
)


def writing_tensors() -> tuple[Call, ...]:
    """They open their files in C++ and Rust. This imports torch."""
    import safetensors.torch

    from busrun.torch_compat.pickles import FileWriter

    return (
        Call(FileWriter, "__init__", {"name": "overwrite"}, first=1),
        Call(safetensors.torch, "serialize_file", {"filename": "overwrite"}, first=1),
    )


def use_of(mode: object) -> Use:
    letters = set(str(mode))
    return "overwrite" if letters & set("wx") else "change" if letters & set("a+") else "read"


def intercept(calls: Iterable[Call], route: Route) -> None:
    for call in calls:
        plain = getattr(call.owner, call.name)
        setattr(call.owner, call.name, routed := _routed(plain, call, route))
        # shutil asks these what the system can do.
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            able.update([routed] if plain in able else [])


@contextlib.contextmanager
def intercepting(calls: Iterable[Call], route: Route) -> Iterator[None]:
    with contextlib.ExitStack() as undoing:
        for call in calls:
            undoing.callback(setattr, call.owner, call.name, getattr(call.owner, call.name))
            intercept([call], route)
        yield


def _routed(function: Callable[..., Any], call: Call, route: Route) -> Callable[..., Any]:
    @functools.wraps(function)
    def routed(*given: Any, **keywords: Any) -> Any:
        arguments = dict[int | str, Any](enumerate(given)) | keywords
        # A path may then be relative to another directory.
        if all(each is None for key, each in keywords.items() if key.endswith("dir_fd")):
            for position, (keyword, use) in enumerate(call.paths.items(), call.first):
                key = position if position in arguments else keyword
                if isinstance(path := arguments.get(key), str | os.PathLike):
                    use = use or use_of(arguments.get(position + 1, keywords.get("mode", "r")))
                    # The function itself says what is wrong with its arguments.
                    with contextlib.suppress(TypeError, ValueError):
                        other = route(text := os.fsdecode(path), use)
                        arguments[key] = path if other == text else other
        return function(*map(arguments.get, range(len(given))), **{key: arguments[key] for key in keywords})

    # Python's own functions do not become methods in a class that holds them.
    return routed if inspect.isfunction(function) else staticmethod(routed)
