"""The trainer's side of `busrun verify`: a short run that writes down a fingerprint of its state after each step."""

import gc
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from busrun.data.fingerprint import fingerprint
from busrun.state.randomness import global_states
from busrun.worker.features.base import Feature
from busrun.worker.features.checkpoints.feature import Checkpoints
from busrun.worker.requests import RankRequests
from busrun.worker.states import Ending
from busrun.worker.worker import Worker

_STATEFUL = (LRScheduler, torch.optim.Optimizer, torch.amp.GradScaler)


class Verify(Feature):
    def __init__(self, worker: Worker, checkpoints: Checkpoints) -> None:
        assert worker.options.launch.probe
        self._worker, self._progress, self._checkpoints = worker, worker.progress, checkpoints
        self._probe = worker.options.launch.probe
        self._traced_step = -1
        self._batches = 0
        self._unregistered: dict[str, Any] | None = None

    @property
    def epoch_steps(self) -> int:
        """Epochs are cut short, so that a brief run also goes through their closing code."""
        return self._probe.epoch_steps

    def open(self) -> None:
        self._checkpoints.want_one(False)

    def note_batch(self, batch: object) -> None:
        self._batches = fingerprint(batch, self._batches)

    def filter_batches(
        self, batches: Iterator[Any], length: int | None, accumulate: int
    ) -> tuple[Iterator[Any], int | None]:
        most = self.epoch_steps * accumulate

        def watched() -> Iterator[Any]:
            for batch in itertools.islice(batches, max(most - self._progress.batch, 0)):
                self.note_batch(batch)
                yield batch

        return watched(), None if length is None else min(length, most)

    def next_due(self) -> int:
        return self._progress.step + 1

    def act(self, news: None, requests: RankRequests) -> RankRequests:
        step = self._progress.step
        if step != self._traced_step:
            # First, since a framework may have to save and come again.
            if step in self._probe.save_at:
                self._checkpoints.save_now()
            self._traced_step = step
            self._trace()
            if step >= self._probe.steps:
                raise SystemExit(0)
        return requests

    def review_ending(self, ending: Ending) -> Ending:
        # What comes after the block may publish a model, and this one is not worth it.
        raise SystemExit(0)

    def _trace(self) -> None:
        if self._unregistered is None:
            self._unregistered = self._find_unregistered()
        registry, progress = self._worker.registry, self._progress
        random = {f"the random state of {name}": state for name, state in global_states().items()}
        # Causes come before their effects, so that the first difference is the one to mend.
        pieces = {
            **{name: each.state_dict() for name, each in self._unregistered.items()},
            "the position in the data": (progress.epoch, progress.batch),
            "the batch": self._batches,
            **random,
            "params": self._worker.tuning.params,
            **{
                piece.path: piece.read()
                for key, piece in registry.pieces.items()
                if key not in registry.modules | registry.optimizers
            },
            **{f"the settings of {piece.path}": piece.read()["param_groups"] for piece in registry.optimizers.values()},
            **{
                registry.pieces[key].path: registry.pieces[key].read()
                for key in (*registry.modules, *registry.optimizers)
            },
        }
        self._batches = 0
        fingerprints = {name: fingerprint(value) for name, value in pieces.items()}
        line = {"step": progress.step, "pieces": fingerprints, "unregistered": list(self._unregistered)}
        with Path(self._probe.trace).open("a") as trace:
            print(json.dumps(line), file=trace)

    def _find_unregistered(self) -> dict[str, Any]:
        """These may matter only after more steps than a brief run makes, so they are looked for."""
        registered = [piece.value for piece in self._worker.registry.pieces.values()]
        covered = {id(each) for each in _with_parts(registered)}
        gc.collect()
        found = [each for each in gc.get_objects() if issubclass(type(each), _STATEFUL) and id(each) not in covered]
        # A wrapper whose inner optimizer is registered has no state of its own.
        found = [
            each
            for each in found
            if isinstance(each, LRScheduler) or id(getattr(each, "optimizer", None)) not in covered
        ]
        kinds: dict[str, list[Any]] = {}
        for each in found:
            role = (
                "a scheduler"
                if isinstance(each, LRScheduler)
                else "an optimizer"
                if hasattr(each, "param_groups")
                else "a scaler"
            )
            kinds.setdefault(f"{role} ({type(each).__name__}) that is not in state=", []).append(each)
        return {name: _Together(members) for name, members in sorted(kinds.items())}


class _Together:
    """Objects of one kind, whose order is not the same in every process."""

    def __init__(self, members: list[Any]) -> None:
        self._members = members

    def state_dict(self) -> list[int]:
        return sorted(fingerprint(each.state_dict()) for each in self._members)


def _with_parts(values: list[Any], depth: int = 3) -> Iterator[Any]:
    """A SequentialLR saves the schedulers in it, but no scheduler saves its optimizer."""
    for value in values:
        yield value
        parts = list(value) if isinstance(value, list | tuple) else list(getattr(value, "__dict__", {}).values())
        if depth:
            saved = [
                part
                for part in parts
                if not (isinstance(value, LRScheduler) and isinstance(part, torch.optim.Optimizer))
            ]
            yield from _with_parts([part for part in saved if isinstance(part, (*_STATEFUL, list, tuple))], depth - 1)
