"""The script's other loaders, such as the one for validation."""

from typing import Any

import torch
from torch.utils.data import DataLoader

from busrun.state.instances import instances_of


class OtherLoaders:
    """A loader with persistent workers draws a seed from torch's global generator only on its first use in a process.

    A restarted run would make that draw once more than the unbroken one, and shift every later dropout mask. So for
    the length of the run, such a loader draws from a generator of its own. Its sampler is not affected.
    """

    def __init__(self) -> None:
        self._lent_to: list[DataLoader[Any]] = []

    def prepare(self) -> None:
        """For the seeded order. In the loader's own, found state puts persistent workers back."""
        for each in instances_of(DataLoader):
            attributes = vars(each)
            if attributes.get("persistent_workers") and attributes.get("generator") is None:
                attributes["generator"] = torch.Generator().manual_seed(torch.initial_seed())
                self._lent_to.append(each)

    def close(self) -> None:
        while self._lent_to:
            self._lent_to.pop().generator = None
