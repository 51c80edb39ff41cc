"""Noticing data that changes behind busrun's back, in ways that a restart would not repeat."""

from typing import Any

from torch.utils.data import Subset

from busrun.data.fingerprint import fingerprint

_SAMPLE = 64


def split_of(dataset: Any) -> int:
    """A fingerprint of which samples a `random_split` has chosen."""
    crc = 0
    while isinstance(dataset, Subset):
        crc, dataset = fingerprint(dataset.indices[:_SAMPLE], crc), dataset.dataset
    return crc


class Changes:
    """Compares each epoch's data with that of the epoch before. Each method gives a cause for doubt, or None."""

    def __init__(self) -> None:
        self._dataset: object = None
        self._heads: dict[str, list[object]] = {}

    def in_data_set(self, dataset: Any, size: int | None, is_saved: bool) -> str | None:
        attributes: dict[str, Any] = getattr(dataset, "__dict__", {})
        heads = {key: each[:_SAMPLE] for key, each in attributes.items() if type(each) is list and len(each) == size}
        same, self._dataset = dataset is self._dataset, dataset
        old_heads, self._heads = self._heads, heads
        if not same:
            return None
        for key in () if is_saved else heads.keys() & old_heads.keys():
            moved = [
                old for old, new in zip(old_heads[key], heads[key], strict=False) if old is not new and old is not None
            ]
            # Still there, so this is a shuffle and not a cache that is being filled.
            if moved and any(each is moved[0] for each in attributes[key]):
                return (
                    f"the data set's {key!r} is reordered in place between epochs, and a restart would begin from "
                    "its first order. Leave shuffling to the loader."
                )
        return None
