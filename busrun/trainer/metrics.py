"""An epoch's loss and metrics, in which each sample has the same weight."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from busrun.protocol.errors import UsageError
from busrun.protocol.names import unknown
from busrun.state.exchange import Exchange


def accuracy(output: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    if output.ndim != targets.ndim + 1 or output.shape[1] < 2:
        raise UsageError(
            f"accuracy takes a score for each class, and class numbers as targets, not the shapes {list(output.shape)} "
            f"and {list(targets.shape)}. Give a function of your own, or a torchmetrics object."
        )
    return (output.argmax(1) == targets).sum(dtype=torch.float32) / targets.numel()


_BUILT_IN = {"accuracy": accuracy}


def name_metrics(metrics: Any) -> dict[str, Any]:
    if metrics is None:
        return {}
    # A MetricCollection has items too.
    if not hasattr(metrics, "items"):
        listed = list(metrics) if isinstance(metrics, Iterable) and not _is_metric(metrics) else [metrics]
        metrics = {
            each if isinstance(each, str) else getattr(each, "__name__", type(each).__name__): each for each in listed
        }
        if len(metrics) < len(listed):
            raise UsageError("two of the metrics would have the same name. Give them in a dict, each under its own.")
    named = {}
    for name, metric in metrics.items():
        if isinstance(metric, str) and metric not in _BUILT_IN:
            raise UsageError(
                f"{unknown('metric', metric, _BUILT_IN)} Give any other as a function or from torchmetrics."
            )
        if not _is_metric(metric) or name in ("loss", "<lambda>"):
            raise UsageError(
                f"metrics= takes a dict of names other than 'loss', each with a function of the output and the targets "
                f"or a torchmetrics object, not {name!r}: {metric!r}."
            )
        named[name] = _BUILT_IN[metric] if isinstance(metric, str) else metric
    return named


def _is_metric(value: object) -> bool:
    return isinstance(value, str) or callable(value)


class EpochMetrics:
    def __init__(self, metrics: Mapping[str, Any], device: torch.device) -> None:
        self.has_metrics = bool(metrics)
        self._device = device
        self._sums: dict[str, tuple[Any, int]] = {}
        self._functions: dict[str, Callable[[Any, Any], Any]] = {}
        self._objects: dict[str, Any] = {}
        for name, metric in metrics.items():
            if isinstance(metric, nn.Module) and hasattr(metric, "compute"):
                # Its own copy, so that a validation in mid-epoch leaves the training figures alone.
                self._objects[name] = own = copy.deepcopy(metric).to(device)
                own.persistent(True)  # type: ignore[operator]
            else:
                self._functions[name] = metric
        self.reset()

    def add(self, name: str, mean: Any, samples: int) -> None:
        if type(mean) is not float:
            if isinstance(mean, torch.Tensor) and mean.numel() != 1:
                raise UsageError(f"{name} is to be one number for a batch, not a tensor of shape {list(mean.shape)}.")
            # On a GPU the sum stays there, so that no step waits for it. Apple's has no float64.
            on_gpu = isinstance(mean, torch.Tensor) and not (mean.is_cpu or mean.is_mps)
            mean = mean.detach().double() if on_gpu else mean.item() if isinstance(mean, torch.Tensor) else float(mean)
        total, count = self._sums.get(name, (0.0, 0))
        self._sums[name] = total + mean * samples, count + samples

    @torch.no_grad()
    def score(self, output: Any, targets: Any, samples: int) -> None:
        output = output.detach() if isinstance(output, torch.Tensor) else output
        for name, function in self._functions.items():
            self.add(name, function(output, targets), samples)
        for metric in self._objects.values():
            metric.update(output, targets)

    def results(self, ranks: Exchange) -> dict[str, float]:
        """Over all those ranks' samples."""
        sums: dict[str, tuple[float, int]] = {}
        was_scored = any(each.update_called for each in self._objects.values())
        all_ranks = ranks.gather("an epoch's metrics", (self._plain_sums(), was_scored))
        for each_ranks, _ in all_ranks:
            for name, (total, count) in each_ranks.items():
                sums[name] = sums.get(name, (0.0, 0))[0] + total, sums.get(name, (0.0, 0))[1] + count
        results = {name: total / count if count else math.nan for name, (total, count) in sums.items()}
        for name, metric in self._objects.items() if any(scored for _, scored in all_ranks) else ():
            for part in metric.modules():
                # torchmetrics would go by the process group, also where one rank scores by itself.
                part.distributed_available_fn = lambda: ranks.size > 1
            results |= _flatten(name, metric.compute())
        return results

    def running_loss(self) -> dict[str, float]:
        """For any thread."""
        total, count = self._sums.get("loss", (0.0, 0))
        return {"loss": float(total) / count} if count else {}

    def reset(self) -> None:
        self._sums = {}
        for metric in self._objects.values():
            metric.reset()

    def state_dict(self) -> dict[str, Any]:
        return {
            "sums": self._plain_sums(),
            "objects": {name: (each.update_count, each.state_dict()) for name, each in self._objects.items()},
        }

    def _plain_sums(self) -> dict[str, tuple[float, int]]:
        return {name: (float(total), count) for name, (total, count) in self._sums.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reset()
        self._sums = dict(state["sums"])
        for name in self._objects.keys() & state["objects"].keys():
            metric = self._objects[name]
            metric._update_count, saved = state["objects"][name]
            metric.load_state_dict(saved)
            metric.to(self._device)


def _flatten(name: str, result: Any) -> dict[str, float]:
    """A value for each class, say, becomes name_0, name_1 and so on."""
    if isinstance(result, torch.Tensor):
        result = result.item() if result.numel() == 1 else result.tolist()
    if isinstance(result, Mapping | list | tuple):
        parts = result.items() if isinstance(result, Mapping) else enumerate(result)
        return {flat: value for key, part in parts for flat, value in _flatten(f"{name}_{key}", part).items()}
    return {name: float(result)}
