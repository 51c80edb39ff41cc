"""A checksum of a batch or of some state, to tell whether two processes have the same one."""

import zlib
from collections.abc import Mapping

import numpy as np
import torch

from busrun.state.weights import bytes_of


def fingerprint(value: object, crc: int = 0) -> int:
    """Objects of other types count as equal."""
    if isinstance(value, torch.Tensor):
        if value.is_meta or value.is_nested or value.is_quantized:
            return crc
        return zlib.crc32(bytes_of(value), crc)
    if isinstance(value, np.ndarray | np.generic):
        return crc if value.dtype.hasobject else zlib.crc32(value.tobytes(), crc)
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            crc = fingerprint(item, crc)
        return crc
    if isinstance(value, bool | int | float | str | bytes):
        return zlib.crc32(ascii(value).encode(), crc)
    return crc
