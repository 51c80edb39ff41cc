"""Paths, and writing files so that a crash leaves the old content or the new, never a mix."""

import contextlib
import errno
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    # Unlike Path.expanduser, this leaves an unknown user's ~name as it is.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` durably. The file is readable by its owner only, from its first byte on."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    partial = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def write_even_if_full(path: Path, content: bytes) -> None:
    """Atomically, or else into the block that a small file has already. Its readers must try again after a mix."""
    try:
        write_atomically(path, content)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not path.exists():
            raise
        with path.open("r+b") as file:
            file.write(content)
            file.truncate()


def sync(path: Path) -> None:
    """Flush a file's content, or a directory's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def syncing(path: Path) -> Iterator[None]:
    """As `sync`, while the block runs."""
    failures: list[OSError] = []

    def flush() -> None:
        try:
            sync(path)
        except OSError as error:
            failures.append(error)

    # No executor: a second Ctrl-C must not wait for it, and none takes work while the interpreter ends.
    thread = threading.Thread(target=flush, name="busrun-flush", daemon=True)
    thread.start()
    yield
    thread.join()
    if failures:
        raise failures[0]
