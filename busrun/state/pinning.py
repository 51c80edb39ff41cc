"""Page-locking a buffer, so that a GPU copies straight into it.

torch's own pinned memory is rounded up to a power of two for each tensor, and is never given back.
"""

import contextlib
import ctypes
import mmap
import os
import weakref
from typing import Any

import torch

_PORTABLE = 1


def pinned(pages: mmap.mmap, device: torch.device) -> Any:
    """A buffer over the pages, which stay locked as long as it lives. Where that fails, copies are only slower."""
    buffer = (ctypes.c_ubyte * len(pages)).from_buffer(pages)
    # A fork, as of a loader's workers, would copy locked pages at once.
    pages.madvise(mmap.MADV_DONTFORK)
    with torch.cuda.device(device):
        if int(torch.cuda.cudart().cudaHostRegister(ctypes.addressof(buffer), len(pages), _PORTABLE)):
            # CUDA hands the error to the next kernel, which must not be the script's.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=device)
        else:
            weakref.finalize(buffer, _unpin, pages, ctypes.addressof(buffer), device, os.getpid()).atexit = False
    return buffer


def _unpin(_pages: mmap.mmap, address: int, device: torch.device, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(RuntimeError), torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(address)
