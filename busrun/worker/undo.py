"""The state as it was before a command that runs the user's code: to tell what that changed, and to take it back."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from busrun.protocol.errors import BusrunError
from busrun.state.modules import is_unbuilt
from busrun.state.plain import freeze, thaw
from busrun.state.registry import Registry
from busrun.state.shards import Shard
from busrun.state.staging import Staging, Views
from busrun.state.weights import bytes_of


class Undo:
    def __init__(self, registry: Registry, params: dict[str, Any], buffers: Staging) -> None:
        self.buffers = buffers
        self._registry, self._params = registry, params
        self._pieces, self._saved_params = self._capture(buffers)

    def changed_state(self) -> list[str]:
        """Keys of `state`."""
        try:
            now, _ = self._capture(Views())
        except BusrunError:
            # It could be saved before.
            return list(self._registry.pieces)
        return [key for key, each in now.items() if not are_equal(each, self._pieces.get(key))]

    def changed_params(self) -> list[str]:
        def is_as_before(key: str) -> bool:
            try:
                return are_equal(freeze(self._params[key], key, Views().copy_with_device), self._saved_params[key])
            except (BusrunError, KeyError):
                return False

        return [key for key in {**self._saved_params, **self._params} if not is_as_before(key)]

    def restore(self) -> None:
        # Modules first, as in any restore.
        for key in sorted(self.changed_state(), key=lambda key: key not in self._registry.modules):
            if key in self._pieces:
                self._registry.pieces[key].restore(self._pieces[key])
        for key in self.changed_params():
            self._params.pop(key, None)
            if key in self._saved_params:
                self._params[key] = thaw(self._saved_params[key])

    def _capture(self, staging: Staging) -> tuple[dict[str, Any], dict[str, Any]]:
        modules = self._registry.modules
        try:
            pieces = {
                key: piece.capture(staging)
                for key, piece in self._registry.pieces.items()
                if not (key in modules and is_unbuilt(modules[key]))
            }
        except BusrunError:
            raise
        except Exception as error:
            raise BusrunError(f"its state cannot be read: {error!r}") from error
        return pieces, {
            key: freeze(each, f"params[{key!r}]", staging.copy_with_device) for key, each in self._params.items()
        }


def are_equal(one: Any, other: Any) -> bool:
    """Of frozen values, bit for bit."""
    if isinstance(one, Shard) and isinstance(other, Shard):
        one, other = one.local, other.local
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        return np.array_equal(_bits(one), _bits(other))
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(are_equal(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(are_equal, one, other))
    return bool(one == other) or repr(one) == repr(other)


def _bits(tensor: torch.Tensor) -> NDArray[np.uint8]:
    return np.frombuffer(bytes_of(tensor.dequantize() if tensor.is_quantized else tensor.to_dense()), np.uint8)
