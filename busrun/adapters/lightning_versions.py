"""`ModelCheckpoint` calls a file `best-v1.ckpt` if `best.ckpt` is taken, which it must not be by discarded steps."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import msgspec

from busrun.adapters.lightning_state import savers
from busrun.files import write_atomically

LEDGER = "framework-files.json"
# With the place and the name of the parameter that has the new file.
_WRITERS = {"_save_checkpoint": (1, "filepath"), "_link_checkpoint": (2, "linkpath")}


class _Written(msgspec.Struct, frozen=True):
    run: str
    step: int
    size: int
    changed_ns: int


class OwnFiles:
    """Notes beside busrun's checkpoints what the callbacks write. Another job's file keeps its name."""

    def __init__(self, trainer: Any, directory: Path, run: Callable[[], str]) -> None:
        self._trainer, self._callbacks, self._ledger, self._run = trainer, savers(trainer), directory / LEDGER, run
        self._discarded: set[str] = set()

    def watch(self, patches: contextlib.ExitStack) -> None:
        for each in self._callbacks:
            replacements: dict[str, Any] = {
                name: functools.partial(self._write, getattr(each, name), *path) for name, path in _WRITERS.items()
            }
            replacements["file_exists"] = functools.partial(self._is_taken, each.file_exists)
            patches.enter_context(patch.multiple(each, **replacements))

    def go_back(self, seconds: float) -> None:
        """To the checkpoint of that time, once the trainer is restored."""
        trainer, step = self._trainer, self._trainer.global_step
        kept = {path for each in self._callbacks for path in (*each.best_k_models, each.best_model_path)}
        kept |= {each.last_model_path for each in self._callbacks}
        written = self._read() if trainer.is_global_zero else {}
        later = {path: each for path, each in written.items() if (each.step, each.changed_ns / 1e9) > (step, seconds)}
        discarded = {path for path, each in later.items() if each == self._describe(path, each.step)}
        self._discarded = trainer.strategy.broadcast(discarded - kept)

    def _is_taken(self, exists: Callable[..., bool], filepath: Any, *others: Any, **keywords: Any) -> bool:
        return str(filepath) not in self._discarded and exists(filepath, *others, **keywords)

    def _write(self, write: Callable[..., None], place: int, name: str, /, *arguments: Any, **keywords: Any) -> None:
        write(*arguments, **keywords)
        self._discarded.discard(path := str(arguments[place] if place < len(arguments) else keywords.get(name)))
        if self._trainer.is_global_zero and (written := self._describe(path, self._trainer.global_step)):
            there = {name: each for name, each in self._read().items() if os.path.lexists(name)}
            with contextlib.suppress(OSError, ValueError):
                write_atomically(self._ledger, msgspec.json.encode(there | {path: written}))

    def _describe(self, path: str, step: int) -> _Written | None:
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            return _Written(self._run(), step, status.st_size, status.st_mtime_ns)
        return None

    def _read(self) -> dict[str, _Written]:
        with contextlib.suppress(OSError, ValueError):
            return msgspec.json.decode(self._ledger.read_bytes(), type=dict[str, _Written])
        return {}
