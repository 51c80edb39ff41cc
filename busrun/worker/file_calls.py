"""The calls through which a script reaches its files, and a way to come between them and their paths."""

import builtins
import contextlib
import functools
import io
import os
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

Use = Literal["read", "change", "overwrite", "backdate", "move", "remove", "rmtree"]
Route = Callable[[str, Use], str]
"""Hears what is about to be done with a path, and returns the path to do it with."""
Writing = Callable[[str, object], None]
"""Hears of a path that a call has overwritten, with the object that goes on writing to it if there is one."""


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
    Call(os, "rename", {"src": "move", "dst": "overwrite"}),
    Call(os, "replace", {"src": "move", "dst": "overwrite"}),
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


def intercept(calls: Iterable[Call], route: Route, writing: Writing = lambda _path, _holder: None) -> None:
    for call in calls:
        plain = getattr(call.owner, call.name)
        setattr(call.owner, call.name, routed := _Routed(plain, call, route, writing))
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


class _Routed:
    """As a member of a class and in a pickle, it behaves as the function that it stands in for."""

    def __init__(self, function: Callable[..., Any], call: Call, route: Route, writing: Writing) -> None:
        # First, since it takes over the attributes of one that is routed already.
        functools.update_wrapper(self, function)
        self.__module__ = getattr(call.owner, "__name__", "")
        self._function, self._call, self._route, self._writing = function, call, route, writing

    def __get__(self, instance: object, _owner: type) -> Any:
        is_method = instance is not None and hasattr(self._function, "__get__")
        return types.MethodType(self, instance) if is_method else self

    def __reduce__(self) -> str:
        return self._call.name

    def __call__(self, /, *given: Any, **keywords: Any) -> Any:
        arguments, overwritten = dict[int | str, Any](enumerate(given)) | keywords, None
        # A path may then be relative to another directory.
        is_plain = all(each is None for key, each in keywords.items() if key.endswith("dir_fd"))
        for position, (keyword, use) in enumerate(self._call.paths.items() if is_plain else (), self._call.first):
            key = position if position in arguments else keyword
            if isinstance(path := arguments.get(key), str | os.PathLike):
                use = use or use_of(arguments.get(position + 1, keywords.get("mode", "r")))
                # The function itself says what is wrong with its arguments.
                with contextlib.suppress(TypeError, ValueError):
                    other = self._route(text := os.fsdecode(path), use)
                    arguments[key], overwritten = (
                        path if other == text else other,
                        use in ("overwrite", "backdate") and other,
                    )
        result = self._function(*map(arguments.get, range(len(given))), **{key: arguments[key] for key in keywords})
        if overwritten:
            self._writing(overwritten, given[0] if self._call.name == "__init__" else result)
        return result
