"""The script's files on the way back through its earlier loops.

The code between those loops runs again, with files and perhaps weights of a later time. What it wrote the first time is
right, so a file that it changes is copied first, and put back on arrival.
"""

import contextlib
import math
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

from busrun.notices import warn
from busrun.worker.file_calls import WRITING, Use, intercepting, writing_tensors

_ORIGIN = ".origin"


@contextlib.contextmanager
def keeping_files(store: Path, apart: list[Path], changed_before: float = math.inf) -> Iterator[None]:
    """The copies go to `store`, where those of a process that was killed meanwhile may be. `apart` is busrun's own."""
    seen, thread = set[str](), threading.get_ident()

    def keep(file: str) -> None:
        if (path := os.path.realpath(file)) in seen or any(map(Path(path).is_relative_to, apart)):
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

    def route(file: str, use: Use) -> str:
        if use != "read" and threading.get_ident() == thread:
            keep(file)
        return file

    _put_back(store)
    with contextlib.ExitStack() as undoing:
        undoing.callback(_put_back, store)
        undoing.enter_context(intercepting((*WRITING, *writing_tensors()), route))
        # A name that was bound meanwhile goes on calling the wrapper.
        undoing.callback(apart.append, Path("/"))
        yield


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
