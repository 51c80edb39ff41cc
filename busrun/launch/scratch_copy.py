"""A scratch copy of a working directory, in which a script finds its data but cannot overwrite the user's files."""

import collections
import os
import shutil
from pathlib import Path

from busrun.transport.directory import RUNS

_MOST_BYTES = 1024**3
_MOST_ENTRIES = 5000
# A directory with more entries than this holds samples, not outputs.
_MOST_ENTRIES_OF_ONE = 500


def copy_or_link(source: Path, target: Path) -> list[str]:
    """Copy what fits and link the rest. Returns the paths that were linked for their size."""
    files: list[Path] = []
    linked: list[Path] = []
    directories, entries_left = collections.deque([source]), _MOST_ENTRIES
    while directories:
        directory = directories.popleft()
        entries = sorted(directory.iterdir()) if os.access(directory, os.R_OK | os.X_OK) else []
        if directory != source and len(entries) > min(_MOST_ENTRIES_OF_ONE, entries_left):
            linked.append(directory)
            continue
        entries_left -= len(entries)
        (target / directory.relative_to(source)).mkdir(parents=True)
        for path in entries:
            if path == source / RUNS or target.is_relative_to(path):
                continue
            if path.is_dir() and not path.name.startswith(".") and not os.access(path / "pyvenv.cfg", os.F_OK):
                directories.append(path)
            elif path.is_file() and os.access(path, os.R_OK):
                files.append(path)
            else:
                (target / path.relative_to(source)).symlink_to(path)

    bytes_left = _MOST_BYTES
    for size, path in sorted((path.stat().st_size, path) for path in files):
        bytes_left -= size
        if bytes_left >= 0:
            shutil.copy(path, target / path.relative_to(source))
        else:
            linked.append(path)
    for path in linked:
        (target / path.relative_to(source)).symlink_to(path)
    return [str(path.relative_to(source)) for path in linked]
