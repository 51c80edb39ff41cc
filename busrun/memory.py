"""Room for a whole model. The first write to fresh memory takes five times as long as a later one."""

import collections
import contextlib
import ctypes
import mmap
import weakref

from busrun.protocol.errors import BusrunError

_LEAST_KEPT_BYTES = 4 * 1024 * 1024

_spare: collections.deque[mmap.mmap] = collections.deque(maxlen=1)
"""The last room that was let go. The kernel takes its pages back if memory runs short."""


def reserve(size: int) -> memoryview:
    """Its content is arbitrary. It takes up memory only once it is written to, so a wrong size claims none."""
    if size < _LEAST_KEPT_BYTES:
        return memoryview(bytearray(size))
    pages = _take_spare(size) or _map(size)
    # Every view and tensor that is made of it keeps this one object alive.
    lease = (ctypes.c_ubyte * size).from_buffer(pages)
    weakref.finalize(lease, _keep, pages).atexit = False
    return memoryview(lease).cast("B")


def _take_spare(size: int) -> mmap.mmap | None:
    with contextlib.suppress(IndexError):
        pages = _spare.pop()
        if size <= len(pages) <= 2 * size:
            return pages
    return None


def _map(size: int) -> mmap.mmap:
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise BusrunError(f"there is no room for {size:,} bytes of weights: {error.strerror}.") from None
    # Linux alone has huge pages, and not in every build.
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def _keep(pages: mmap.mmap) -> None:
    # Where the kernel cannot be told that it is free, it is not kept.
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_FREE)
        _spare.append(pages)
