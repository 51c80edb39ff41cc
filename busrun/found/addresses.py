"""A dict's keys that are the `id` of a layer or a parameter. Those are others in each process, and their names not."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from busrun.state.modules import parameters_of, submodules_of

_LEAST_ADDRESS = 2**20


class Addresses:
    def __init__(self, modules: Callable[[], Mapping[str, nn.Module]] = dict) -> None:
        self._modules = modules
        self._names: dict[int, str] = {}
        """Each keeps its first, also if pruning gives it another."""
        self._addresses: dict[str, int] = {}
        self._is_current = False

    def look_again(self) -> None:
        self._is_current = False

    def named(self, entries: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        return {self._names.get(key, key) if type(key) is int else key: value for key, value in entries}

    def is_one(self, key: object) -> bool:
        if type(key) is not int or key < _LEAST_ADDRESS:
            return False
        self._update()
        return key in self._names

    def name_of(self, part: object) -> str | None:
        """Its place in the model."""
        return self._names[id(part)].removeprefix("id(").removesuffix(")") if self.is_one(id(part)) else None

    def key_for(self, name: Any) -> Any:
        if type(name) is not str or not name.startswith("id("):
            return name
        self._update()
        return self._addresses.get(name, name)

    def _update(self) -> None:
        for key, module in () if self._is_current else self._modules().items():
            for name, part in (*submodules_of(module).items(), *parameters_of(module).items()):
                self._addresses[self._names.setdefault(id(part), f"id({key}{'.' * bool(name)}{name})")] = id(part)
        self._is_current = True
