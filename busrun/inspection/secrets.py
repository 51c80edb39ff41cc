"""Secrets and the environment's values, wherever a script has copied them to."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from busrun.found.reading import isinstance_of
from busrun.protocol.masking import HIDDEN, masked_text, names_a_secret

# Anything shorter would be found inside other texts by chance.
_SHORTEST_SECRET, _SHORTEST_SETTING = 4, 12
_FEWEST_OF_A_COPY = 3


class Secrets:
    def __init__(self, environment: Mapping[str, str], variables: Iterable[tuple[Any, Any]]) -> None:
        self._environment = environment
        named = {value for key, value in (*environment.items(), *variables) if type(value) is str and _is_secret(key)}
        # Those are in every path below them.
        settings = {each for each in environment.values() if not each.startswith("/")}
        self._whole = {*environment.values(), *named} - {""}
        parts = {each for each in named if len(each) >= _SHORTEST_SECRET}
        self._parts = sorted(parts | {each for each in settings if len(each) >= _SHORTEST_SETTING}, key=len)[::-1]

    def hides(self, key: object, value: Any) -> bool:
        """An attention layer's `key` is no secret."""
        if value is None or type(value) is bool or isinstance_of(value, nn.Module):
            return False
        return _is_secret(key) or self._is_environment(value)

    def masked(self, text: str, as_a_whole: bool) -> str:
        if as_a_whole and text in self._whole:
            return HIDDEN
        for part in self._parts:
            text = text.replace(part, HIDDEN)
        return masked_text(text)

    def _is_environment(self, value: Any) -> bool:
        if type(value) is type(self._environment) and type(value) is not dict:
            return True
        if not isinstance_of(value, dict):
            return False
        copied = [key for key, text in self._environment.items() if _is_same(dict.get(value, key), text)]
        return len(copied) >= _FEWEST_OF_A_COPY


def _is_secret(key: object) -> bool:
    return type(key) is str and names_a_secret(key)


def _is_same(value: object, text: str) -> bool:
    return type(value) is str and value == text
