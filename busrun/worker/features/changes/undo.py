"""The state as it was before a command that runs the user's code: to tell what that changed, and to take it back."""

import contextlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from busrun.protocol.errors import BusrunError
from busrun.state.modules import is_unbuilt
from busrun.state.plain import freeze, thaw
from busrun.state.shards import Shard
from busrun.state.staging import Staging, Views
from busrun.state.weights import bytes_of
from busrun.worker.worker import Worker

_UNREADABLE = object()
_VARIABLES = "the loop's variables"


class Undo:
    """What cannot be read, and so could not be saved either, is passed over."""

    def __init__(self, worker: Worker, buffers: Staging) -> None:
        self.buffers = buffers
        self._registry, self._params = worker.registry, worker.tuning.params
        self._found = worker.found
        self._pieces, self._saved_params = self._capture_pieces(buffers), self._capture_params(buffers)
        self._variables = self._capture_variables(buffers)

    def changed_state(self) -> list[str]:
        """Keys of `state`, and _VARIABLES for found state."""
        now = self._capture_pieces(Views())
        changed = [key for key, each in now.items() if not are_equal(each, self._pieces[key])]
        return changed + [_VARIABLES] * (not are_equal(self._capture_variables(Views()), self._variables))

    def changed_params(self) -> list[str]:
        now, before = self._capture_params(Views()), self._saved_params
        return [key for key in {**before, **now} if not are_equal(now.get(key, ...), before.get(key, ...))]

    def restore(self) -> bool:
        """False if something stays changed, as a module does that has got another shape."""
        changed = self.changed_state()
        # In the order of any restore.
        for key in sorted(changed, key=lambda key: (key != _VARIABLES, key not in self._registry.modules)):
            with contextlib.suppress(Exception):
                if key == _VARIABLES and self._found:
                    self._found.restore(self._variables, "checkpoint", False, lambda: None, None)
                else:
                    self._registry.pieces[key].restore(self._pieces[key])
        for key in self.changed_params():
            if key not in self._saved_params:
                del self._params[key]
            elif self._saved_params[key] is not _UNREADABLE:
                self._params[key] = thaw(self._saved_params[key])
        # Equal objects need not have equal graphs.
        return not (changed and set(self.changed_state()) - {_VARIABLES})

    def _capture_pieces(self, staging: Staging) -> dict[str, Any]:
        captured = dict.fromkeys(self._registry.pieces, _UNREADABLE)
        for key, piece in self._registry.pieces.items():
            with contextlib.suppress(Exception):
                if not (key in self._registry.modules and is_unbuilt(piece.value)):
                    captured[key] = piece.capture(staging)
        return captured

    def _capture_variables(self, staging: Staging) -> Any:
        with contextlib.suppress(Exception):
            return self._found and self._found.copy(staging)
        return None

    def _capture_params(self, staging: Staging) -> dict[str, Any]:
        captured = dict.fromkeys(self._params, _UNREADABLE)
        for key, value in self._params.items():
            with contextlib.suppress(BusrunError):
                captured[key] = freeze(value, f"params[{key!r}]", staging.copy_with_device)
        return captured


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
