"""What the batch loops and the hooks have in common: the mode, its hooks and metrics, and the counters."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from busrun.notices import warn
from busrun.state.progress import Progress
from busrun.trainer.batches import count_samples, to_device
from busrun.trainer.hooks import Hooks, Mode
from busrun.trainer.measures import Timers, count_flops, size_of
from busrun.trainer.metrics import EpochMetrics

if TYPE_CHECKING:
    from busrun.trainer.runner import Runner

_SEEN_BY_HOOKS = ("mode", "batch", "batch_index", "samples", "output", "loss", "metrics")


class LoopState:
    def __init__(
        self, runner: "Runner", hooks: Hooks, metrics: Mapping[str, Any], dtype: Any, timers: bool, measure: bool
    ) -> None:
        """The batch at hand is in the attributes of `runner`, where hooks read it."""
        self.runner, self.dtype, self.wants_measures = runner, dtype, measure
        self.trains = runner.mode == "train"
        """Whether the worker's steps are those of training, and not the batches that it scores."""
        self.is_on_cpu = runner.device.type == "cpu"
        self.timers = Timers(runner.device) if timers else None
        self.hooks = self._main_hooks = hooks.busy[runner.mode]
        self.epoch_metrics = EpochMetrics(metrics, runner.device)
        self.progress = Progress()
        self.last_step = 0
        """The loop counts a step when the next is asked for, but its hooks see it done sooner."""
        self._hooks_by_mode, self._metrics = hooks.busy, metrics
        self._unusable: set[str] = set()

    @contextlib.contextmanager
    def in_mode(self, mode: Mode) -> Iterator[None]:
        """A hook may evaluate or fine-tune, and finds its own batch again afterwards."""
        runner, own = self.runner, (self.hooks, self.epoch_metrics, self.progress, self.last_step)
        seen = {name: getattr(runner, name) for name in _SEEN_BY_HOOKS}
        self.epoch_metrics = EpochMetrics(self._metrics, runner.device)
        runner.mode, self.hooks = mode, self._hooks_by_mode[mode]
        try:
            yield
        finally:
            self.hooks, self.epoch_metrics, self.progress, self.last_step = own
            vars(runner).update(seen)

    def fire(self, event: str) -> None:
        for hook in self.hooks[event]:
            hook(self.runner)

    def fire_main(self, event: str) -> None:
        for hook in self._main_hooks[event]:
            hook(self.runner)

    def take(self, batch: Any, index: int) -> None:
        runner = self.runner
        runner.batch = batch if self.is_on_cpu else to_device(batch, runner.device)
        runner.batch_index, runner.samples = index, count_samples(batch) or 1
        runner.output = runner.loss = None

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self.runner.device.type, self.dtype) if self.dtype else contextlib.nullcontext()

    def count(self, loss: Any) -> None:
        runner, metrics = self.runner, self.epoch_metrics
        if loss is not None:
            metrics.add("loss", loss, runner.samples)
        if metrics.has_metrics:
            metrics.score(runner.output, runner.split_batch(runner.batch)[1], runner.samples)

    def log(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            try:
                self.epoch_metrics.add(name, value, self.runner.samples or 1)
            except (TypeError, ValueError):
                # As in training, whose `on_forward` serves here too.
                if name not in self._unusable:
                    self._unusable.add(name)
                    warn(f"cannot log {name!r}: it is not one number. Such values are left out of the result.")

    def measure(self) -> None:
        runner, models, self.wants_measures = self.runner, list(self.runner.models.values()), False
        flops = count_flops(models, lambda: runner.model(runner.split_batch(runner.batch)[0]), runner.samples)
        runner.measures = size_of(models) | flops

    def at_safe_point(self) -> None:
        self.last_step = 0
        if self.timers:
            self.timers.lap(None)
