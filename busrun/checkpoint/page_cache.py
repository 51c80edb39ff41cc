"""The checksum of a large file, taken in the page cache itself. Copying it out would take as long again."""

import collections
import ctypes
import functools
import mmap
import os
from pathlib import Path

import xxhash

from busrun.checkpoint.manifest import digest
from busrun.files import meanwhile

_WINDOW_BYTES = 128 * 2**20
_MADV_POPULATE_READ = 22
# Unlike `mmap.madvise`, this leaves the GIL to the loop while the disk works.
_madvise = ctypes.CDLL(None, use_errno=True).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def digest_in_place(file: Path) -> str:
    try:
        return _of_mapped(file)
    except (OSError, ValueError):
        # Only Linux 5.14 and later can do that. An error of the disk's own comes again here, with its cause.
        return digest(file)


def _of_mapped(file: Path) -> str:
    checksum, windows = xxhash.xxh3_128(), collections.deque[mmap.mmap]()
    with file.open("rb") as stream:
        size = os.fstat(stream.fileno()).st_size

        def read_in(start: int) -> None:
            if (length := min(size - start, _WINDOW_BYTES)) > 0:
                window = mmap.mmap(stream.fileno(), length, access=mmap.ACCESS_COPY, offset=start)
                # A page that cannot be read is an error here, and would be a SIGBUS in the hash.
                if _madvise(ctypes.addressof(ctypes.c_char.from_buffer(window)), length, _MADV_POPULATE_READ):
                    raise OSError(ctypes.get_errno(), "the file cannot be read into memory")
                windows.append(window)

        read_in(0)
        for start in range(0, size, _WINDOW_BYTES):
            with windows.popleft() as window, meanwhile(functools.partial(read_in, start + _WINDOW_BYTES)):
                checksum.update(window)
    return checksum.hexdigest()
