"""The limit on open files, which a bus of many peers and a loader with many workers both pass."""


def allow_many_descriptors() -> None:
    # Not at the top: the client imports on Windows too, and every command imports this.
    import contextlib
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
