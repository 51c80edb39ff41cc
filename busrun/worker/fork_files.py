"""Keeping a fork's script from losing its source's files, which it writes under the same names.

It writes where it says, once what was there has been copied. Only weights go elsewhere, and only beside another live
run, which may read its own back. Listings and other programs see no such detour, so it is taken as seldom as can be.
"""

import atexit
import contextlib
import functools
import os
import re
import shutil
import stat
import tempfile
import weakref
from pathlib import Path

from busrun.files import file_time
from busrun.notices import say, warn
from busrun.protocol.names import new_id
from busrun.protocol.settings import FORK_VARIABLE, ForkPlace
from busrun.transport.directory import OWN_FILES, BusDirectory
from busrun.worker.file_calls import WRITING, Call, Use, intercept, writing_tensors

_WEIGHTS = re.compile(r"\.(pt|pth|ckpt|pkl)(\.[^/]*)?$")
# As they are before they are routed.
_lstat, _unlink = os.lstat, os.unlink


class Written:
    """The files that are still as one of the fork's processes has left them."""

    def __init__(self, journal: Path) -> None:
        self._journal, self._read_to, self._stamps = journal, 0, set[bytes]()

    def add(self, path: Path) -> None:
        with contextlib.suppress(OSError), self._journal.open("ab") as journal:
            journal.write(_stamp(path) + b"\n")

    def __contains__(self, path: Path) -> bool:
        with contextlib.suppress(OSError), self._journal.open("rb") as journal:
            journal.seek(self._read_to)
            *lines, rest = journal.read().split(b"\n")
            self._read_to = journal.tell() - len(rest)
            self._stamps.update(lines)
        return _stamp(path) in self._stamps


class ForkFiles:
    def __init__(self, fork: ForkPlace) -> None:
        self._fork, self._home, self._began, self._process = fork, Path.cwd(), file_time(), os.getpid()
        self._folder = BusDirectory(Path(fork.bus)).fork_files(fork.name)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._apart = [Path(each) for each in (fork.bus, fork.checkpoint_dir, "/proc", "/sys", "/dev")]
        self._temporary = Path(tempfile.gettempdir())
        self._written, self._open = Written(self._folder / "written"), list[Path]()
        self._touched: set[Path] = set()
        self._told: set[Path] = set()

    def route(self, given: str, use: Use) -> str:
        is_weights, is_harmless = _WEIGHTS.search(given), use in ("read", "change", "backdate")
        if (is_harmless and not is_weights) or not (path := self._of_the_script(given)):
            return given
        own = self._folder / OWN_FILES / self._short(path)
        if is_weights and _is_file(own):
            if use in ("move", "remove") and _is_file(path) and path in self._written:
                _unlink(path)
            return str(own)
        if use == "rmtree":
            shutil.rmtree(own, ignore_errors=True)
        for each in () if is_harmless else path.rglob("*") if use == "rmtree" else [path]:
            if not self._is_anothers(each, use):
                continue
            if each is path and self._has_own_place(path):
                return self._lead_away(path, own, use)
            self._keep(each)
        return given

    def note_writing(self, given: str, holder: object) -> None:
        """The file is whole once its `holder` is gone."""
        if path := self._of_the_script(given):
            self._open.append(path)
            self._touched.add(path)
            if holder is None:
                self._note_written(path, os.getpid())
            else:
                weakref.finalize(holder, self._note_written, path, os.getpid())

    def save_own(self) -> None:
        """At the exit, since another run has yet to write its files of those names."""
        for path in self._touched if self._fork.has_company and os.getpid() == self._process else ():
            with contextlib.suppress(OSError):
                if path in self._open or path in self._written:
                    self._copy_to_own(path)

    def _note_written(self, path: Path, writer: int) -> None:
        if writer == os.getpid():
            self._open.remove(path)
            self._written.add(path)
            # The other run has yet to write its file of that name.
            with contextlib.suppress(OSError):
                if self._has_own_place(path):
                    self._copy_to_own(path)

    def _copy_to_own(self, path: Path) -> None:
        """Weights that are there already are written there, and so are up to date."""
        own = self._folder / OWN_FILES / self._short(path)
        if self._fork.name not in path.name and not (_WEIGHTS.search(path.name) and _is_file(own)):
            _copy(path, own)

    def _has_own_place(self, path: Path) -> bool:
        is_wanted = self._fork.has_company and _WEIGHTS.search(path.name) and _is_file(path)
        # No rename leads to another file system.
        return bool(is_wanted) and _lstat(path).st_dev == _lstat(self._folder).st_dev

    def _of_the_script(self, given: str) -> Path | None:
        path = Path(os.path.abspath(given))  # noqa: PTH100
        is_temporary = path.is_relative_to(self._temporary) and not path.is_relative_to(self._home)
        if is_temporary or any(map(path.is_relative_to, self._apart)):
            return None
        # Libraries have their caches in hidden folders, and the adapters give a fork folders of its own.
        folders = self._short(path).parent.parts
        return None if any(each[0] == "." or each.endswith(f"-{self._fork.name}") for each in folders) else path

    def _is_anothers(self, path: Path, use: Use) -> bool:
        if not _is_file(path) or not _lstat(path).st_size or path in self._open or path in self._written:
            return False
        # A library may have written it in C, as a step on the way to another.
        is_new = _lstat(path).st_mtime >= self._began
        return not is_new or use == "overwrite" or (self._fork.has_company and use != "move")

    def _short(self, path: Path) -> Path:
        return path.relative_to(self._home if path.is_relative_to(self._home) else path.anchor)

    def _lead_away(self, path: Path, own: Path, use: Use) -> str:
        own.parent.mkdir(parents=True, exist_ok=True)
        if use == "overwrite":
            self._tell(own.parent, f"{self._short(path)} is another run's, so this fork has its own in {own.parent}.")
        elif use == "move":
            _copy(path, own)
        else:
            own.touch()
        return str(own)

    def _keep(self, path: Path) -> None:
        first = self._folder / "replaced" / self._short(path)
        try:
            _copy(path, first.with_name(f"{first.name}.latest") if _is_file(first) else first)
        except OSError as error:
            warn(f"the fork's script overwrites or deletes {path}, which cannot be kept: {error.strerror}.")
        else:
            self._tell(
                first.parent,
                f"this fork replaces or deletes {self._short(path)}. Such files are kept in {first.parent}.",
            )

    def _tell(self, folder: Path, text: str) -> None:
        if folder not in self._told:
            self._told.add(folder)
            say(text)


def _is_file(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return stat.S_ISREG(_lstat(path).st_mode)
    return False


def _stamp(path: Path) -> bytes:
    status = _lstat(path)
    return b"%d %d %d" % (status.st_ino, status.st_size, status.st_mtime_ns)


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{new_id()}")
    try:
        shutil.copy2(source, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@functools.cache
def watch_files() -> ForkFiles:
    """From `import busrun` on, since a script's set-up writes too."""
    files = ForkFiles(ForkPlace.from_json(os.environ[FORK_VARIABLE]))
    reading = [Call(os, name, {"path": "read"}) for name in ("stat", "lstat", "chmod")]
    others = Call(os, "link", {"src": "read"}), Call(shutil, "rmtree", {"path": "rmtree"})
    copying = Call(shutil, "copystat", {"src": "read", "dst": "backdate"})
    intercept((*WRITING, *reading, *others, copying), files.route, files.note_writing)
    atexit.register(files.save_own)
    return files


@functools.cache
def watch_tensor_files() -> None:
    """Only once the script has imported torch, before which it may set its environment."""
    import torch

    mapping, files = Call(torch.UntypedStorage, "from_file", {"filename": "read"}), watch_files()
    intercept((*writing_tensors(), mapping), files.route, files.note_writing)
