"""Variables as plain data that is fit to send: a value if it is small, and otherwise a summary."""

import enum
import itertools
import os
import sys
from collections.abc import Iterable
from typing import Any

import msgpack
import numpy as np
import torch
from torch import nn

from busrun.found.kinds import Kind
from busrun.found.reading import isinstance_of
from busrun.inspection.parts import is_plain_key, length_of
from busrun.inspection.secrets import Secrets
from busrun.inspection.tensors import summarize_array, summarize_module
from busrun.inspection.variables import Variable, Variables
from busrun.protocol.masking import HIDDEN, masked_arguments
from busrun.protocol.model import clip

Entry = dict[str, Any]

MORE = "..."
"""The name of an entry which says that others were left out."""
_MOST_ENTRIES, _MOST_BYTES = 500, 200_000
_MOST_ITEMS, _MOST_LEVELS = 20, 2
_MOST_CHARACTERS, _MOST_CHARACTERS_IN_DEPTH = 200, 10_000
# Each takes the loop a nanosecond or two.
_MOST_READ, _MOST_READ_IN_DEPTH = 2**27, 2**34
_MOST_NUMBERS_IN_DEPTH = 256
_TOO_MUCH = object()


class Entries:
    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        self._secrets = Secrets(os.environ, variables.secret_texts())

    def of_all(self) -> dict[str, Entry]:
        return self._table(self._variables.listed(), _MOST_READ)

    def in_depth(self, name: str) -> Entry:
        variable = self._variables.find(name)
        entry = self._entry(variable, _MOST_READ_IN_DEPTH, is_in_depth=True)
        parts = self._table(self._variables.parts_of(variable), _MOST_READ_IN_DEPTH)
        return entry | ({"parts": parts} if parts else {})

    def _table(self, variables: Iterable[Variable], most_read: int) -> dict[str, Entry]:
        table: dict[str, Entry] = {}
        room = _MOST_BYTES
        for each in (each for each in variables if not self._is_hidden(each.keys[:-1])):
            name = self._text(each.path, _MOST_CHARACTERS, is_name=True)
            entry = self._entry(each, most_read, is_in_depth=False)
            room -= len(msgpack.packb([name, entry]))
            if room < 0 or len(table) == _MOST_ENTRIES:
                return table | {MORE: {"type": "", "saved": False, "why": "there are more, which go by their names"}}
            table[name] = entry
        return table

    def _entry(self, variable: Variable, most_read: int, is_in_depth: bool) -> Entry:
        value, why = variable.value, variable.why_unsaved
        entry: Entry = {"type": clip(type(value).__name__, _MOST_CHARACTERS), "saved": why is None}
        entry |= {"why": why} if why else {}
        is_array = isinstance_of(value, torch.Tensor | np.ndarray)
        if self._is_hidden(variable.keys):
            return entry | (summarize_array(value, 0, 0) if is_array else {}) | {"value": HIDDEN}
        if is_array:
            return entry | summarize_array(value, most_read, _MOST_NUMBERS_IN_DEPTH if is_in_depth else 1)
        if isinstance_of(value, nn.Module):
            return entry | summarize_module(value, most_read)
        length = len(value) if type(value) in (str, bytes) else length_of(value)
        if length is not None and (type(value) is not str or length > _MOST_CHARACTERS):
            entry["length"] = length
        plain = self._plain(variable, _MOST_LEVELS, _MOST_CHARACTERS_IN_DEPTH if is_in_depth else _MOST_CHARACTERS)
        return entry if plain is _TOO_MUCH else entry | {"value": plain}

    def _plain(self, variable: Variable, levels: int, most_characters: int) -> Any:
        value, kind = variable.value, self._variables.kind_of(variable.value)
        if self._is_hidden(variable.keys[-1:]):
            return HIDDEN
        if isinstance_of(value, enum.Enum):
            return vars(value).get("_name_")
        if kind is Kind.VALUE or type(value) is torch.device:
            return self._scalar(value, most_characters)
        if not levels or (length := length_of(value)) is None or length > _MOST_ITEMS:
            return _TOO_MUCH
        parts = list(itertools.islice(self._variables.parts_of(variable), _MOST_ITEMS))
        values = [self._plain(each, levels - 1, _MOST_CHARACTERS) for each in parts]
        if len(parts) < length or any(each is _TOO_MUCH for each in values):
            return _TOO_MUCH
        if kind is Kind.DICT:
            keys = [self._text(str(each.keys[-1][0]), _MOST_CHARACTERS, is_name=True) for each in parts]
            is_true = len(set(keys)) == length and all(map(is_plain_key, dict.keys(value)))
            return dict(zip(keys, values, strict=True)) if is_true else _TOO_MUCH
        return masked_arguments(values) if all(type(each) is str for each in values) else values

    def _scalar(self, value: Any, most_characters: int) -> Any:
        value = value.item() if isinstance_of(value, np.generic) else value
        if value is None or type(value) in (bool, float) or (type(value) is int and abs(value) < 2**63):
            return value
        # A subclass of the script's would spell itself with its own code.
        package = type(value).__module__.partition(".")[0]
        is_known = package in (*sys.stdlib_module_names, "numpy", "torch") and type(value) is not bytes
        is_huge = type(value) is int and value.bit_length() > 3 * _MOST_CHARACTERS
        return self._text(str(value), most_characters) if is_known and not is_huge else _TOO_MUCH

    def _text(self, text: str, most: int, is_name: bool = False) -> str:
        # Masked before it is cut, or half a secret would show. What lies far beyond the cut needs no search.
        text = self._secrets.masked(text[: 4 * _MOST_CHARACTERS_IN_DEPTH], as_a_whole=not is_name)
        return clip(text[:most], 6 * most) + MORE * (len(text) > most)

    def _is_hidden(self, keys: Iterable[tuple[Any, Any]]) -> bool:
        return any(itertools.starmap(self._secrets.hides, keys))
