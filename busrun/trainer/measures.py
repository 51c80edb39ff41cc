"""What a model is and what a step costs: size, FLOPs and the time of each phase."""

import time
from collections.abc import Callable, Iterable

import torch
from torch import nn

from busrun.notices import warn
from busrun.trainer.models import evaluating


class Timers:
    def __init__(self, device: torch.device) -> None:
        self.totals = dict.fromkeys(("data", "forward", "backward", "update"), 0.0)
        self._device = device
        self._laps: dict[str, float] = {}
        self._since = time.perf_counter()

    def lap(self, phase: str | None) -> None:
        """Book the time since the last lap under `phase`, or nowhere."""
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        now = time.perf_counter()
        if phase:
            self.totals[phase] += now - self._since
            self._laps[f"{phase}_seconds"] = self._laps.get(f"{phase}_seconds", 0.0) + now - self._since
        self._since = now

    def take_laps(self) -> dict[str, float]:
        laps, self._laps = self._laps, {}
        return laps


def size_of(models: Iterable[nn.Module]) -> dict[str, float]:
    together = nn.ModuleList(models)
    parameters = list(together.parameters())
    return {
        "parameters": sum(each.numel() for each in parameters),
        "model_bytes": sum(each.numel() * each.element_size() for each in (*parameters, *together.buffers())),
    }


def count_flops(models: Iterable[nn.Module], forward: Callable[[], object], samples: int) -> dict[str, float]:
    """In a pass of its own, since the counter changes how some operations are computed."""
    try:
        from torch.utils.flop_counter import FlopCounterMode

        # With gradients on, or attention layers take a fused path that the counter cannot see into.
        with evaluating(models), torch.enable_grad(), FlopCounterMode(display=False) as counter:
            forward()
        return {"flops_per_sample": counter.get_total_flops() / samples}
    except Exception as error:
        warn(f"cannot count the model's FLOPs, and goes on without: {error!r}")
        return {}
