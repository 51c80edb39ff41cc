"""Weights that wait for their scores, and the scores that have come, in a trainer's checkpoint directory."""

import mmap
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from busrun.checkpoint.manifest import FORMAT, check_format
from busrun.files import read_patiently, sync, write_atomically
from busrun.notices import warn
from busrun.protocol.messages import Score
from busrun.protocol.model import Invalid, Model
from busrun.protocol.records import Mark
from busrun.protocol.snapshot import Follower

WAITING = "waiting"
LABEL, EVALUATORS, SCORES = "label.json", "evaluators.json", "scores.jsonl"


class _Stored(Model, kw_only=True):
    format: int = FORMAT


class Label(_Stored, kw_only=True):
    step: int
    basis: Mark
    sizes: dict[str, int]
    """By module."""
    evaluators: list[str]


class _Evaluators(_Stored, kw_only=True):
    evaluators: list[Follower]


class _Logged(_Stored, kw_only=True):
    score: Score


_Kind = TypeVar("_Kind", bound=_Stored)


class WaitingWeights:
    def __init__(self, checkpoint_directory: Callable[[], Path]) -> None:
        self._directory = checkpoint_directory

    @property
    def path(self) -> Path:
        return self._directory() / WAITING

    @property
    def _evaluators(self) -> Path:
        return self.path / EVALUATORS

    @property
    def _scores(self) -> Path:
        return self.path / SCORES

    def labels(self) -> list[Label]:
        """In step order. Clears what a kill has left half written."""
        labels = []
        for folder in self.path.glob("step-*"):
            if label := self._read(Label, folder / LABEL):
                labels.append(label)
            else:
                shutil.rmtree(folder, ignore_errors=True)
        return sorted(labels, key=lambda label: label.step)

    def write(self, label: Label, parcel: Mapping[str, list[memoryview]]) -> None:
        folder = self._folder(label)
        try:
            folder.mkdir(parents=True)
            for index, key in enumerate(label.sizes):
                with (folder / f"{index}.weights").open("wb") as file:
                    file.writelines(parcel[key])
                sync(Path(file.name))
            write_atomically(folder / LABEL, label.to_json().encode())
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def read(self, label: Label) -> dict[str, list[memoryview]]:
        parcel = {}
        for index, key in enumerate(label.sizes):
            with (self._folder(label) / f"{index}.weights").open("rb") as file:
                parcel[key] = [memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))]
        return parcel

    def remove(self, label: Label) -> None:
        (self._folder(label) / LABEL).unlink(missing_ok=True)
        shutil.rmtree(self._folder(label), ignore_errors=True)

    def evaluators(self) -> list[Follower]:
        stored = self._read(_Evaluators, self._evaluators)
        return stored.evaluators if stored else []

    def write_evaluators(self, evaluators: list[Follower]) -> None:
        self.path.mkdir(exist_ok=True)
        write_atomically(self._evaluators, _Evaluators(evaluators=evaluators).to_json().encode())

    def scores(self) -> list[Score]:
        lines = read_patiently(self._scores, Path.read_bytes).split(b"\n") if self._scores.exists() else []
        return [logged.score for line in lines if line and (logged := self._parse(_Logged, line, self._scores))]

    def add_score(self, score: Score) -> None:
        self.path.mkdir(exist_ok=True)
        with self._scores.open("ab") as file:
            # The line break comes first, so that a line which a full disk cut short cannot spoil this one.
            file.write(b"\n" + _Logged(score=score).to_json().encode())
        sync(self._scores)

    def _folder(self, label: Label) -> Path:
        return self.path / name_for(label.step, label.basis)

    def _read(self, kind: type[_Kind], path: Path) -> _Kind | None:
        return self._parse(kind, read_patiently(path, Path.read_bytes), path) if path.exists() else None

    def _parse(self, kind: type[_Kind], content: bytes, path: Path) -> _Kind | None:
        try:
            check_format(path, _Stored.from_json(content).format)
            return kind.from_json(content)
        except Invalid:
            warn(f"{path} is damaged, so a step may go without its score.")
            return None


def name_for(step: int, basis: Mark) -> str:
    """An abort can make a run come to one step twice."""
    return f"step-{step}-{basis.branch[:8]}-{basis.number}"
