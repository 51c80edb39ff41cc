"""Which optimizer of the script's stepped last, and when."""

import threading

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from busrun.state.progress import Progress


class LastUpdate:
    def __init__(self, progress: Progress, is_watched: bool) -> None:
        self.optimizer: int | None = None
        """Its id."""
        self.step = 0
        self._groups: list[dict[str, list[torch.Tensor]]] = []
        self._progress, self._thread = progress, threading.get_ident()
        self._hook = register_optimizer_step_post_hook(self._note) if is_watched else None

    def was_by(self, optimizer: object, step: int) -> bool:
        return (self.optimizer, self.step) == (id(optimizer), step)

    def parameters(self) -> list[torch.Tensor]:
        return [each for group in self._groups for each in group["params"]]

    def restore(self, optimizer: object | None, step: int) -> None:
        self.optimizer, self.step, self._groups = None if optimizer is None else id(optimizer), step, []

    def close(self) -> None:
        self._groups = []
        if self._hook:
            self._hook.remove()

    def _note(self, optimizer: torch.optim.Optimizer, *_hook_arguments: object) -> None:
        if threading.get_ident() == self._thread:
            self.optimizer, self.step, self._groups = id(optimizer), self._progress.filing_step, optimizer.param_groups
