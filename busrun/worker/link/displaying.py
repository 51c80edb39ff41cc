"""Users' values as a snapshot shows them."""

import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def displayable(value: Any, depth: int = 8) -> Any:
    """JSON-like data that stands for any value, and is the same in every process. For snapshots and comparisons."""
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        small = np.prod(value.shape) <= 64
        return displayable(value.tolist(), depth) if small else f"<{type(value).__name__} {list(value.shape)}>"
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if type(value) in (type(None), bool, int, float):
        return str(value) if type(value) is int and abs(value) >= 2**63 else value
    if isinstance(value, Mapping) and depth:
        return {displayable(str(key)): displayable(item, depth - 1) for key, item in list(value.items())}
    if isinstance(value, list | tuple) and depth:
        return [displayable(item, depth - 1) for item in value]
    if isinstance(value, pathlib.PurePath | torch.dtype | torch.device | complex):
        return displayable(str(value))
    return f"<{type(value).__qualname__}>"
