"""The process's GPUs, of whichever maker. Asking starts no driver, which would keep a fork from using one."""

import contextlib
from typing import Any

import torch

from busrun.torch_compat.objects import built_accelerator


def backend_in_use() -> Any:
    """`torch.cuda` or its like, once the script has started it. Else None."""
    if (accelerator := built_accelerator()) is None:
        return None
    backend = torch.get_device_module(accelerator.type)
    # Apple's has nothing to start.
    return backend if getattr(backend, "is_initialized", backend.is_available)() else None


def devices_in_use() -> list[torch.device]:
    accelerator = backend_in_use() and built_accelerator()
    indexes = range(torch.accelerator.device_count() if accelerator else 0)
    return [torch.device(accelerator.type, index) for index in indexes if accelerator]


def best_device() -> torch.device:
    accelerator = built_accelerator()
    is_there = accelerator and torch.get_device_module(accelerator.type).is_available()
    return accelerator if accelerator and is_there else torch.device("cpu")


def is_present(name: str) -> bool:
    kind, _, index = name.partition(":")
    return kind != "cpu" and kind == best_device().type and int(index or 0) < torch.accelerator.device_count()


def present_device(name: str) -> torch.device:
    """That device, or the nearest that this machine has."""
    return torch.device(next(filter(is_present, (name, name.partition(":")[0])), "cpu"))


def model_name(device: torch.device) -> str:
    backend = torch.get_device_module(device.type)
    return backend.get_device_name(device) if hasattr(backend, "get_device_name") else device.type


def gpu_memory() -> int | None:
    if hasattr(backend := backend_in_use(), "memory_reserved"):
        # A worker whose device has failed still has to report that.
        with contextlib.suppress(RuntimeError):
            return sum(backend.memory_reserved(each) for each in devices_in_use())
    return None


def free_cache() -> None:
    if hasattr(backend := backend_in_use(), "empty_cache"):
        backend.empty_cache()
