"""Making DistributedDataParallel sum its gradients in the same order in every process.

It lays its buckets out anew after its first backward pass, and with three ranks or more the layout decides the order
of a sum. A restarted run would so make one step with another layout than the unbroken run had at that step.
"""

from collections.abc import Iterable

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

from busrun.notices import warn
from busrun.state.instances import instances_of
from busrun.torch_compat.distributed import has_rebuilt_buckets, hook_states
from busrun.torch_compat.objects import has_gradient_hooks


class _Rehearsal(nn.Module):
    """Stands in for the model, and has the gradients arrive last layer first, as they usually do."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, _input: object) -> torch.Tensor:
        return torch.stack(
            [each.sum().real.float().cpu() for each in self.model.parameters() if each.requires_grad]
        ).sum()


def settle_buckets(modules: Iterable[nn.Module]) -> None:
    """For all wrappers around these modules, of which the script may have registered only the insides."""
    places = {id(each): place for place, each in enumerate(nn.ModuleList(modules).parameters())}
    wrappers = instances_of(DistributedDataParallel)

    def place_of(wrapper: DistributedDataParallel) -> int:
        return min((places[id(each)] for each in wrapper.parameters() if id(each) in places), default=-1)

    for wrapper in sorted(
        (each for each in wrappers if hasattr(each, "reducer") and place_of(each) >= 0), key=place_of
    ):
        settle(wrapper)


def settle(wrapper: DistributedDataParallel) -> None:
    """A backward pass that is thrown away, so that the first real one is the second."""
    model = wrapper.module
    if any(state is not None and not isinstance(state, ProcessGroup) for state in hook_states(wrapper)):
        warn("a resume may not be exact: busrun does not save the state of DDP's communication hook.")
    if wrapper.process_group.size() < 3 or has_rebuilt_buckets(wrapper):
        return
    if obstacle := _obstacle(wrapper):
        warn(f"a resume may not be exact: DDP sums in another way in a process's first step, and {obstacle}.")
        return
    if wrapper.find_unused_parameters:
        return  # It never lays its buckets out anew.
    gradients = {each: each.grad for each in model.parameters()}
    model.zero_grad()
    wrapper.module = _Rehearsal(model)
    try:
        with torch.enable_grad():
            # With `device_ids`, it cannot do without an input.
            wrapper(None).backward()
    finally:
        wrapper.module = model
        for parameter, gradient in gradients.items():
            if gradient is None and wrapper.gradient_as_bucket_view and parameter.grad is not None:
                # A gradient that is a view already is averaged with another rounding than a new one.
                parameter.grad.zero_()
            else:
                parameter.grad = gradient


def _obstacle(wrapper: DistributedDataParallel) -> str | None:
    if wrapper.static_graph:
        return "busrun cannot prevent that with static_graph"
    if wrapper.find_unused_parameters:
        return (
            "busrun cannot prevent that with both find_unused_parameters and gradient_as_bucket_view"
            if wrapper.gradient_as_bucket_view
            else None
        )
    has_sparse = any(getattr(each, "sparse", False) is True for each in wrapper.modules())
    # A backward pass that is thrown away must not reach the user's code.
    has_hooks = any(map(has_gradient_hooks, wrapper.parameters()))
    cause = "sparse gradients" if has_sparse else "hooks on gradients" if has_hooks else None
    return cause and f"with {cause}, only find_unused_parameters=True prevents that"
