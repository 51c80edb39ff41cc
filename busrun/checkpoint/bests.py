"""The weights with the best score, in a trainer's checkpoint directory."""

import json
import shutil
import urllib.parse
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from busrun.checkpoint.exports import write_safetensors
from busrun.checkpoint.manifest import BEST, DISCARDED, EARLIER_BESTS, FORMAT, SCORE
from busrun.files import sync, write_atomically
from busrun.protocol.snapshot import Best

_MOST_ASIDE = 3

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
        score = {"format": FORMAT, **best.as_dict(without={"path"})}
        write_atomically(folder / SCORE, json.dumps(score, indent=2).encode() + b"\n")

    def has(self, name: str) -> bool:
        return (self._home / name / SCORE).exists()

    def point_at(self, name: str | None) -> None:
        if name is None:
            self.link.unlink(missing_ok=True)
            return
        _point(self.link, name)

    def discard_unless_among(self, names: Collection[str]) -> None:
        """The others are kept aside, as a discarded checkpoint is, and those among `names` that were come back."""
        aside = self._directory() / DISCARDED / EARLIER_BESTS
        best = self.link.readlink().name if self.link.is_symlink() else None
        leaving = [each for each in self._home.glob("step-*") if each.name not in names]
        for folder in (each for each in aside.glob("step-*") if each.name in names and not self.has(each.name)):
            self._home.mkdir(exist_ok=True)
            folder.rename(self._home / folder.name)
        if leaving:
            for folder in sorted(aside.glob("step-*"), key=lambda each: each.stat().st_mtime)[:-_MOST_ASIDE]:
                shutil.rmtree(folder, ignore_errors=True)
            aside.mkdir(parents=True, exist_ok=True)
        for folder in leaving:
            shutil.rmtree(aside / folder.name, ignore_errors=True)
            folder.rename(aside / folder.name)
            if folder.name == best:
                _point(aside.with_name(BEST), best)

    def keep_only(self, names: Collection[str]) -> None:
        for folder in self._home.glob("step-*"):
            if folder.name not in names:
                shutil.rmtree(folder, ignore_errors=True)


def _point(link: Path, name: str) -> None:
    if link.is_dir() and not link.is_symlink():
        shutil.rmtree(link)
    new = link.with_name(f".{BEST}")
    new.unlink(missing_ok=True)
    new.symlink_to(Path(EARLIER_BESTS, name))
    new.replace(link)
