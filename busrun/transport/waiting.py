"""Waiting for descriptors in a way that another thread can see the wait end, before the waiter has the GIL back."""

import ctypes
import select
from collections.abc import Sequence

_MOST_DESCRIPTORS = 3


class _PollFd(ctypes.Structure):
    _fields_ = (("fd", ctypes.c_int), ("events", ctypes.c_short), ("revents", ctypes.c_short))


_poll = ctypes.CDLL(None).poll
_poll.argtypes = (ctypes.c_void_p, ctypes.c_ulong, ctypes.c_int)


class Waiter:
    """A thread that wakes while another runs pure Python waits 5 ms for the GIL, and cannot say that it wants it.

    So this calls poll(2) on memory of its own. The kernel then says it: `woken[0]` turns true, with no GIL needed.
    """

    def __init__(self) -> None:
        self._entries = (_PollFd * _MOST_DESCRIPTORS)(*[_PollFd(-1, select.POLLIN, 0)] * _MOST_DESCRIPTORS)
        self._watched: Sequence[int] = ()
        start = _PollFd.revents.offset
        self.woken = memoryview(self._entries).cast("B")[start : start + _PollFd.revents.size].cast("h")
        """For the first descriptor. It stays true until someone clears it."""

    def wait(self, descriptors: Sequence[int], milliseconds: int) -> list[bool]:
        """Which of the descriptors are readable. Negative ones are passed over. A signal ends the wait early."""
        if descriptors != self._watched:
            for entry, descriptor in zip(self._entries, descriptors, strict=True):
                entry.fd = descriptor
            self._watched = descriptors
        count = _poll(self._entries, _MOST_DESCRIPTORS, milliseconds)
        return [count > 0 and entry.revents != 0 for entry in self._entries]
