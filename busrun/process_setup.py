"""What a process that hosts a bus or starts workers asks of the system. Every command imports this, so it is light."""

import sys

_PR_SET_CHILD_SUBREAPER = 36


def allow_many_descriptors() -> None:
    # Not at the top: the client imports on Windows too.
    import contextlib
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def adopt_orphans() -> None:
    """Have what a worker leaves running become this process's child, where `end_descendants` finds it."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
