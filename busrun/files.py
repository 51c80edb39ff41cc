"""Paths, reading through passing errors, and writing so that a crash leaves the old content or the new."""

import contextlib
import errno
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from busrun.protocol.errors import BusrunError, UsageError
from busrun.threads import meanwhile

Result = TypeVar("Result")

MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
FULL = (errno.ENOSPC, errno.EDQUOT)
_CLOCK_REALTIME_COARSE = 5
_RETRY_SECONDS = (0.05, 0.2, 0.75, 2.0)


class Unreadable(BusrunError):
    """The file system has failed to give a file, which may well be whole."""


def user_path(path: str | os.PathLike[str]) -> Path:
    # One slash is enough, since Path makes that of the two.
    if re.match(r"\s*[A-Za-z][A-Za-z0-9+.-]+:(/|:)", text := os.fspath(path)):
        raise UsageError(
            f"{text} is a URL, and a path on a mounted file system is needed here. "
            f"If you mean a local folder of that name, write ./{text}"
        )
    # Unlike Path.expanduser, this leaves an unknown user's ~name as it is.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def mirror_url(given: str | None, home: Path = Path()) -> str | None:
    """A path is made absolute now, since a script may change its working directory."""
    if not (text := (given or "").strip()):
        return None
    if re.match(r"(s3a?|gs|gcs)://[^/]*:.*@", text):
        raise UsageError("a bucket's URL takes no credentials. Put them in the environment, as in $AWS_ACCESS_KEY_ID.")
    if "://" in text and not text.startswith("file://"):
        return text.rstrip("/")
    if re.match(r"\w\w+:/", text.removeprefix("file://")):
        raise UsageError(f"the mirror {text} lacks a slash. It takes a URL such as s3://bucket/folder, or a path.")
    return f"file://{(home / user_path(text.removeprefix('file://'))).absolute()}"


def file_time() -> float:
    """No file that is written from now on has an earlier one. Linux stamps files by a clock that lags by a tick."""
    return time.clock_gettime(_CLOCK_REALTIME_COARSE) if sys.platform == "linux" else time.time()


def read_patiently(path: Path, read: Callable[[Path], Result]) -> Result:
    """A network file system fails now and then, with EIO or ESTALE. The errors in MISSING are passed on."""
    pauses = iter(_RETRY_SECONDS)
    while True:
        try:
            return read(path)
        except MISSING:
            raise
        except OSError as error:
            if (pause := next(pauses, None)) is None:
                raise Unreadable(
                    f"cannot read {path}: {error.strerror}. Nothing was changed; try again when it can be read."
                ) from error
            time.sleep(pause)


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` durably. The file is readable by its owner only, from its first byte on."""
    with replacing(path, content):
        pass


@contextlib.contextmanager
def replacing(path: Path, content: bytes) -> Iterator[None]:
    """As `write_atomically`, with the block between taking the room and the rename. If that raises, `path` stays."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    partial = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        yield
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def write_even_if_full(path: Path, content: bytes) -> None:
    """Atomically, or else into the block that a small file has already. Its readers must try again after a mix."""
    try:
        write_atomically(path, content)
    except OSError as error:
        if error.errno not in FULL or not path.exists():
            raise
        overwrite(path, content)


def overwrite(path: Path, content: bytes) -> None:
    """In place, and so with no new room for as much as the file has had."""
    with path.open("r+b") as file:
        file.write(content)
        file.truncate()
        file.flush()
        os.fsync(file.fileno())


def link(source: str | Path, target: str | Path) -> None:
    """For a file that never changes. Where it cannot have a second name, it is copied."""
    Path(target).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except FileExistsError:
        pass
    except OSError:
        shutil.copyfile(source, target)


def sync(path: Path) -> None:
    """Flush a file's content, or a directory's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def syncing(path: Path) -> contextlib.AbstractContextManager[None]:
    """As `sync`, while the block runs."""
    return meanwhile(lambda: sync(path))
