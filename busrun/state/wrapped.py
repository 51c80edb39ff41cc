"""Tensors that keep their values in other tensors, as torchao's 8-bit moments do. Those are what is saved."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from busrun.protocol.errors import BusrunError

WRAPPED = "wrapped"


def is_wrapper(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__") and hasattr(tensor, "__tensor_unflatten__")


def take_apart(wrapper: Any, copy: Callable[[Any], Any]) -> dict[str, Any]:
    names, context = wrapper.__tensor_flatten__()
    return {
        "type": _name_of(type(wrapper)),
        "shape": list(wrapper.shape),
        "stride": list(wrapper.stride()),
        "inner": copy({name: getattr(wrapper, name) for name in names}),
        "context": copy(context),
    }


def put_together(saved: Mapping[str, Any]) -> Any:
    """A checkpoint cannot have anything imported: its type has to be one that the script has already."""
    for kind in reversed(list(_subclasses(torch.Tensor))):
        if _name_of(kind) == saved["type"] and hasattr(kind, "__tensor_unflatten__"):
            size, stride = torch.Size(saved["shape"]), tuple(saved["stride"])
            return kind.__tensor_unflatten__(saved["inner"], saved["context"], size, stride)
    raise BusrunError(f"the checkpoint has a tensor of the type {saved['type']}. Import that before it is opened.")


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _subclasses(base: type) -> Iterator[type]:
    kinds: list[type] = base.__subclasses__()
    for kind in kinds:
        yield kind
        yield from _subclasses(kind)
