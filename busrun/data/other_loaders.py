"""The script's other loaders, such as the one for validation."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from busrun.data.loader_workers import start_shielded
from busrun.loader_shield import start_method
from busrun.state.instances import instances_of


class OtherLoaders:
    """A loader with persistent workers draws a seed from torch's global generator only on its first use in a process.

    A restarted run would make that draw once more than the unbroken one, and shift every later dropout mask. So for
    the length of the run, such a loader draws from a generator of its own. Its sampler is not affected.

    Workers that are not forked inherit nothing, and so get their shield against a job's signals as they start.
    """

    def __init__(self) -> None:
        self._lent_to: list[DataLoader[Any]] = []
        self._shielded: list[tuple[DataLoader[Any], Any]] = []

    def prepare(self, lends_generators: bool, in_reach: Callable[[], list[DataLoader[Any]]] | None) -> None:
        """In the loader's own order nothing is lent, and found state puts persistent workers back.

        Where workers are forked, only a loader that the script has told otherwise needs anything. That is `in_reach`
        of its variables, which are quicker to go through than the heap.
        """
        is_all_needed = lends_generators or start_method(None) != "fork"
        for each in instances_of(DataLoader) if is_all_needed or in_reach is None else in_reach():
            attributes = vars(each)
            if lends_generators and attributes.get("persistent_workers") and attributes.get("generator") is None:
                attributes["generator"] = torch.Generator().manual_seed(torch.initial_seed())
                self._lent_to.append(each)
            if attributes.get("num_workers") and start_method(getattr(each, "multiprocessing_context", None)) != "fork":
                self._shielded.append((each, each.worker_init_fn))
                attributes["worker_init_fn"] = functools.partial(start_shielded, each.worker_init_fn)

    def close(self) -> None:
        while self._lent_to:
            self._lent_to.pop().generator = None
        while self._shielded:
            loader, own_start = self._shielded.pop()
            loader.worker_init_fn = own_start
