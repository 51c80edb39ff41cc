"""What a sampler remembers from one epoch to the next: a count of epochs, or indices that it shuffles in place.

It serves where there is no found state: in `resumable()`, and for a checkpoint that has none.
"""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from busrun.data.fingerprint import fingerprint


def _is_index_like(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dim() <= 1 and value.dtype in (torch.int32, torch.int64)
    if type(value) is np.ndarray:
        return value.ndim <= 1 and value.dtype.kind in "iu"
    if type(value) is dict:
        return all(type(key) in (int, str) and _is_index_like(item) for key, item in value.items())
    if type(value) in (list, tuple):
        return all(type(item) is int or _is_index_like(item) for item in value)  # type: ignore[attr-defined]
    return type(value) in (int, bool) or isinstance(value, np.integer)


def _copy(value: Any) -> Any:
    # deepcopy takes half a second over a million indices.
    return list(value) if type(value) is list and set(map(type, value)) <= {int} else copy.deepcopy(value)


def _differ(one: Any, other: Any) -> bool:
    try:
        return bool(one != other)
    except (ValueError, RuntimeError):
        return fingerprint(one) != fingerprint(other)


class SamplerState:
    """Tracks the attributes that iterating changes, so that a restart can put them back."""

    def __init__(self) -> None:
        self._owners: Mapping[str, object] = {}
        self._initial: dict[str, Any] = {}
        self._at_start: dict[str, Any] = {}
        self._changing: set[str] = set()
        self._saved: Mapping[str, Any] | None = None
        self._rebuilt = False

    @property
    def has_something_saved(self) -> bool:
        return bool(self._saved)

    def begin_epoch(self, owners: Mapping[str, object]) -> None:
        owners = {name: owner for name, owner in owners.items() if not type(owner).__module__.startswith("torch.")}
        if self._owners:
            self._rebuilt = any(owner is not self._owners.get(name) for name, owner in owners.items())
        self._owners = owners
        if self._saved is not None:
            undone = {} if self._rebuilt else {key: self._initial[key] for key in self._changing & self._initial.keys()}
            for key, value in {**undone, **self._saved}.items():
                name, _, attribute = key.partition(".")
                if name in self._owners:
                    vars(self._owners[name])[attribute] = _copy(value)
            self._changing |= self._saved.keys()
            self._saved = None
        self._at_start = {key: _copy(value) for key, value in self._read().items() if _is_index_like(value)}
        self._initial = self._at_start | self._initial

    def capture(self, mid_epoch: bool) -> dict[str, Any]:
        """The values with which the epoch in progress began or, between epochs, with which the next one will."""
        if self._saved is not None:
            return dict(self._saved)
        self.observe()
        if not mid_epoch and self._rebuilt:
            return {}
        values = self._at_start if mid_epoch else self._read()
        return {key: values[key] for key in sorted(self._changing) if key in values and _is_index_like(values[key])}

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Takes effect when the next epoch begins, since only then is its sampler known."""
        self.observe()
        self._saved = saved

    def observe(self) -> None:
        now = self._read()
        unchanged = self._at_start.keys() - self._changing
        self._changing |= {key for key in unchanged if key in now and _differ(self._at_start[key], now[key])}

    def _read(self) -> dict[str, Any]:
        return {
            f"{name}.{attribute}": value
            for name, owner in self._owners.items()
            for attribute, value in getattr(owner, "__dict__", {}).items()
        }
