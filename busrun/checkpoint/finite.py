"""Whether a checkpoint's parameters are all finite."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch

from busrun.checkpoint.content import Content
from busrun.checkpoint.tensor_files import joined
from busrun.state.kept_buffers import LARGE_BYTES, Large
from busrun.state.shards import Shard


def is_finite(content: Content, large: Mapping[int, Large]) -> bool:
    small = defaultdict(list)
    for tensor in _parameters_in(content):
        dtype = tensor.dtype
        if not dtype.is_floating_point or dtype.itemsize == 1:
            continue
        if known := large.get(id(tensor)):
            known.is_finite = known.is_finite or _is_finite(tensor)
            if not known.is_finite:
                return False
        elif tensor.layout is torch.strided and tensor.nbytes < LARGE_BYTES:
            small[dtype].append(tensor)
        elif not _is_finite(tensor):
            return False
    return all(bool(joined(tensors).isfinite().all()) for tensors in small.values())


def _parameters_in(content: Content) -> list[torch.Tensor]:
    # Not buffers: an attention mask may hold infinities on purpose.
    saved = [piece["saved"] for piece in content["state"].values() if piece["kind"] == "module"]
    weights = [
        module["weights"][key] for module in saved for key in module["requires_grad"] if key in module["weights"]
    ]
    return [each.local if isinstance(each, Shard) else each for each in weights]


def _is_finite(tensor: torch.Tensor) -> bool:
    # A sum needs no temporary of the tensor's size, and is finite only if every term is.
    return math.isfinite(tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32)).item())
