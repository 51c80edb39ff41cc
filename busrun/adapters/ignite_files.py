"""The files that an Ignite job's own handlers write."""

import contextlib
import functools
import shutil
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ignite.handlers import Checkpoint, DiskSaver

from busrun.adapters import best_files
from busrun.adapters.framework import folder_of_fork
from busrun.checkpoint.files import Enclose
from busrun.found.snapshot import Snapshot
from busrun.state.instances import instances_of


class HandlerFiles:
    def __init__(self, found: Snapshot | None, fork: str | None, patches: contextlib.ExitStack) -> None:
        values = [node.value for node in found.nodes.values()] if found else []
        handlers: list[Any] = [each for each in values if issubclass(type(each), Checkpoint)]
        handlers = [each for each in handlers if isinstance(each.save_handler, DiskSaver)]
        self._best = next((each for each in handlers if each.score_function), None)
        self._copies = best_files.BestFiles()
        for saver in instances_of(DiskSaver):
            patches.enter_context(patch.object(saver, "remove", functools.partial(_remove_once, saver)))
        # Or a fork would write over its source's best checkpoint, and delete it.
        self._sources = [(each, Path(each.save_handler.dirname)) for each in handlers if fork]
        for each, source in self._sources:
            each.save_handler.dirname = folder = Path(folder_of_fork(str(source), str(fork)))
            folder.mkdir(parents=True, exist_ok=True)

    def enclose_best(self) -> Enclose | None:
        file = self._best and self._best.last_checkpoint
        return self._copies.enclosing([Path(file)]) if file else None

    def put_best_back(self, checkpoint: Path) -> None:
        if self._best:
            best_files.put_back(checkpoint, Path(self._best.save_handler.dirname))

    def put_last_back(self, checkpoint: Path) -> None:
        """Of a run that has ended. A fork's script looks for the other handlers' files in the fork's folders too."""
        self.put_best_back(checkpoint)
        for handler, source in self._sources:
            if handler.last_checkpoint and not (file := Path(handler.last_checkpoint)).exists():
                with contextlib.suppress(FileNotFoundError):
                    shutil.copyfile(source / file.name, file)


def _remove_once(saver: Any, filename: str) -> None:
    """The steps that are made again may have removed it the first time."""
    if Path(saver.dirname, filename).exists():
        type(saver).remove(saver, filename)
