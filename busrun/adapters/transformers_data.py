"""The batches of a Transformers Trainer, which takes them in windows of one step each."""

import contextlib
import inspect
import itertools
import math
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from accelerate import skip_first_batches
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from accelerate.utils import find_batch_size

from busrun.adapters.framework import TrainingData
from busrun.adapters.training import Training
from busrun.data import wrappers
from busrun.data.feed import length_of
from busrun.data.passes import Source
from busrun.found.interpreter import read_variables, write_variables
from busrun.found.node import ABSENT
from busrun.worker.loop.stepper import Batches


class Resumed(NamedTuple):
    """Where the run began, if that was at a checkpoint of the Trainer's own."""

    path: str
    epoch: int
    batch: int


class Windows(TrainingData):
    def __init__(self, trainer: Any, training: Training) -> None:
        """Before `take` has replaced the Trainer's `get_batch_samples`."""
        self._trainer, self._training, self._get_batches = trainer, training, trainer.get_batch_samples
        self._whole: Any = None
        self._loader: Any = None
        """This epoch's. It lacks the batches that came before a checkpoint of the Trainer's own."""
        self.resumed: Resumed | None = None
        self.size = 0
        """The batches of the step that has yet to be counted."""
        self._per_epoch = 0
        self._is_in_batches = self._is_over = False

    def begin(self, loader: Any, per_epoch: int, resumed: Resumed | None) -> None:
        self._whole = self._loader = loader
        self._per_epoch, self.resumed = per_epoch, resumed

    def open_epoch(self, epoch: int) -> dict[str, Any]:
        """Returns the arguments of the Trainer's `_run_epoch` that concern its data."""
        self._loader, self._is_in_batches, self.size = self._loader_for(epoch), False, 0
        steps_left = math.ceil((self._per_epoch - self._training.progress.batch) / self._accumulation())
        return {"train_dataloader": Batches(self._loader, self._begin_pass), "num_update_steps_per_epoch": steps_left}

    def close_epoch(self) -> None:
        self._count()
        self._training.end_pass()
        self._loader = self._whole

    def take(self, _batches: Iterator[Any], _count: int, device: Any) -> tuple[list[Any], Any]:
        """In place of `get_batch_samples`: the next step's."""
        training, progress = self._training, self._training.progress
        if self._is_in_batches:
            self._count()
            batch = progress.batch
        else:
            self._is_in_batches, batch = True, 0
            training.enter_batches()
        has_more = self._batches_left() > 0 and training.before_batch(self._pass_over)
        if batch != progress.batch:
            # The Trainer counts an epoch's batches in a variable of its own.
            write_variables(frame_of("_run_epoch", "epoch_iterator"), {"step": progress.batch - 1})
        if not has_more:
            self._is_over = True
            return [], None
        batches, items = self._get_batches(training.passes, min(self._accumulation(), self._batches_left()), device)
        if self.resumed and self.resumed[1:] == (progress.epoch, progress.batch) and progress.batch:
            self._trainer._load_rng_state(self.resumed.path)
        for each in batches:
            training.note_batch(each, _samples_in)
        self.size, self._is_over = len(batches), not batches
        return batches, items

    def loader(self) -> Any:
        return self._loader

    def length(self) -> int | None:
        return length_of(self._whole)

    def source(self, iterator: Any) -> Source:
        def inner() -> list[Any]:
            frame = iterator.gi_frame if inspect.isgenerator(iterator) else None
            return list(read_variables(frame).values()) if frame else [iterator]

        return Source(iterator, self.length(), False, wrappers.is_stream(self._loader), inner)

    def can_place(self) -> bool:
        """On several ranks, that one's generator has collectives."""
        return not issubclass(type(self._loader), DataLoaderDispatcher) or self._trainer.args.world_size == 1

    @contextlib.contextmanager
    def placing(self) -> Iterator[Any]:
        """Accelerate's generator has to be run to its first `yield`, and is not to load two batches for that."""
        with contextlib.ExitStack() as stack:
            if issubclass(type(self._loader), DataLoaderShard | DataLoaderDispatcher):
                stand_ins = [torch.zeros(1)] * 2
                stack.enter_context(patch.object(self._loader.base_dataloader, "__iter__", lambda: iter(stand_ins)))
            yield ABSENT

    def _loader_for(self, epoch: int) -> Any:
        """As the Trainer goes on from a checkpoint of its own."""
        trainer, resumed = self._trainer, self.resumed
        if resumed is None or resumed.epoch != epoch:
            return self._whole
        if resumed.batch:
            return getattr(trainer, "get_resumed_dataloader", skip_first_batches)(self._whole, resumed.batch)
        if not self._training.state.returning_to:
            trainer._load_rng_state(resumed.path)
        return self._whole

    def _begin_pass(self) -> Iterator[Any]:
        training, self._is_over = self._training, False
        if not training.state.returning_to:
            training.prepare_pass(self._loader)
            training.take_pass(iter(self._loader))
        return training.passes

    def _count(self) -> None:
        training, size, self.size = self._training, self.size, 0
        training.loop.count(size, steps := self._trainer.state.global_step - training.progress.step)
        if size:
            # Transformers 5.3 makes no step of a stream's last few batches, and keeps their gradients for the next.
            training.is_between_steps = steps > 0

    def _pass_over(self) -> tuple[int, bool]:
        wanted = min(self._accumulation(), left := self._batches_left())
        count = sum(1 for _ in itertools.islice(self._training.passes, wanted))
        self._trainer.state.epoch = self._training.progress.epoch + 1 - (left - count) / self._per_epoch
        return count, 0 < count < left

    def _accumulation(self) -> int:
        return int(self._trainer.args.gradient_accumulation_steps)

    def _batches_left(self) -> int:
        return 0 if self._is_over else self._per_epoch - self._training.progress.batch


def frame_of(function: str, variable: str) -> FrameType:
    """The Trainer's own, and not that of a subclass which calls it."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == function)
    return next(each for each in frames if variable in each.f_code.co_varnames)


def _samples_in(batch: Any) -> int | None:
    """As the Trainer itself counts them."""
    with contextlib.suppress(TypeError, ValueError, IndexError):
        return int(find_batch_size(batch))
    return None
