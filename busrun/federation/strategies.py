"""How a round's updates become the next global model."""

import importlib
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from busrun.federation.averaging import Update, at_least_fp32, average
from busrun.protocol.errors import UsageError
from busrun.protocol.names import unknown


class Strategy:
    """Override `aggregate`, and the two methods for state if there is any."""

    proximal = 0.0
    """Above 0, sites add this / 2 times their squared distance from the global parameters to their loss."""

    def aggregate(
        self, parameters: Mapping[str, torch.Tensor], updates: Sequence[Update]
    ) -> Mapping[str, torch.Tensor]:
        """New values, by name, for any of the global model's weights. Those that it leaves out are averaged.

        Args:
            parameters: The global model's, without its buffers. A tied one comes once. They may be changed in place.
            updates: Those that passed all checks, in the order of their sites' names.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define aggregate(parameters, updates)")

    def state_dict(self) -> dict[str, Any]:
        """Saved after each round."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


class FedAvg(Strategy):
    """The mean, weighted by samples (McMahan et al. 2017)."""

    def aggregate(
        self, parameters: Mapping[str, torch.Tensor], updates: Sequence[Update]
    ) -> Mapping[str, torch.Tensor]:
        return {}


class FedProx(FedAvg):
    """FedAvg, with each site drawn towards the global model while it trains (Li et al. 2020)."""

    def __init__(self, mu: float = 0.01) -> None:
        if isinstance(mu, bool) or not isinstance(mu, int | float) or not 0 <= mu < math.inf:
            raise UsageError(f"FedProx: mu is a number, 0 or more, not {mu!r}.")
        self.proximal = float(mu)


class _ServerOptimizer(Strategy):
    """Takes the global parameters minus their average as a gradient."""

    def __init__(self, kind: type[torch.optim.Optimizer], **settings: Any) -> None:
        self._kind, self._settings = kind, settings
        self._states: dict[str, dict[str, Any]] = {}
        self._masters: dict[str, torch.Tensor] = {}
        """fp32 copies of narrower parameters, in which small steps add up."""
        try:
            kind([torch.zeros(1)], **settings)
        except (TypeError, ValueError, IndexError) as error:
            raise UsageError(f"{type(self).__name__}: {error}. Its settings are {settings}.") from None

    def aggregate(
        self, parameters: Mapping[str, torch.Tensor], updates: Sequence[Update]
    ) -> Mapping[str, torch.Tensor]:
        results = {}
        # One at a time, so that only one gradient exists.
        for name, value in parameters.items():
            if not (value.is_floating_point() or value.is_complex()):
                continue
            if value.dtype != at_least_fp32(value.dtype):
                self._masters[name] = value = self._masters[name] if name in self._masters else value.float()
            value.grad = average(updates, name).to(value.dtype).neg_().add_(value)
            optimizer = self._kind([value], **self._settings)
            optimizer.state[value] = self._states.setdefault(name, {})
            optimizer.step()
            value.grad = None
            results[name] = value
        return results

    def state_dict(self) -> dict[str, Any]:
        return {"states": self._states, "masters": self._masters}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._states, self._masters = state["states"], state["masters"]


class FedAvgM(_ServerOptimizer):
    """SGD with momentum on the server (Hsu et al. 2019). With `nesterov`, DiLoCo's outer optimizer."""

    def __init__(self, lr: float = 1.0, momentum: float = 0.9, nesterov: bool = False) -> None:
        super().__init__(torch.optim.SGD, lr=lr, momentum=momentum, nesterov=nesterov)


class FedAdam(_ServerOptimizer):
    """Adam on the server (Reddi et al. 2021), with torch's bias correction."""

    def __init__(self, lr: float = 0.01, betas: Sequence[float] = (0.9, 0.99), eps: float = 1e-3) -> None:
        super().__init__(torch.optim.Adam, lr=lr, betas=tuple(betas) if isinstance(betas, list) else betas, eps=eps)


_BY_NAME = {kind.__name__.lower(): kind for kind in (FedAvg, FedProx, FedAvgM, FedAdam)}


def choose_strategy(name: str | Strategy, settings: Mapping[str, Any]) -> Strategy:
    if isinstance(name, Strategy) and not settings:
        return name
    if not isinstance(name, str):
        raise UsageError(f"strategy= takes a name with settings=, or an instance of Strategy without, not {name!r}.")
    kind = _find(name) if ":" in name else _BY_NAME.get(name.lower())
    if kind is None:
        raise UsageError(f'{unknown("strategy", name, _BY_NAME)} For your own, write "package.module:Class".')
    signature = inspect.signature(kind)
    try:
        signature.bind(**settings)
    except TypeError as error:
        raise UsageError(f"the strategy {kind.__name__}{signature} cannot take these settings: {error}.") from None
    return kind(**settings)


def _find(path: str) -> type[Strategy]:
    module_name, _, name = path.partition(":")
    try:
        kind = getattr(importlib.import_module(module_name), name, None)
    except (ImportError, ValueError, TypeError) as error:
        raise UsageError(f"cannot import the strategy {path}: {error}.") from None
    if not (inspect.isclass(kind) and issubclass(kind, Strategy)):
        raise UsageError(f"{module_name} has no subclass of busrun.federation.Strategy that is called {name!r}.")
    return kind
