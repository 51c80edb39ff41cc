"""An optimizer's numbers other than its rate, such as `weight_decay`, as `set` changes them."""

import math
from collections.abc import Container, Mapping
from typing import Any

from torch.optim import Optimizer

from busrun.protocol.errors import BusrunError
from busrun.state.optimizers import OptimizerAdapter

_SHARES = ("momentum", "betas", "dampening", "rho")
"""They lie below 1."""
_COUNTS = (int, int | None, "int", "int | None")


class OptimizerNumbers:
    def __init__(self, optimizers: Mapping[str, OptimizerAdapter], main: str | None, taken: Container[str]) -> None:
        """Those of the only optimizer, or of the `main` one, have no prefix. Names that are `taken` are params."""
        self.given: dict[str, Any] = {}
        """By name: the value, and the numbers of the groups that get it."""
        self._optimizers = optimizers
        places = {
            setting if len(optimizers) == 1 or key == main else f"{key}.{setting}": (key, setting)
            for key, each in optimizers.items()
            for setting, value in getattr(each.value, "defaults", {}).items()
            if setting != "lr" and _is_numeric(value)
        }
        self._places = {name: place for name, place in places.items() if name not in taken}
        self.names = {name: self._kind_of(name) for name in self._places}
        """With the types that they take."""

    def shown(self) -> dict[str, Any]:
        return {name: value for name, (value, _) in self.given.items()}

    def check(self, name: str, value: Any) -> None:
        default, most = self._default(name), 1 if self._places[name][1] in _SHARES else math.inf
        if self.names[name] == "int" and not (type(value) is int and value >= 0):
            raise BusrunError(f"{name} takes a whole number, 0 or more, not {value!r}.")
        count = len(default) if isinstance(default, tuple | list) else None
        fits = _is_numeric(value) and count == (len(value) if isinstance(value, list) else None)
        if not (fits and all(0 <= each < most for each in (value if count else [value]))):
            what = f"a list of {count} numbers" if count else "a number"
            raise BusrunError(
                f"{name} takes {what}, {'from 0 to below 1' if most == 1 else '0 or more'}, not {value!r}."
            )

    def set(self, values: Mapping[str, Any]) -> None:
        for name in values.keys() & self._places.keys():
            key, setting = self._places[name]
            groups = (optimizer := self._optimizers[key].value).param_groups
            # A group that the script keeps free of decay stays so.
            chosen = [number for number, group in enumerate(groups) if group.get(setting)] or list(range(len(groups)))
            self.given = self.given | {name: [values[name], self.given[name][1] if name in self.given else chosen]}
            self.enforce(optimizer)

    def enforce(self, optimizer: Optimizer) -> None:
        """Also before each step, since a scheduler may have written its own."""
        for name, (value, numbers) in self.given.items():
            if name in self._places and self._optimizers[(place := self._places[name])[0]].value is optimizer:
                for group in (each for number, each in enumerate(optimizer.param_groups) if number in numbers):
                    group[place[1]] = tuple(value) if isinstance(value, list) else value

    def _kind_of(self, name: str) -> str:
        """A count is known by its annotation, since `weight_decay=2` is no count."""
        key, setting = self._places[name]
        makers = (vars(each).get("__init__") for each in type(self._optimizers[key].value).__mro__)
        is_count = any(getattr(each, "__annotations__", {}).get(setting) in _COUNTS for each in makers)
        return "list" if isinstance(self._default(name), tuple | list) else "int" if is_count else "float"

    def _default(self, name: str) -> Any:
        key, setting = self._places[name]
        return self._optimizers[key].value.defaults.get(setting)


def _is_numeric(value: object) -> bool:
    parts = value if isinstance(value, tuple | list) else [value]
    return bool(parts) and all(type(each) in (int, float) for each in parts)
