"""What an object holds, by the names that a script would give it."""

import itertools
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from busrun.found.kinds import Kind
from busrun.found.reading import attributes_of, base_of, isinstance_of
from busrun.protocol.model import SCALARS
from busrun.torch_compat.objects import MODULE_TABLES, own_attributes


class Part(NamedTuple):
    key: Any
    value: Any
    is_attribute: bool


def length_of(value: Any) -> int | None:
    try:
        length: int = base_of(type(value)).__len__(value)
    except StopIteration:
        return None
    return length


def is_plain_key(key: object) -> bool:
    return all(map(is_plain_key, key)) if type(key) is tuple else type(key) in SCALARS


def parts_of(value: Any, kind: Kind, hidden: Container[str]) -> Iterator[Part]:
    if kind is Kind.DICT:
        for place, (key, each) in enumerate(dict.items(value)):
            # An optimizer's state goes by parameters.
            yield Part(key if is_plain_key(key) else place, each, False)
    elif kind in (Kind.LIST, Kind.TUPLE) and length_of(value) is not None:
        fields = next((vars(base)["_fields"] for base in type(value).__mro__ if "_fields" in vars(base)), None)
        for place, each in enumerate(base_of(type(value)).__iter__(value)):
            yield Part(fields[place], each, True) if fields else Part(place, each, False)
    elif kind is Kind.OBJECT:
        yield from (Part(key, each, True) for key, each in _attributes(value) if key not in hidden)
    elif torch.is_tensor(value) and value.is_leaf and value.grad is not None:
        yield Part("grad", value.grad, True)


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    attributes = attributes_of(value)
    if isinstance_of(value, nn.Module | torch.optim.Optimizer):
        attributes = own_attributes(value, attributes)
    tables = [attributes.pop(name, {}) for name in MODULE_TABLES] if isinstance_of(value, nn.Module) else []
    pairs = itertools.chain(*(each.items() for each in tables), attributes.items())
    return ((key, each) for key, each in pairs if type(key) is str)
