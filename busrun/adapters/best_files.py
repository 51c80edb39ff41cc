"""The files of a framework's best checkpoint, which its job may load at its end.

Steps that are then discarded may have had it deleted or written over, and another machine has never had it. So each of
busrun's checkpoints has them too, and puts them back.
"""

import contextlib
import filecmp
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from busrun.checkpoint.files import Enclose
from busrun.checkpoint.manifest import PARTIAL
from busrun.notices import warn

FOLDER = "framework-best"

Version = tuple[str, int, int, int]


class BestFiles:
    """Each is copied once, since the job may write over its own. Later checkpoints link to that copy."""

    def __init__(self, kept_in: str = FOLDER) -> None:
        self._kept_in = kept_in
        self._copies: dict[Version, Path] = {}

    def enclosing(self, files: Iterable[Path]) -> Enclose:
        """They are opened now, since the job may delete them before the checkpoint is written."""
        opened = {_version(file): file for file in (each.open("rb") for each in files if each.is_file())}

        def enclose(partial: Path) -> list[Path]:
            kept = [each for each, file in opened.items() if self._keep(each, file, partial / self._kept_in)]
            whole = partial.with_name(partial.name.removeprefix(PARTIAL))
            self._copies = {each: whole / self._kept_in / each[0] for each in kept}
            return [partial / self._kept_in / name for name, *_ in kept]

        return enclose

    def _keep(self, version: Version, file: BinaryIO, folder: Path) -> bool:
        folder.mkdir(exist_ok=True)
        with file:
            with contextlib.suppress(KeyError, OSError):
                os.link(self._copies[version], folder / version[0])
                return True
            with (folder / version[0]).open("wb") as copy:
                shutil.copyfileobj(file, copy)
            if is_torn := _version(file) != version:
                (folder / version[0]).unlink()
        return not is_torn


def is_as_kept(checkpoint: Path, folder: Path) -> bool:
    """Whether that folder has the files as the checkpoint has them."""
    return folder.is_dir() and not _differing(checkpoint / FOLDER, folder)


def put_back(checkpoint: Path, folder: Path, kept_in: str = FOLDER) -> None:
    """Into a folder that the job has chosen, and never the checkpoint."""
    try:
        for kept in _differing(checkpoint / kept_in, folder):
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(kept, partial := folder / f".{kept.name}.partial")
            partial.replace(folder / kept.name)
    except OSError as error:
        warn(f"the job's best checkpoint cannot be put back in {folder}: {error.strerror}.")


def _differing(kept: Path, folder: Path) -> list[Path]:
    names = [each.name for each in kept.glob("*") if each.is_file()]
    filecmp.clear_cache()
    _, different, missing = filecmp.cmpfiles(kept, folder, names, shallow=False)
    return [kept / name for name in (*different, *missing)]


def _version(file: BinaryIO) -> Version:
    status = os.fstat(file.fileno())
    return Path(file.name).name, status.st_ino, status.st_size, status.st_mtime_ns
