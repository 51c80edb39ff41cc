"""FedProx on a site: the gradient of mu/2 * |w - global|^2, added just before each optimizer steps."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer
from torch.utils.hooks import RemovableHandle

from busrun.protocol.errors import BusrunError
from busrun.state.modules import parameters_of
from busrun.state.registry import Registry


def check_can_pull(registry: Registry) -> None:
    optimizers = [piece.value for piece in registry.optimizers.values()]
    if not optimizers:
        raise BusrunError("FedProx acts through the optimizer, so put that in state=")
    if any(isinstance(each, LBFGS) for each in optimizers):
        raise BusrunError("FedProx does not work with LBFGS, which computes its gradients by itself")
    if registry.is_sharded():
        raise BusrunError("FedProx does not work with a sharded model")


class Proximal:
    def __init__(self, registry: Registry) -> None:
        self.anchors: dict[str, torch.Tensor] = {}
        self._registry = registry
        self._mu = 0.0
        self._names: dict[torch.Tensor, str] = {}
        self._hooks: list[RemovableHandle] = []

    def anchor_here(self, mu: float, names: Collection[str]) -> None:
        parameters = parameters_of(self._registry.model())
        self.pull_to(mu, {name: each.detach().clone() for name, each in parameters.items() if name in names})

    def pull_to(self, mu: float, anchors: Mapping[str, torch.Tensor]) -> None:
        self.let_go()
        self._mu, self.anchors = mu, dict(anchors)
        self._names = {each: name for name, each in parameters_of(self._registry.model()).items() if name in anchors}
        optimizers = [piece.value for piece in self._registry.optimizers.values()]
        self._hooks = [each.register_step_pre_hook(self._before_step) for each in optimizers]

    def leave_gpu(self) -> None:
        """Each goes back when it is next needed."""
        self.anchors = {name: each.cpu() for name, each in self.anchors.items()}

    def let_go(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.anchors, self._names, self._hooks = {}, {}, []

    def _before_step(
        self, optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """`arguments` begin with the optimizer. A closure makes the gradients anew, so the pull has to follow it."""
        is_positional = len(arguments) > 1
        closure = arguments[1] if is_positional else keywords.get("closure")
        if not callable(closure):
            self._pull(optimizer)
            return None

        def pulling() -> object:
            loss = closure()
            self._pull(optimizer)
            return loss

        if is_positional:
            return (arguments[0], pulling, *arguments[2:]), keywords
        return arguments, {**keywords, "closure": pulling}

    @torch.no_grad()
    def _pull(self, optimizer: Optimizer) -> None:
        # A GradScaler leaves it to a fused optimizer to unscale the gradients.
        scale = getattr(optimizer, "grad_scale", None)
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None or (name := self._names.get(parameter)) is None:
                    continue
                anchor = self.anchors[name] = self.anchors[name].to(parameter.device)
                pull = (parameter - anchor).mul_(self._mu if scale is None else self._mu * scale)
                if parameter.grad.is_sparse:
                    parameter.grad = parameter.grad + pull.sparse_mask(parameter.grad.coalesce())
                else:
                    parameter.grad.add_(pull)
