"""The steps and epochs that change weights, in training and in fine-tuning."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from busrun.protocol.errors import BusrunError, UsageError
from busrun.protocol.names import unknown
from busrun.state.exchange import ALONE, Exchange
from busrun.trainer.engine import Engine
from busrun.trainer.measures import Timers
from busrun.trainer.models import by_key, place_state
from busrun.trainer.optimization import Optimization, Schedules
from busrun.trainer.ranks import Replicas, place_among_ranks
from busrun.worker.owner import PARKED
from busrun.worker.progress import Progress
from busrun.worker.recorder import Recorder
from busrun.worker.stepper import check_count


class Learning(Engine):
    _ROLE = "trainer"
    _MAIN = "train"

    def __init__(
        self,
        *,
        optimizer: Any = None,
        scheduler: Any = None,
        schedule: str | Mapping[str, str] | None = None,
        regularizer: Callable[[nn.Module], torch.Tensor] | None = None,
        accumulate: int = 1,
        clip_norm: float | None = None,
        validate: str | bool = True,
        find_unused_parameters: bool = False,
        **keywords: Any,
    ) -> None:
        check_count("accumulate", accumulate, least=1)
        if clip_norm is not None and not (isinstance(clip_norm, int | float) and clip_norm > 0):
            raise UsageError(f"clip_norm takes a number above 0, not {clip_norm!r}.")
        if regularizer is not None and not callable(regularizer):
            raise UsageError(f"regularizer takes a function of the model that returns a term, not {regularizer!r}.")
        if not isinstance(validate, str | bool | None):
            raise UsageError("validate takes a split's name or False. Put data in data={'train': ..., 'val': ...}.")
        self.optimizers: dict[str, Optimizer] = {}
        super().__init__(**keywords)
        self._find_unused_parameters = find_unused_parameters
        self._replicas: Replicas | None = None
        self.optimizers = self._optimizers_from(self.build_optimizer() if optimizer is None else optimizer)
        if not self.optimizers:
            raise UsageError("a Trainer needs an optimizer. Pass optimizer=, or override build_optimizer.")
        scheduler = self.build_scheduler() if scheduler is None else scheduler
        self.schedulers: dict[str, Any] = by_key("scheduler", scheduler, lambda each: hasattr(each, "state_dict"))
        self._schedules = Schedules(self.schedulers, schedule)
        self._updates = Optimization(list(self.optimizers.values()), int(accumulate), clip_norm, self._new_scaler())
        self._regularizer, self._validate = regularizer, validate
        if regularizer is None:
            self._hooks.skip(Learning.on_regularizer)
        self._recorder: Recorder | None = None
        self._steering: dict[str, Any] = {}
        """The latest value of each metric that a scheduler steps on."""
        self._place()

    def build_optimizer(self) -> Any:
        """For a subclass that is given no `optimizer`. The models are on their device by then."""
        return None

    def build_scheduler(self) -> Any:
        """For a subclass that is given no `scheduler`."""
        return None

    def on_regularizer(self) -> None:
        """Add to `loss`."""
        if self._regularizer and self.loss is not None:
            term = self._regularizer(self.model)
            self.loss = self.loss + term
            self.log(regularizer=term)

    def on_backward(self) -> None:
        if self.loss is None:
            raise UsageError("there is no loss. Pass loss=, or set self.loss in on_forward.")
        if self._updates.is_plain:
            self.loss.backward()
        else:
            self._updates.backward(self.loss, self.samples)

    def on_update(self) -> None:
        """Unscale, clip, and step every optimizer. Once a step, after its last batch."""
        if self._updates.is_plain:
            for optimizer in self._updates.optimizers:
                optimizer.step()
        else:
            self._updates.update()

    @property
    def optimizer(self) -> Optimizer:
        """The only one. While fine-tuning, that mode's own."""
        if len(self._updates.optimizers) > 1:
            raise UsageError("there are several optimizers: take one from `optimizers` by its key.")
        return self._updates.optimizers[0]

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        """With fp16: for an `on_backward` or an `on_update` of your own."""
        return self._updates.scaler

    def log(self, mapping: Mapping[str, Any] | None = None, /, **values: Any) -> None:
        if self.mode != "train":
            super().log(mapping, **values)
            return
        values = {**(mapping or {}), **values}
        for _, metric in self._schedules.on_metrics:
            if metric in values:
                value = values[metric]
                self._steering[metric] = value.detach() if isinstance(value, torch.Tensor) else value
        if self._recorder:
            self._recorder.log(values)

    def _optimizers_from(self, given: Any) -> dict[str, Optimizer]:
        if callable(given):
            given = given(list(nn.ModuleList(self._learners()).parameters()))
        return by_key("optimizer", given, lambda each: isinstance(each, Optimizer))

    def _learners(self) -> list[nn.Module]:
        return [each for each in (*self.models.values(), self.loss_function) if isinstance(each, nn.Module)]

    def _replicate(self) -> None:
        if self._replicas is None and place_among_ranks()[1] > 1:
            self._replicas = Replicas(self._learners(), self._find_unused_parameters)

    def _new_scaler(self) -> torch.amp.GradScaler | None:
        return torch.amp.GradScaler(self.device.type) if self._dtype == torch.float16 else None

    def _place(self, device: torch.device | None = None) -> None:
        super()._place(device)
        place_state(self.optimizers.values())

    def _switch_to_training(self) -> None:
        for model in self.models.values():
            # Not one that is training already, whose layers in `eval` are so on purpose, and not a frozen one.
            if not model.training and any(each.requires_grad for each in model.parameters()):
                model.train()

    def _learn(
        self, batches: Iterable[Any], progress: Progress, recorder: Recorder | None
    ) -> Generator[None, None, None]:
        """With no `recorder`, the steps are not the run's own."""
        # Written out flat: between torch's calls the caches are cold, and each call of Python's costs a microsecond.
        updates, hooks, timers = self._updates, self._hooks_now, self._timers if recorder else None
        schedules = self._schedules.each_step if recorder else ()
        begins_step, is_bare = True, not (self._dtype or self._replicas or timers)
        if timers:
            timers.lap(None)
        for batch in batches:
            if batch is PARKED:
                yield
                continue
            self._take(batch, progress.batch)
            del batch
            if timers:
                timers.lap("data")
            if begins_step:
                for optimizer in updates.optimizers:
                    optimizer.zero_grad()
                if not updates.is_plain:
                    updates.begin_window()
            for hook in hooks["batch_start"]:
                hook(self)
            if is_bare:
                for hook in hooks["forward"] + hooks["regularizer"] + hooks["backward"]:
                    hook(self)
            else:
                self._forward_and_backward(progress.ends_step, timers)
            if begins_step := progress.ends_step:
                for hook in hooks["update"]:
                    hook(self)
                for step_scheduler in schedules:
                    step_scheduler()
                if timers:
                    timers.lap("update")
            self._report(progress, recorder)
            for hook in hooks["batch_end"]:
                hook(self)
            # A trainer that holds must not keep them on the GPU.
            self.batch = self.output = self.loss = None
            if timers:
                timers.lap(None)

    def _forward_and_backward(self, ends_step: bool, timers: Timers | None) -> None:
        def forward() -> torch.Tensor | None:
            with self._autocast():
                self._fire("forward")
                self._fire("regularizer")
            return self.loss

        if replicas := self._replicas:
            replicas.keep_up()
        with replicas.keeping_gradients_local() if replicas and not ends_step else contextlib.nullcontext():
            self.loss = replicas.forward(forward) if replicas else forward()
            if timers:
                timers.lap("forward")
            self._fire("backward")
        if timers:
            timers.lap("backward")

    def _report(self, progress: Progress, recorder: Recorder | None) -> None:
        loss: Any = self.loss
        if self._is_on_cpu and loss is not None:
            loss = loss.item()
        self._count(loss)
        if progress.ends_step:
            self._last_made = progress.step + 1
        if recorder is None:
            return
        if loss is not None and self._updates.accumulate == 1:
            recorder.log({"loss": loss})
        elif loss is not None:
            recorder.mean("loss", loss * self.samples, self.samples)
        if self._measures_wanted:
            self._measure()
            recorder.log(dict(self.measures))
        if self._timers and progress.ends_step:
            recorder.log(self._timers.take_laps())

    def _close_epoch(self, ranks: Exchange) -> None:
        results = {f"train_{name}": value for name, value in self._tally.results(ranks).items()}
        self._tally.reset()
        if split := self._validation_split():
            if self._replicas:
                self._replicas.share_buffers()
            # Each forward pass of a sharded model takes all ranks, so they cannot have shares of different lengths.
            scorers = ALONE if self._registry().is_sharded() else ranks
            results |= {f"{split}_{name}": value for name, value in self._evaluate(split, None, scorers).items()}
        self.metrics = results
        self.log(results)
        for step_scheduler in self._schedules.each_epoch:
            step_scheduler()
        on_metrics = self._schedules.on_metrics
        late = [each for each in on_metrics if each[1] not in results]
        self._step_on_metrics(itertools.filterfalse(late.__contains__, on_metrics))
        self._fire("epoch_end")
        # Those hooks may be what logs it.
        self._step_on_metrics(late)

    def _step_on_metrics(self, schedulers: Iterable[tuple[Callable[[float], object], str]]) -> None:
        for step_scheduler, metric in schedulers:
            if metric not in self._steering:
                logged = (self._recorder.keys if self._recorder else set()) - {"loss"}
                raise UsageError(f"schedule=: {unknown('metric', metric, logged)}")
            step_scheduler(float(self._steering[metric]))

    def _validation_split(self) -> str | None:
        if self._validate is True:
            return "val" if "val" in self._splits.names() else None
        return self._validate or None


def check_had_batches(progress: Progress) -> None:
    if progress.batch == 0:
        raise BusrunError(
            f"the data gave no batch in epoch {progress.epoch}. An iterator is used up after one epoch: pass the "
            "loader itself, or leave out max_epochs."
        )
