"""The steps that change weights, in training and in fine-tuning."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from busrun.protocol.errors import BusrunError
from busrun.state.progress import Progress
from busrun.trainer.driver import Loop
from busrun.trainer.loop_state import LoopState
from busrun.trainer.measures import Timers
from busrun.trainer.optimization import Optimization
from busrun.trainer.ranks import Replicas, place_among_ranks
from busrun.worker.link.recorder import Recorder
from busrun.worker.loop.driver import PARKED


@dataclass
class TrainingLoop:
    state: LoopState
    optimization: Optimization
    """While fine-tuning, that mode's own."""
    find_unused_parameters: bool
    replicas: Replicas | None = None

    def replicate(self) -> None:
        if self.replicas is None and place_among_ranks()[1] > 1:
            self.replicas = Replicas(learners(self.state.runner), self.find_unused_parameters)

    def share_buffers(self) -> None:
        if self.replicas:
            self.replicas.share_buffers()

    def run(self, batches: Iterable[Any], recorder: Recorder | None, schedules: Sequence[Callable[[], object]]) -> Loop:
        """With no `recorder`, the steps are not the run's own."""
        # Written out flat: between torch's calls the caches are cold, and each call of Python's costs a microsecond.
        state, trainer, optimization = self.state, self.state.runner, self.optimization
        progress, hooks, timers = state.progress, state.hooks, state.timers if recorder else None
        begins_step, is_bare = True, not (state.dtype or self.replicas or timers)
        if timers:
            timers.lap(None)
        for batch in batches:
            if batch is PARKED:
                yield
                continue
            state.take(batch, progress.batch)
            del batch
            if timers:
                timers.lap("data")
            if begins_step:
                for optimizer in optimization.optimizers:
                    optimizer.zero_grad()
                if not optimization.is_plain:
                    optimization.begin_window()
            for hook in hooks["batch_start"]:
                hook(trainer)
            if is_bare:
                for hook in hooks["forward"] + hooks["regularizer"] + hooks["backward"]:
                    hook(trainer)
            else:
                self._forward_and_backward(progress.ends_step, timers)
            if begins_step := progress.ends_step:
                for hook in hooks["update"]:
                    hook(trainer)
                for step_scheduler in schedules:
                    step_scheduler()
                if timers:
                    timers.lap("update")
            self._report(progress, recorder)
            for hook in hooks["batch_end"]:
                hook(trainer)
            # A trainer that holds must not keep them on the GPU.
            trainer.batch = trainer.output = trainer.loss = None
            if timers:
                timers.lap(None)

    def _forward_and_backward(self, ends_step: bool, timers: Timers | None) -> None:
        state, trainer = self.state, self.state.runner

        def forward() -> torch.Tensor | None:
            with state.autocast():
                state.fire("forward")
                state.fire("regularizer")
            return trainer.loss

        if replicas := self.replicas:
            replicas.keep_up()
        with replicas.keeping_gradients_local() if replicas and not ends_step else contextlib.nullcontext():
            trainer.loss = replicas.forward(forward) if replicas else forward()
            if timers:
                timers.lap("forward")
            state.fire("backward")
        if timers:
            timers.lap("backward")

    def _report(self, progress: Progress, recorder: Recorder | None) -> None:
        state, trainer = self.state, self.state.runner
        loss: Any = trainer.loss
        if state.is_on_cpu and loss is not None:
            loss = loss.item()
        state.count(loss)
        if progress.ends_step:
            state.last_step = progress.step + 1
        if recorder is None:
            return
        if loss is not None and self.optimization.accumulate == 1:
            recorder.log({"loss": loss})
        elif loss is not None:
            recorder.mean("loss", loss * trainer.samples, trainer.samples)
        if state.wants_measures:
            state.measure()
            recorder.log(dict(trainer.measures))
        if state.timers and progress.ends_step:
            recorder.log(state.timers.take_laps())


def learners(trainer: Any) -> list[torch.nn.Module]:
    return [each for each in (*trainer.models.values(), trainer.loss_function) if isinstance(each, torch.nn.Module)]


def check_had_batches(progress: Progress) -> None:
    if progress.batch == 0:
        raise BusrunError(
            f"the data gave no batch in epoch {progress.epoch}. An iterator is used up after one epoch: pass the "
            "loader itself, or leave out max_epochs."
        )
