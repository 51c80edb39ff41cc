"""A Trainer or an Evaluator as one of several ranks."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from busrun.distributed.ranks import launched_ranks
from busrun.distributed.replicas import settle
from busrun.state.accelerators import best_device
from busrun.state.shards import is_sharded
from busrun.torch_compat.distributed import remove_hooks


def join_ranks(device: str | torch.device | None) -> None:
    """Under torchrun, make the process group unless the script has."""
    if launched_ranks() == 1 or dist.is_initialized():
        return
    kind = torch.device(device or best_device()).type
    if kind != "cpu":
        torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", "0")))
    dist.init_process_group(dist.Backend.default_device_backend_map.get(kind, "gloo"))


def place_among_ranks() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


class _Step(nn.Module):
    def __init__(self, modules: list[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(modules)

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class Replicas:
    """DDP goes around the forward hooks as a whole, so that those can use the models in any way, and see them plain."""

    def __init__(self, modules: Iterable[nn.Module], find_unused_parameters: bool) -> None:
        modules = list(modules)
        self._users = [each for each in modules if isinstance(each, DistributedDataParallel)]
        self._plain = _Step(
            [each for each in modules if each not in self._users and not any(map(is_sharded, each.parameters()))]
        )
        self._parameters = list(self._plain.parameters())
        self._find_unused_parameters = find_unused_parameters
        self._learning: list[bool] | None = None
        self._own: DistributedDataParallel | None = None
        self.keep_up()

    @property
    def _wrappers(self) -> list[DistributedDataParallel]:
        return [*self._users, *filter(None, [self._own])]

    def keep_up(self) -> None:
        """DDP knows only the parameters that were not frozen when it was made."""
        learning = [each.requires_grad for each in self._parameters]
        if learning == self._learning:
            return
        if self._own:
            remove_hooks(self._own)
        self._learning, self._own = learning, None
        if any(learning):
            self._own = DistributedDataParallel(self._plain, find_unused_parameters=self._find_unused_parameters)
            settle(self._own)

    def forward(self, work: Callable[[], Any]) -> Any:
        """`work` returns the loss. DDP may hand back another tensor for it."""
        return self._own(work) if self._own else work()

    @contextlib.contextmanager
    def keeping_gradients_local(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for wrapper in self._wrappers:
                stack.enter_context(wrapper.no_sync())
            yield

    def share_buffers(self) -> None:
        """DDP does so before a training batch only, and each rank is to score the same model."""
        for wrapper in self._wrappers:
            for buffer in wrapper.buffers() if wrapper.broadcast_buffers else ():
                dist.broadcast(buffer, 0)
