"""torch's global settings that decide a step's bits. A loop may change them as it would a variable."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, Final, NamedTuple

import torch

SETTINGS: Final = "torch's settings"
"""Their scope."""


class _Access(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def _flag(path: str) -> tuple[str, _Access]:
    *parents, name = path.split(".")[1:]
    owner = functools.reduce(getattr, parents, torch)
    return path, _Access(functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))


_ACCESS = {
    "torch.get_default_dtype()": _Access(torch.get_default_dtype, torch.set_default_dtype),
    "torch.get_deterministic_debug_mode()": _Access(
        torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode
    ),
    # It is `torch.backends.cuda.matmul.allow_tf32` too.
    "torch.get_float32_matmul_precision()": _Access(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    ),
    **dict(_flag(f"torch.backends.cudnn.{each}") for each in ("enabled", "benchmark", "deterministic", "allow_tf32")),
}
# The newer names for TF32, from torch 2.9 on.
if hasattr(torch.backends, "fp32_precision"):
    _OWNERS = ("", "cuda.matmul.", "cudnn.", "cudnn.conv.", "cudnn.rnn.")
    _ACCESS.update(_flag(f"torch.backends.{each}fp32_precision") for each in _OWNERS)


def read_settings() -> dict[str, Any]:
    values = {}
    for name, access in _ACCESS.items():
        # torch refuses the older names for TF32 once a script has used the newer ones.
        with contextlib.suppress(RuntimeError):
            values[name] = access.get()
    return values


def write_settings(values: Mapping[str, Any]) -> None:
    for name, access in _ACCESS.items():
        if name in values:
            access.set(values[name])
