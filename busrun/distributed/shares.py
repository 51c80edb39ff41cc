"""Each rank's share of the data: training stops at the shortest, and scoring counts each sample once."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from busrun.data.indexed import is_indexed
from busrun.distributed.ranks import Ranks
from busrun.notices import say
from busrun.protocol.errors import BusrunError

_END = object()


class LengthEqualizer:
    """A rank that made a step more than the others would wait in a collective for ever."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._said: set[str] = set()

    def compare(self, length: int | None) -> list[int] | None:
        """All ranks' lengths, if all know theirs."""
        lengths = self._ranks.gather("the start of an epoch", length)
        return None if None in lengths else lengths

    def cut(self, batches: Iterator[Any], lengths: list[int], done: int) -> Iterator[Any]:
        if len(set(lengths)) == 1:
            return batches
        if 0 in lengths:
            raise BusrunError(
                f"rank {lengths.index(0)} has no batch, so no step could be made. The ranks have {lengths}."
            )
        dropped = sum(lengths) - len(lengths) * min(lengths)
        self._say(
            f"the ranks have {lengths} batches, so an epoch ends after {min(lengths)}, and {dropped} are dropped."
        )
        return itertools.islice(batches, max(min(lengths) - done, 0))

    def ask_each_time(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            batch = next(batches, _END)
            has_one = self._ranks.gather("a batch", batch is not _END)
            if not all(has_one):
                if any(has_one):
                    self._say(
                        f"rank {has_one.index(False)} has run out of batches, so the others drop the epoch's rest."
                    )
                return
            yield batch
            del batch

    def _say(self, text: str) -> None:
        if self._ranks.leads and text not in self._said:
            self._said.add(text)
            say(text)


def unpadded(loader: Any, whole: bool = False) -> Any:
    """DistributedSampler repeats or drops samples to make its shares equal. With `whole`, there are no shares."""
    if not is_indexed(loader):
        return loader
    batched = type(loader.batch_sampler) is BatchSampler
    sampler = loader.batch_sampler.sampler if batched else loader.sampler
    if not isinstance(sampler, DistributedSampler) or type(sampler).__iter__ is not DistributedSampler.__iter__:
        return loader
    indices = range(len(loader.dataset))[slice(None) if whole else slice(sampler.rank, None, sampler.num_replicas)]
    loader = copy.copy(loader)
    batch_sampler = BatchSampler(indices, loader.batch_sampler.batch_size, drop_last=False) if batched else None
    vars(loader).update(sampler=indices, batch_sampler=batch_sampler, _iterator=None)
    return loader
