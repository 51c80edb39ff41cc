"""Secrets and the environment's values, wherever a script has copied them to."""

import argparse
import os
import re
import sys
import traceback
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from busrun.found.reading import isinstance_of
from busrun.protocol.masking import HIDDEN, masked_arguments, masked_text, names_a_secret, without

# A shorter one would be found inside other texts by chance.
_SHORTEST_SETTING = 12
_TELLS_NOTHING = re.compile(r"\d{0,3}|true|false|none|yes|no|on|off|cpu|cuda", re.IGNORECASE)
_FEWEST_OF_A_COPY = 3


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
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    tables = [dict(table) for frame in frames for table in (frame.f_locals, frame.f_globals)]
    tables += [vars(each) for table in tables for each in table.values() if type(each) is argparse.Namespace]
    texts = ((key, each) for table in tables for key, each in table.items() if type(each) is str)
    secrets = {each for key, each in texts if is_secret_name(key) and not _is_likelier_data(key, each)}
    secrets |= {each for key, each in os.environ.items() if is_secret_name(key)}
    given = zip(sys.argv, masked_arguments(sys.argv), strict=True)
    secrets |= {word.removeprefix(shown.removesuffix(HIDDEN)) for word, shown in given if word != shown}
    return {each for each in secrets if not _TELLS_NOTHING.fullmatch(each)}


def _is_likelier_data(variable: str, text: str) -> bool:
    """A dict's key or a word of a text, which a reader of the error needs."""
    if re.search(r"(^|_)key(_|$)", variable, re.IGNORECASE):
        return not re.search("api|access|secret|private|auth|wandb", variable, re.IGNORECASE)
    return "token" in variable.lower() and len(text) < _SHORTEST_SETTING


def is_secret_name(key: object) -> bool:
    return type(key) is str and names_a_secret(key)


def _is_same(value: object, text: str) -> bool:
    return type(value) is str and value == text
