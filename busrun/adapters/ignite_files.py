"""The files that an Ignite job's own handlers write."""

import contextlib
import functools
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
        for each in handlers if fork else ():
            each.save_handler.dirname = folder = Path(folder_of_fork(str(each.save_handler.dirname), str(fork)))
            folder.mkdir(parents=True, exist_ok=True)
        others = (each for each in handlers if each is not self._best)
        self._others = {f"framework-last-{number}": each for number, each in enumerate(others)}

    def enclose(self, has_ended: bool) -> Enclose:
        """The best file. At the run's end also the other handlers' last ones, which the script may go on to load."""
        kept = [(self._copies, self._best)] if self._best else []
        kept += [(best_files.BestFiles(folder), each) for folder, each in self._others.items() if has_ended]
        parts = [copies.enclosing([Path(each.last_checkpoint)]) for copies, each in kept if each.last_checkpoint]
        return lambda checkpoint: [file for part in parts for file in part(checkpoint)]

    def put_best_back(self, checkpoint: Path) -> None:
        if self._best:
            best_files.put_back(checkpoint, Path(self._best.save_handler.dirname))

    def put_last_back(self, checkpoint: Path) -> None:
        """Of a run that has ended. A later stage may have written over them, and a fork has never had them."""
        self.put_best_back(checkpoint)
        for folder, each in self._others.items():
            best_files.put_back(checkpoint, Path(each.save_handler.dirname), folder)


def _remove_once(saver: Any, filename: str) -> None:
    """The steps that are made again may have removed it the first time."""
    if Path(saver.dirname, filename).exists():
        type(saver).remove(saver, filename)
