"""Keeping a fork's script from its source's files, which it writes under the same names.

A file of weights gets a name of its own, since a live source and other forks may read theirs back. Any other file may
be meant for another program, so it is written where the script says, once what was there has been copied.
"""

import contextlib
import functools
import os
import re
import shutil
from pathlib import Path

from busrun.notices import say, warn
from busrun.protocol.names import new_id
from busrun.protocol.settings import FORK_VARIABLE, ForkPlace
from busrun.worker.file_calls import WRITING, Call, Use, intercept, writing_tensors

OVERWRITTEN = "overwritten"
_WEIGHTS = re.compile(r"\.(pt|pth|ckpt|pkl)(\.[^/]*)?$")
_NUMBERED_OR_TEMPORARY = re.compile(r"\d|^tmp")
_OF_THE_SYSTEM = ("/proc", "/sys", "/dev")


def own_name(path: str, fork: str) -> str | None:
    """Only weights have one."""
    return f"{path[: found.start()]}-{fork}{found[0]}" if (found := _WEIGHTS.search(path)) else None


class ForkFiles:
    def __init__(self, fork: ForkPlace) -> None:
        self._fork, self._home = fork, Path.cwd()
        self._store = Path(fork.bus, OVERWRITTEN, fork.name)
        self._own = set(map(Path, (fork.bus, fork.checkpoint_dir, *_OF_THE_SYSTEM)))
        """With the files and directories that this process has made."""
        self._named = re.compile(rf"(?<![^\W_])({re.escape(fork.name)}|{os.getpid()})(?![^\W_])")
        self._told: set[Path | None] = set()

    def route(self, given: str, use: Use) -> str:
        twin = own_name(given, self._fork.name)
        if twin and os.path.lexists(twin):
            return twin
        if use in ("read", "change") or self._is_own(path := Path(os.path.abspath(given))):  # noqa: PTH100
            return given
        if twin and use == "overwrite":
            self._tell(
                None,
                f"{self._fork.name} saves {given} as {twin}, and other weights likewise, and reads them from there.",
            )
            return twin
        if not os.path.lexists(path):
            # A live source may yet make a folder of a plain name too.
            if use != "mkdir" or _NUMBERED_OR_TEMPORARY.search(path.name):
                self._own.add(path)
        elif use != "mkdir":
            for each in path.rglob("*") if use == "rmtree" else [path]:
                self._keep(each)
        return given

    def _is_own(self, path: Path) -> bool:
        if not self._own.isdisjoint((path, *path.parents)):
            return True
        # Libraries have their caches and locks in hidden folders.
        if any(each.startswith(".") for each in self._short(path).parent.parts):
            return True
        # A fork may have been named like a file that is older than it.
        is_older = os.path.lexists(path) and path.lstat().st_mtime < self._fork.made
        return not is_older and self._named.search(str(self._short(path))) is not None

    def _short(self, path: Path) -> Path:
        return path.relative_to(self._home if path.is_relative_to(self._home) else path.anchor)

    def _keep(self, path: Path) -> None:
        copy = self._store / self._short(path)
        partial = copy.with_name(f".{new_id()}")
        try:
            if os.path.lexists(copy) or not (path.is_file() and path.stat().st_size):
                return
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, partial)
            # Another rank may have been first, and have begun to write.
            if not os.path.lexists(copy):
                partial.rename(copy)
        except OSError as error:
            warn(f"the fork's script overwrites or deletes {path}, which cannot be kept: {error.strerror}.")
        else:
            self._tell(
                path.parent,
                f"{self._fork.name} overwrites or deletes {path}. What it has replaced there is in {copy.parent}.",
            )
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()

    def _tell(self, subject: Path | None, text: str) -> None:
        if subject not in self._told:
            self._told.add(subject)
            say(text)


@functools.cache
def watch_files() -> ForkFiles:
    """From `import busrun` on, since a script's set-up writes too."""
    files = ForkFiles(ForkPlace.from_json(os.environ[FORK_VARIABLE]))
    others = (
        Call(os, "stat", {"path": "read"}),
        Call(os, "mkdir", {"path": "mkdir"}),
        Call(shutil, "rmtree", {"path": "rmtree"}),
    )
    intercept((*WRITING, *others), files.route)
    return files


@functools.cache
def watch_tensor_files() -> None:
    """Only once the script has imported torch, before which it may set its environment."""
    import torch

    mapping = Call(torch.UntypedStorage, "from_file", {"filename": "read"})
    intercept((*writing_tensors(), mapping), watch_files().route)
