"""A loader or a data set in `state=` that can go to its own position, which spares a replay of the whole epoch.

Its state may leave something out, such as a shuffle buffer. So a state is used only once the batches that followed it
are known, by which a restart can tell whether it has come to the right place.
"""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from busrun.data.fingerprint import fingerprint
from busrun.state.staging import copy_to_cpu
from busrun.torch_compat.loaders import has_iterator


class OwnPosition:
    def __init__(self, owner: Any, workers: int, saved: Mapping[str, Any] | None) -> None:
        self.owner = owner
        self.checked: tuple[int, Any, list[int]] | None = saved["checked"] if saved else None
        """A batch's number, the state before it, and the fingerprints from there on."""
        self.latest: Any = saved["latest"] if saved else None
        self._checking: tuple[int, Any, list[int]] | None = None
        # Each worker has random numbers of its own.
        self._enough = 2 * max(workers, 1)

    def capture(self, next_batch: int) -> dict[str, Any]:
        if next_batch:
            self.latest = copy_to_cpu(self.owner.state_dict(), "the loader's state")
            self._checking = self._checking or (next_batch, self.latest, [])
        return {"checked": self.checked, "latest": self.latest}

    def note_batch(self, batch: object) -> None:
        if self._checking:
            self._checking[2].append(fingerprint(batch))
            if len(self._checking[2]) == self._enough:
                self.checked, self._checking = self._checking, None

    def load(self, state: Any) -> None:
        self.owner.load_state_dict(copy_to_cpu(state, "the loader's state"))


def would_begin_if_asked(loader: object) -> bool:
    """torchdata's loader makes its iterator when it is asked for its state, and draws random numbers for that."""
    return isinstance(loader, DataLoader) and "next_iter_state" in vars(loader) and not has_iterator(loader)
