"""Making DistributedDataParallel sum its gradients in the same order in every process.

It lays its buckets out anew after its first backward pass, and with three ranks or more the layout decides the order
of a sum. A restarted run would so make one step with another layout than the unbroken run had at that step.
"""

import gc
from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from busrun.notices import warn


class _Rehearsal(nn.Module):
    """Stands in for the model, and has the gradients arrive last layer first, as they usually do."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self) -> torch.Tensor:
        return torch.stack(
            [each.sum().real.float().cpu() for each in self.model.parameters() if each.requires_grad]
        ).sum()


def settle_buckets(modules: Iterable[nn.Module]) -> None:
    """For all wrappers around these modules, of which the script may have registered only the insides."""
    places = {id(each): place for place, each in enumerate(nn.ModuleList(modules).parameters())}
    kinds: list[type] = [DistributedDataParallel]
    for kind in kinds:
        kinds += kind.__subclasses__()
    wrappers = [each for each in gc.get_referrers(*kinds) if issubclass(type(each), DistributedDataParallel)]

    def place_of(wrapper: DistributedDataParallel) -> int:
        return min((places[id(each)] for each in wrapper.parameters() if id(each) in places), default=-1)

    for wrapper in sorted(
        (each for each in wrappers if hasattr(each, "reducer") and place_of(each) >= 0), key=place_of
    ):
        settle(wrapper)


def settle(wrapper: DistributedDataParallel) -> None:
    """A backward pass that is thrown away, so that the first real one is the second."""
    model = wrapper.module
    never_rebuilds = wrapper.find_unused_parameters and not wrapper.static_graph
    if wrapper.process_group.size() < 3 or wrapper._has_rebuilt_buckets or never_rebuilds:
        return
    if wrapper.static_graph or any(getattr(each, "sparse", False) is True for each in model.modules()):
        warn(
            "a resume may not be exact: DistributedDataParallel sums in another order in its first step. "
            "Give it find_unused_parameters=True, and no static_graph."
        )
        return
    gradients = {each: each.grad for each in model.parameters()}
    model.zero_grad()
    wrapper.module = _Rehearsal(model)
    try:
        with torch.enable_grad():
            wrapper().backward()
    finally:
        wrapper.module = model
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
