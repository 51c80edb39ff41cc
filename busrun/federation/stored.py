"""Weights in a file, read a slice at a time, so that memory does not grow with the number of sites."""

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from busrun.protocol.errors import Malformed
from busrun.state.weights import Place, read_tree

SLICE = 2**17
"""Elements. In float64, a slice and its sum stay in the processor's cache."""


def read_places(path: Path) -> dict[str, Any]:
    """The blob's tree, with a Place for each tensor."""
    with path.open("rb") as file:
        size = path.stat().st_size
        return read_tree(lambda start, stop: os.pread(file.fileno(), stop - start, start), size, lambda place: place)


class StoredWeights(Mapping[str, torch.Tensor]):
    """Each look-up reads that tensor from the file."""

    def __init__(self, path: Path, places: object) -> None:
        if not isinstance(places, dict) or not all(
            isinstance(name, str) and isinstance(each, Place) and each.layout is None for name, each in places.items()
        ):
            raise Malformed("the weights are not dense tensors by name")
        self.places: dict[str, Place] = places
        self._path = path

    def __getitem__(self, name: str) -> torch.Tensor:
        place = self.places[name]
        return self.read(name, 0, math.prod(place.shape)).view(place.shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)

    def __contains__(self, name: object) -> bool:
        return name in self.places

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Those elements, in row-major order."""
        place = self.places[name]
        flat = torch.empty(stop - start, dtype=place.dtype, device="cpu")
        if stop > start:
            with self._path.open("rb") as file:
                file.seek(place.offset + start * place.dtype.itemsize)
                file.readinto(flat.view(torch.uint8).numpy().data)
        return flat


def slices(length: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + SLICE, length)) for start in range(0, length, SLICE))


def slice_of(weights: Mapping[str, torch.Tensor], name: str, start: int, stop: int) -> torch.Tensor:
    if isinstance(weights, StoredWeights):
        return weights.read(name, start, stop)
    return weights[name].detach().reshape(-1)[start:stop].cpu()


def form_of(weights: Mapping[str, torch.Tensor], name: str) -> tuple[torch.dtype, tuple[int, ...]]:
    described = weights.places[name] if isinstance(weights, StoredWeights) else weights[name]
    return described.dtype, tuple(described.shape)
