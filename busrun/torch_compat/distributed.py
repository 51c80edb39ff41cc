"""Process groups and DistributedDataParallel."""

from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def collectives_begun(group: Any) -> int:
    return int(group._get_sequence_number_for_group())


def hook_states(wrapper: DistributedDataParallel) -> list[object]:
    return [state for _, state in wrapper._comm_hooks]


def has_rebuilt_buckets(wrapper: DistributedDataParallel) -> bool:
    return wrapper._has_rebuilt_buckets


def remove_hooks(wrapper: DistributedDataParallel) -> None:
    wrapper._remove_autograd_hooks()
