"""From a batch's loss to new weights: accumulation, loss scaling, clipping, optimizers and schedulers."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

from busrun.protocol.errors import UsageError
from busrun.protocol.names import unknown
from busrun.trainer.models import by_key

_TIMINGS = ("step", "epoch", "manual")


class Optimization:
    def __init__(self, optimizers: list[Optimizer], accumulate: int, clip_norm: float | None, fp16: str | None) -> None:
        """With fp16, `fp16` is the type of the device."""
        self.optimizers, self.accumulate, self.clip_norm, self._fp16 = optimizers, accumulate, clip_norm, fp16
        self.scaler = torch.amp.GradScaler(fp16) if fp16 else None
        self.is_plain = accumulate == 1 and clip_norm is None and fp16 is None
        """Whether there is nothing to do but `backward` and `step`."""
        self._planned = self._samples = 0

    def with_optimizers(self, given: Any, own: Iterable[Optimizer], modules: list[nn.Module]) -> "Optimization":
        """`given` is as for `optimizers_from`, or else settings for fresh copies of `own`."""
        is_settings = isinstance(given, Mapping) and not any(hasattr(each, "step") for each in given.values())
        if given is None or is_settings:
            optimizers = [_fresh_optimizer(each, given or {}) for each in own]
        else:
            optimizers = list(optimizers_from(given, modules).values())
        return Optimization(optimizers, self.accumulate, self.clip_norm, self._fp16)

    def begin_window(self) -> None:
        self._planned = self._samples = 0

    def backward(self, loss: torch.Tensor, samples: int) -> None:
        if self.accumulate > 1:
            # The step's size is known only at its end. Until then it is taken to be as many batches like the first.
            self._planned = self._planned or samples * self.accumulate
            self._samples += samples
            loss = loss / (self._planned / samples)
        (self.scaler.scale(loss) if self.scaler else loss).backward()

    def update(self) -> None:
        scaler, optimizers = self.scaler, self.optimizers
        if scaler:
            # It refuses an optimizer that has no gradient, as one that sits a step out.
            optimizers = [each for each in optimizers if _with_gradients([each])]
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
        if self._samples != self._planned:
            for parameter in _with_gradients(optimizers):
                parameter.grad.mul_(self._planned / self._samples)
        if self.clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(_with_gradients(optimizers), self.clip_norm)
        for optimizer in optimizers:
            if scaler:
                scaler.step(optimizer)
            else:
                optimizer.step()
        if scaler and optimizers:
            scaler.update()


def _with_gradients(optimizers: list[Optimizer]) -> list[Any]:
    parameters = (each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"])
    return list(dict.fromkeys(each for each in parameters if each.grad is not None))


def optimizers_from(given: Any, modules: list[nn.Module]) -> dict[str, Optimizer]:
    given = given(list(nn.ModuleList(modules).parameters())) if callable(given) else given
    return by_key("optimizer", given, lambda each: isinstance(each, Optimizer))


def _fresh_optimizer(optimizer: Optimizer, settings: Mapping[str, Any]) -> Optimizer:
    """One of the same kind, over the same parameters, with no state and with `settings` in place of its own."""
    if strangers := settings.keys() - optimizer.defaults.keys():
        raise UsageError(unknown(f"setting of {type(optimizer).__name__}", min(strangers), optimizer.defaults))
    accepted = inspect.signature(type(optimizer)).parameters
    defaults = {key: value for key, value in optimizer.defaults.items() if key in accepted}
    # The rate from before the schedule, which may have come down to nothing.
    groups = [
        {**group, "params": list(group["params"]), "lr": group.get("initial_lr", group["lr"]), **settings}
        for group in optimizer.param_groups
    ]
    return type(optimizer)(groups, **defaults)


class Schedules:
    def __init__(self, schedulers: Mapping[str, Any], schedule: str | Mapping[str, str] | None) -> None:
        if schedule is not None and not schedulers:
            raise UsageError("schedule= says when to step a scheduler, and there is none. Pass scheduler= too.")
        if isinstance(schedule, Mapping) and (strangers := schedule.keys() - schedulers.keys()):
            raise UsageError(f"schedule=: {unknown('scheduler', min(strangers), schedulers)}")
        timings = [
            (each, _timing(each, schedule.get(key) if isinstance(schedule, Mapping) else schedule))
            for key, each in schedulers.items()
        ]
        self.each_step: list[Callable[[], object]] = [each.step for each, when in timings if when == "step"]
        self.each_epoch: list[Callable[[], object]] = [each.step for each, when in timings if when == "epoch"]
        self.on_metrics: list[tuple[Callable[[float], object], str]] = [
            (each.step, when) for each, when in timings if when not in _TIMINGS
        ]
        self.latest: dict[str, Any] = {}
        """The value of each metric that a scheduler steps on."""

    def step_on_metrics(self, schedulers: list[tuple[Callable[[float], object], str]], logged: set[str]) -> None:
        for step_scheduler, metric in schedulers:
            if metric not in self.latest:
                raise UsageError(f"schedule=: {unknown('metric', metric, logged - {'loss'})}")
            step_scheduler(float(self.latest[metric]))


def _timing(scheduler: Any, when: str | None) -> str:
    if "metrics" in inspect.signature(scheduler.step).parameters:
        if when in (None, "step", "epoch"):
            raise UsageError(f"{type(scheduler).__name__} steps on a metric. Name one, as in schedule='val_loss'.")
    elif when is not None and when not in _TIMINGS:
        raise UsageError(f"for {type(scheduler).__name__}, {unknown('schedule', str(when), _TIMINGS)}")
    return when or ("step" if isinstance(scheduler, OneCycleLR | CyclicLR) else "epoch")
