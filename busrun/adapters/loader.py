"""busrun's exact loading, for a loop that is not busrun's."""

import collections
import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from busrun.data.feed import Front
from busrun.data.indexed import is_stock
from busrun.data.seeded_order import SeededOrder
from busrun.distributed.ranks import is_in_group
from busrun.protocol.errors import UsageError
from busrun.state.plain import freeze, thaw

_SETTINGS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers"),
)


def resumable(loader: DataLoader[Any]) -> "ResumableLoader":
    """The same loader with `state_dict` and `load_state_dict`, which can enter an epoch at any batch, exactly."""
    if isinstance(loader, ResumableLoader):
        return loader
    if not is_stock(loader):
        raise UsageError(
            f"resumable() takes a torch DataLoader that iterates as torch's own does, not a {type(loader).__name__}."
        )
    batching: dict[str, Any] = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    if loader.batch_size is None and loader.batch_sampler is not None:
        batching = {"batch_sampler": loader.batch_sampler}
    elif not isinstance(loader.dataset, IterableDataset):
        batching["sampler"] = loader.sampler
    return ResumableLoader(loader.dataset, **batching, **{name: getattr(loader, name) for name in _SETTINGS})


class ResumableLoader(Front):
    """A DataLoader with torch's own arguments, since Lightning gives a rank its share by building one anew."""

    epoch = batch = 0
    is_placed = True
    """Whether the next iteration begins at `epoch` and `batch`, and not with the epoch after."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # A generator, so that it can still be placed after a framework has called `iter`.
        self.move_on()
        self.is_placed = False
        feed = self._order.open(self.plain, self.epoch, self.batch, set_epoch=False)
        if self.batch and self.batch == feed.exact_length:
            # It was saved after an epoch's last batch. The sampler goes to its end as it did then.
            collections.deque(feed.batches, maxlen=0)
            yield from self
            return
        for batch in feed.batches:
            self.batch += 1
            yield batch

    def move_on(self) -> None:
        """To the next epoch, if one was under way."""
        if not self.is_placed:
            self.place_at(self.epoch + 1)

    def place_at(self, epoch: int) -> None:
        self._order.close_feed()
        self.epoch, self.batch, self.is_placed = epoch, 0, True

    def state_dict(self) -> dict[str, Any]:
        return self.state_at(None)

    def state_at(self, batch: int | None) -> dict[str, Any]:
        """For a framework that has fetched more batches than it has used."""
        order = freeze(self._order.capture(), "the loader", lambda tensor, _path: tensor.clone())
        position = {"epoch": self.epoch, "batch": self.batch if batch is None else batch}
        return {"format": 1, **position, "rank": _rank(), "order": order}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        order = thaw(state["order"])
        # Lightning gives every rank the state of rank 0, whose notes are of other batches.
        self._order.restore(order if state["rank"] == _rank() else {**order, "notes": None})
        self.epoch, self.batch, self.is_placed = state["epoch"], state["batch"], True

    @functools.cached_property
    def _order(self) -> SeededOrder:
        return SeededOrder(lambda _: False, resumable=True, lenient=True, rank=_rank())

    @functools.cached_property
    def plain(self) -> DataLoader[Any]:
        twin = copy.copy(self)
        vars(twin).pop("_order", None)
        twin.__class__ = DataLoader  # type: ignore[assignment]
        return twin


def _rank() -> int:
    return torch.distributed.get_rank() if is_in_group() else 0
