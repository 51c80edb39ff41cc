"""The script's files on the way back through its earlier loops.

The code between those loops runs again, with files and perhaps weights of a later time. What it wrote the first time is
right, so a file that it changes is copied first, and put back on arrival.
"""

import builtins
import contextlib
import io
import math
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from busrun.notices import warn
from busrun.torch_compat.pickles import FileWriter

_ORIGIN = ".origin"
_REMOVING = ((os, "remove"), (os, "unlink"))
_MOVING = ((os, "rename"), (os, "replace"))


@contextlib.contextmanager
def keeping_files(store: Path, apart: list[Path], changed_before: float = math.inf) -> Iterator[None]:
    """The copies go to `store`, where those of a process that was killed meanwhile may be. `apart` is busrun's own."""
    seen, thread = set[str](), threading.get_ident()

    def keep(file: object) -> None:
        if not isinstance(file, str | os.PathLike) or threading.get_ident() != thread:
            return
        if (path := os.path.realpath(os.fsdecode(file))) in seen or any(map(Path(path).is_relative_to, apart)):
            return
        seen.add(path)
        try:
            is_plain = Path(path).is_file() and not path.startswith(("/proc/", "/sys/"))
            if is_plain and Path(path).stat().st_mtime < changed_before:
                store.mkdir(exist_ok=True)
                shutil.copy2(path, copy := store / str(len(seen)))
                copy.with_suffix(_ORIGIN).symlink_to(path)
        except OSError as error:
            warn(f"code that runs again for this restart changes {path}, which cannot be kept: {error.strerror}.")

    def opening(file: object, mode: object = "r", *_: object, **__: object) -> None:
        if isinstance(mode, str) and set(mode) & set("wa+"):
            keep(file)

    watched: list[tuple[Any, str, Callable[..., None]]] = [
        (builtins, "open", opening),
        (io, "open", opening),
        (FileWriter, "__init__", lambda _, name, *__, **___: keep(name)),
        *((owner, name, lambda path, **where: None if where else keep(path)) for owner, name in _REMOVING),
        *((owner, name, lambda src, dst, **_: keep(src) or keep(dst)) for owner, name in _MOVING),  # type: ignore[func-returns-value]
    ]
    _put_back(store)
    with contextlib.ExitStack() as undoing:
        undoing.callback(_put_back, store)
        for owner, name, note in watched:
            undoing.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, _preceded(getattr(owner, name), note))
        # A name that was bound meanwhile goes on calling the wrapper.
        undoing.callback(apart.append, Path("/"))
        yield


def _preceded(function: Callable[..., Any], note: Callable[..., None]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        # The function itself says what is wrong with its arguments.
        with contextlib.suppress(TypeError, ValueError):
            note(*arguments, **keywords)
        return function(*arguments, **keywords)

    return call


def _put_back(store: Path) -> None:
    if not store.is_dir():
        return
    in_use = {each.path for each in psutil.Process().open_files() if each.mode != "r"}
    try:
        for origin in store.glob(f"*{_ORIGIN}"):
            # The script writes on to one that it has open.
            if str(path := origin.readlink()) not in in_use and path.parent.is_dir():
                shutil.copy2(origin.with_suffix(""), path)
    except OSError as error:
        warn(f"files that this restart has changed cannot be put back ({error}). Their copies are in {store}.")
    else:
        shutil.rmtree(store, ignore_errors=True)
