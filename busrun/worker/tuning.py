"""What `set` can change: the user's params, a factor over each optimizer's learning rate, and its other numbers."""

import copy
import math
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from busrun.protocol.errors import BusrunError
from busrun.protocol.names import listing, nearest
from busrun.state.registry import Registry
from busrun.worker.link.displaying import displayable
from busrun.worker.optimizer_numbers import OptimizerNumbers

# A snapshot goes out several times a second, and has to fit in a message.
_MOST_SHOWN = 256
_MOST_SHOWN_BYTES = 2048

Rate = tuple[float, float | None]
"""The rate that was asked for, and the rate that the user's schedule gave at that moment. Or a factor, and None."""


class Tuning:
    def __init__(
        self,
        params: dict[str, Any],
        registry: Registry,
        log: Callable[[dict[str, Any]], None],
        follow: Callable[[], None],
    ) -> None:
        """It takes `params` over. `follow` notes an optimizer that the script has replaced."""
        self._log, self._follow, self._pieces = log, follow, registry.optimizers
        self._others: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._thread = threading.get_ident()
        self.params = params
        self._declared = copy.deepcopy(self.params)
        main = "optimizer" if registry.is_found and len(self._pieces) > 1 else None
        with_rates = [key for key, each in self._pieces.items() if "lr" in each.value.param_groups[0]]
        named = {"lr" if len(self._pieces) == 1 or key == main else f"{key}.lr": key for key in with_rates}
        # A param of the same name is the user's own way of setting the rate.
        self._optimizers = {name: key for name, key in named.items() if name not in self.params}
        self._factors = {f"{name}_factor": name for name in named if f"{name}_factor" not in self.params}
        self._by_rate_name = named
        self.numbers = OptimizerNumbers(self._pieces, main, self.params)
        self.rates: dict[str, Rate] = {}
        self._scheduled: dict[str, list[Any]] = {}
        """The schedule's rates, kept while `optimizer.step()` sees the scaled ones."""
        self._hooks: list[RemovableHandle] = []

    def shown(self) -> dict[str, Any]:
        """For any thread."""
        rates = {name: _scaled(self._scheduled_rate(name), self.rates.get(name)) for name in self._optimizers}
        params = {key: _brief(value) for key, value in list(self.params.items())[:_MOST_SHOWN]}
        factors = {
            key: rate[0] for key, name in self._factors.items() if (rate := self.rates.get(name)) and rate[1] is None
        }
        return {**displayable(params), **rates, **factors, **self.numbers.shown()}

    def plan(self, values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Rate]]:
        """Check every value, and change nothing."""
        params, rates = {}, {}
        self.check(values)
        if not self._declared.keys() >= values.keys():
            self._follow()
        for key, value in values.items():
            if key in self._optimizers:
                rates[key] = self._plan_rate(key, value)
            elif key in self._factors:
                rates[self._factors[key]] = float(value), None
            else:
                params[key] = value
        return params, rates

    def check(self, values: Mapping[str, Any]) -> None:
        """As far as that is the same at any step."""
        known = [*self._declared, *self._optimizers, *self._factors, *self.numbers.names]
        for key, value in values.items():
            if key not in known:
                guess = nearest(key, known)
                raise BusrunError(
                    f"there is no {key!r} to set{f' (did you mean {guess!r}?)' if guess else ''}. {self._settable()}"
                )
            if (rate := self._factors.get(key)) in self._optimizers and rate in values:
                raise BusrunError(f"{rate} and {key} both set the rate. Give one of them.")
            if key in self._optimizers or key in self._factors:
                self._check_amount(key, value)
            else:
                (self._convert if key in self._declared else self.numbers.check)(key, value)

    def converted(self, params: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self._convert(key, value) for key, value in params.items() if key in self._declared}

    def apply(self, params: Mapping[str, Any], rates: Mapping[str, Rate]) -> None:
        self.params.update(self.converted(params))
        self.rates = self.rates | {key: rate for key, rate in rates.items() if key in self._by_rate_name}
        self.numbers.set(params)
        if (self.rates or self.numbers.given) and not self._hooks:
            # Global hooks run outside an optimizer's own, so the user's hooks see the rate that is in effect.
            self._hooks = [
                register_optimizer_step_pre_hook(self._scale),
                register_optimizer_step_post_hook(self._unscale),
            ]

    def restore(self, params: Mapping[str, Any], rates: Mapping[str, Rate], numbers: Mapping[str, Any]) -> None:
        self.params.update(params)
        self.rates, self.numbers.given = {}, dict(numbers)
        self.apply({}, rates)

    def close(self) -> None:
        for name in list(self._scheduled):
            self._put_back(name)
        for hook in self._hooks:
            hook.remove()

    def _scheduled_rate(self, name: str) -> float:
        optimizer = self._optimizer(name)
        # No call between the test and the read, so the training thread cannot get in between.
        rate = self._scheduled[name][0] if name in self._scheduled else optimizer.param_groups[0]["lr"]
        return math.nan if rate is None else float(rate)

    def _check_amount(self, name: str, value: object) -> None:
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise BusrunError(f"{name} takes a number, 0 or more, not {value!r}. {self._settable()}")

    def _plan_rate(self, name: str, value: float) -> Rate:
        scheduled = self._scheduled_rate(name)
        if not scheduled > 0:
            raise BusrunError(
                f"{name} is a factor over the schedule, whose rate is {scheduled:g} at this step. Make a step first."
            )
        return float(value), scheduled

    def _convert(self, key: str, value: Any) -> Any:
        declared = self._declared[key]
        kind = type(declared.item() if isinstance(declared, np.generic) else declared)
        if declared is None or type(value) is kind:
            return value
        if (kind, type(value)) in ((float, int), (tuple, list)):
            return kind(value)
        raise BusrunError(f"{key} takes a value of type {kind.__name__}, not {value!r}. {self._settable()}")

    def _settable(self) -> str:
        kinds = {
            **{key: type(value).__name__ for key, value in self._declared.items()},
            **dict.fromkeys((*self._optimizers, *self._factors), "float"),
            **self.numbers.names,
        }
        return f"What can be set: {listing((f'{key} ({kind})' for key, kind in kinds.items()), most=50) or 'nothing'}."

    def _name_of(self, optimizer: Optimizer) -> str | None:
        return next((name for name in self.rates if self._optimizer(name) is optimizer), None)

    def _optimizer(self, name: str) -> Optimizer:
        optimizer: Optimizer = self._pieces[self._by_rate_name[name]].value
        return optimizer

    def _scale(self, optimizer: Optimizer, *_arguments: object) -> None:
        name = self._name_of(optimizer)
        if name is None and optimizer not in self._others and threading.get_ident() == self._thread:
            self._others.add(optimizer)
            self._follow()
            name = self._name_of(optimizer)
        self.numbers.enforce(optimizer)
        # A subclass's step that calls its parent's runs the hooks twice.
        if name and name not in self._scheduled:
            self._scheduled[name] = [group["lr"] for group in optimizer.param_groups]
            for group in optimizer.param_groups:
                group["lr"] = _scaled(group["lr"], self.rates[name])
            # What the script reads from its optimizer or its scheduler lacks the factor.
            self._log({f"{name}_effective": optimizer.param_groups[0]["lr"]})

    def _unscale(self, optimizer: Optimizer, *_arguments: object) -> None:
        name = self._name_of(optimizer)
        if name in self._scheduled:
            self._put_back(name)

    def _put_back(self, name: str) -> None:
        for group, rate in zip(self._optimizer(name).param_groups, self._scheduled[name], strict=False):
            group["lr"] = rate
        del self._scheduled[name]


def _brief(value: Any) -> Any:
    if isinstance(value, str | list | tuple | dict) and (
        len(value) > _MOST_SHOWN_BYTES or len(repr(value)) > _MOST_SHOWN_BYTES
    ):
        return f"<{type(value).__name__} of {len(value)}>"
    return value


def _scaled(scheduled: Any, rate: Rate | None) -> Any:
    # In this order, a schedule that has not moved gives exactly the rate that was asked for.
    return scheduled if rate is None else rate[0] * (scheduled / (rate[1] or 1))
