"""An epoch's batches as a loop gets them, and what is noted of each epoch to tell whether a restart has its data."""

from collections.abc import Callable, Generator, Mapping
from typing import Any, Literal

import numpy as np
import torch
from msgspec import Struct, structs
from torch.utils.data import DataLoader

from busrun.data.changes import split_of
from busrun.data.fingerprint import fingerprint
from busrun.data.samples import SizeOf
from busrun.notices import warn
from busrun.protocol.errors import START_OVER, BusrunError

SEQUENCES = (range, list, tuple, torch.Tensor, np.ndarray)


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError, OverflowError):
        return None


class Notes(Struct):
    """What a later process needs to repeat an epoch's order, and to notice that it cannot."""

    samples: int | None
    length: int | None
    split: int = 0
    workers: int = 0
    first: int | None = None
    """The fingerprint of the first batch, or of its indices."""

    @classmethod
    def of(cls, loader: Any, length: int | None) -> "Notes":
        dataset = getattr(loader, "dataset", None)
        return cls(length_of(dataset), length, split_of(dataset))


class Feed(Struct):
    loader: Any
    notes: Notes
    batches: Generator[Any, None, None]
    """Loads nothing until it is first asked."""
    size_of: SizeOf | None
    """The samples in the batch that it has just given. None if the loader does not tell."""
    seen_after: Callable[[int], tuple[Any, ...]] | None = None
    """For the rest of an epoch that was dealt out anew: how far all ranks have come after that many batches."""

    @property
    def exact_length(self) -> int | None:
        """An iterable data set's length is an estimate: each loader worker ends on a short batch of its own."""
        estimated = isinstance(self.loader, DataLoader) and isinstance(
            self.loader.dataset, torch.utils.data.IterableDataset
        )
        return None if estimated else self.notes.length


class Front(DataLoader[Any]):
    """A loader with an order of its own, for a loop that has none. A loop that has one reads `plain` instead."""

    @property
    def plain(self) -> DataLoader[Any]:
        raise NotImplementedError


class EpochNotes:
    def __init__(self, lenient: bool) -> None:
        """A `lenient` run may change its data between epochs."""
        self.last: Notes | None = None
        self._lenient = lenient
        self._restored: Literal["mid-epoch", "between epochs"] | None = None
        self._varies = False
        """Whether the script has been seen to change its data between epochs."""

    def capture(self, mid_epoch: bool) -> dict[str, Any]:
        return {"mid_epoch": mid_epoch, "notes": self.last and structs.asdict(self.last), "varies": self._varies}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self._varies = saved["varies"] or self._varies
        self.last = saved["notes"] and Notes(**saved["notes"])
        self._restored = "mid-epoch" if saved["mid_epoch"] else "between epochs"

    def is_as_long_as(self, saved: Mapping[str, Any]) -> bool:
        then, now = saved["notes"], self.last
        return not (then and now) or (then["samples"], then["length"]) == (now.samples, now.length)

    def allow_change(self) -> None:
        """Between epochs, for data that the loop itself is known to have changed."""
        self._varies |= self._restored == "between epochs"

    def begin_reshared(self, notes: Notes) -> None:
        """The samples have to be the same, in whatever batches."""
        self.last = self.last and structs.replace(self.last, length=None)
        self.begin(notes)

    def begin(self, notes: Notes, must_match: bool = True) -> Notes | None:
        """Returns those of the process that had begun this epoch, if one had."""
        if self.last and must_match:
            self._compare(self.last, notes)
        earlier = self.last if self._restored == "mid-epoch" else None
        notes.first = earlier.first if earlier else None
        self.last, self._restored = notes, None
        return earlier

    def _compare(self, last: Notes, present: Notes) -> None:
        sizes = (("samples", last.samples, present.samples), ("batches an epoch", last.length, present.length))
        for what, before, now in sizes:
            if before == now or None in (before, now):
                continue
            between = self._restored == "between epochs"
            if self._restored == "mid-epoch" or (between and not self._varies and not self._lenient):
                meant = (
                    'If this epoch is meant to differ, continue with --resume (resume="always"). ' if between else ""
                )
                raise BusrunError(
                    f"the checkpoint was made with data of {before} {what}, and this loader has {now}. {meant}"
                    f"Restore the data set and batch size, or {START_OVER}."
                )
            self._varies = True
        if last.split != present.split:
            if self._restored == "mid-epoch" or (self._restored and not self._varies):
                warn(
                    "this resume is not exact: the data set is another subset than before the stop, so held-out "
                    "samples may now be trained on. Give random_split a generator with a fixed seed."
                )
            self._varies = True


def from_sequence(sequence: Any, start: int, notes: Notes, earlier: Notes | None) -> Generator[Any, None, None]:
    """For one of the `SEQUENCES`."""
    if notes.length != 0:
        check_first(fingerprint(sequence[0]), notes, earlier)
    return _items_of(sequence[start:] if start else sequence)


def _items_of(sequence: Any) -> Generator[Any, None, None]:
    yield from sequence


def check_first(first: int, notes: Notes, earlier: Notes | None) -> None:
    notes.first = first
    if earlier and earlier.first not in (None, first):
        warn(
            "this resume is not exact: the epoch begins with another batch than it did before the stop, so some "
            "samples will be repeated and others missed. The order of the data depends on something that busrun "
            "cannot save; `busrun verify` helps to find it."
        )
