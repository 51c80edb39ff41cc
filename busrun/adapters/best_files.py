"""The files of a framework's best checkpoint, which its job may load at its end.

Steps that are then discarded may have had it deleted for a better one, and another machine has never had it. So each
of busrun's checkpoints has a second name for them, and gives them back where they are missing.
"""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from busrun.checkpoint.files import Enclose
from busrun.notices import warn

FOLDER = "framework-best"


def enclosing(files: Iterable[Path]) -> Enclose:
    """They are opened now, since the job may delete them before the checkpoint is written."""
    opened = [each.open("rb") for each in files if each.is_file()]

    def enclose(checkpoint: Path) -> list[Path]:
        return [_keep(each, checkpoint / FOLDER / Path(each.name).name) for each in opened]

    return enclose


def give_back(checkpoint: Path, folder: Path) -> None:
    """Into a folder that the job has chosen, and never the checkpoint."""
    try:
        for kept in (checkpoint / FOLDER).glob("*"):
            if kept.is_file() and not (folder / kept.name).exists():
                folder.mkdir(parents=True, exist_ok=True)
                # A copy, since the job may write over it.
                shutil.copyfile(kept, partial := folder / f".{kept.name}.partial")
                partial.replace(folder / kept.name)
    except OSError as error:
        warn(f"the job's best checkpoint is missing from {folder}, and cannot be put back: {error.strerror}.")


def _keep(file: BinaryIO, target: Path) -> Path:
    target.parent.mkdir(exist_ok=True)
    with file:
        try:
            os.link(file.name, target)
        except OSError:
            with target.open("wb") as copy:
                shutil.copyfileobj(file, copy)
    return target
