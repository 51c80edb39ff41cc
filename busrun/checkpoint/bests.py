"""The weights with the best score, in a trainer's checkpoint directory."""

import json
import shutil
import urllib.parse
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from busrun.checkpoint.exports import read_safetensors, write_safetensors
from busrun.checkpoint.manifest import BEST, DISCARDED, EARLIER_BESTS, FORMAT
from busrun.files import sync, write_atomically
from busrun.protocol.snapshot import Best

Modules = Mapping[str, Mapping[str, Any]]
"""State dicts, by the modules' keys."""


class Bests:
    """`best` is a link into a directory that also has the earlier ones to which an abort may return."""

    def __init__(self, checkpoint_directory: Callable[[], Path]) -> None:
        self._directory = checkpoint_directory

    @property
    def link(self) -> Path:
        return self._directory() / BEST

    @property
    def _home(self) -> Path:
        return self._directory() / EARLIER_BESTS

    def add(self, name: str, best: Best, modules: Modules) -> None:
        folder = self._home / name
        folder.mkdir(parents=True, exist_ok=True)
        for key, weights in modules.items():
            path = folder / f"{urllib.parse.quote(key, safe='')}.safetensors"
            write_safetensors(weights, path)
            sync(path)
        score = {"format": FORMAT, **best.model_dump(exclude={"path"})}
        write_atomically(folder / "score.json", json.dumps(score, indent=2).encode() + b"\n")

    def has(self, name: str) -> bool:
        return (self._home / name / "score.json").exists()

    def point_at(self, name: str | None) -> None:
        if name is None:
            self.link.unlink(missing_ok=True)
            return
        new = self.link.with_name(f".{BEST}")
        new.unlink(missing_ok=True)
        new.symlink_to(Path(EARLIER_BESTS, name))
        new.replace(self.link)

    def discard_unless_among(self, names: Collection[str]) -> None:
        """The one that was the best is kept aside, as a discarded checkpoint is."""
        if self.link.is_symlink() and self.link.exists() and self.link.readlink().name not in names:
            aside = self.link.parent / DISCARDED / BEST
            shutil.rmtree(aside, ignore_errors=True)
            aside.parent.mkdir(exist_ok=True)
            self.link.resolve().rename(aside)

    def keep_only(self, names: Collection[str]) -> None:
        for folder in self._home.glob("step-*"):
            if folder.name not in names:
                shutil.rmtree(folder, ignore_errors=True)


def read_best(folder: Path) -> Modules:
    return {urllib.parse.unquote(path.stem): read_safetensors(path) for path in folder.glob("*.safetensors")}
