"""Secrets and the environment's values, wherever a script has copied them to."""

import argparse
import inspect
import os
import re
import sys
import traceback
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from busrun.found.interpreter import read_variables
from busrun.found.reading import isinstance_of
from busrun.protocol.masking import HIDDEN, masked_arguments, masked_text, names_a_secret, without

# A shorter one would be found inside other texts by chance.
_SHORTEST_SETTING = 12
_TELLS_NOTHING = re.compile(r"\d{0,3}|true|false|none|yes|no|on|off|cpu|cuda", re.IGNORECASE)
_FEWEST_OF_A_COPY = 3
_MOST_SETTINGS = 300


class Secrets:
    def __init__(self, environment: Mapping[str, str], secrets: Iterable[str]) -> None:
        self._environment = environment
        named = {*secrets, *(value for key, value in environment.items() if is_secret_name(key))}
        self._whole = {each for each in (*environment.values(), *named) if not _TELLS_NOTHING.fullmatch(each)}
        # A folder is in every path below it.
        settings = {each for each in environment.values() if len(each) >= _SHORTEST_SETTING and each[0] != "/"}
        self._parts = (named & self._whole) | settings

    def hides(self, key: object, value: Any) -> bool:
        """An attention layer's `key` is no secret."""
        if value is None or type(value) is bool or isinstance_of(value, nn.Module):
            return False
        return is_secret_name(key) or self._is_environment(value)

    def masked(self, text: str, as_a_whole: bool) -> str:
        if as_a_whole and text in self._whole:
            return HIDDEN
        words = masked_arguments(without(text, self._parts).split(" "))
        return masked_text(" ".join(words))

    def _is_environment(self, value: Any) -> bool:
        if type(value) is type(self._environment) and type(value) is not dict:
            return True
        if not isinstance_of(value, dict):
            return False
        copied = [key for key, text in self._environment.items() if _is_same(dict.get(value, key), text)]
        return len(copied) >= _FEWEST_OF_A_COPY


def secrets_around(error: BaseException) -> set[str]:
    """What its text may quote from the environment, the command line, and the frames that it came through."""
    variables = (pair for table in _tables_around(error) for pair in table.items())
    secrets = {each for key, each in variables if type(each) is str and _is_likely_secret(key, each)}
    secrets |= {each for key, each in os.environ.items() if is_secret_name(key)}
    words = list(map(str, sys.argv))
    given = zip(words, masked_arguments(words), strict=True)
    secrets |= {word.removeprefix(shown.removesuffix(HIDDEN)) for word, shown in given if word != shown}
    return {each for each in secrets if not _TELLS_NOTHING.fullmatch(each)}


def _tables_around(error: BaseException) -> list[dict[Any, Any]]:
    """The variables of its frames and of its causes', and the settings among them."""
    errors, tables = [error], list[dict[Any, Any]]()
    for each in errors:
        errors += [
            cause
            for cause in (each.__cause__, each.__context__)
            if cause is not None and id(cause) not in map(id, errors)
        ]
        for frame, _ in traceback.walk_tb(each.__traceback__):
            # The variables of an `eval` may be any mapping, whose code is not to run here.
            is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
            tables += [dict.copy(frame.f_globals), read_variables(frame) if is_function else {}]
    inner = (vars(each) if type(each) is argparse.Namespace else each for table in tables for each in table.values())
    return [*tables, *[dict(each) for each in inner if type(each) is dict and len(each) <= _MOST_SETTINGS]]


def _is_likely_secret(variable: object, text: str) -> bool:
    """A dict's `key`, a text's `token` or a training `pass` is what a reader of the error needs."""
    if not is_secret_name(variable):
        return False
    name = str(variable).lower()
    if re.search(r"(^|_)key(_|$)", name):
        return bool(re.search("api|access|secret|private|auth|wandb", name))
    return len(text) >= _SHORTEST_SETTING or "password" in name


def is_secret_name(key: object) -> bool:
    return type(key) is str and names_a_secret(key)


def _is_same(value: object, text: str) -> bool:
    return type(value) is str and value == text
