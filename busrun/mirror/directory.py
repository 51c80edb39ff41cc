"""The mirror's side of a checkpoint directory: what is in it now, and putting a download in its place."""

import contextlib
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from busrun.checkpoint.manifest import (
    BEST,
    DISCARDED,
    EARLIER_BESTS,
    HISTORY,
    MANIFEST,
    MIRRORED,
    PIN,
    SCORE,
    STATE,
    Damaged,
    digest,
    entries_in,
    labels_of,
    read_manifest,
)
from busrun.checkpoint.since import SINCE
from busrun.checkpoint.waiting import EVALUATORS, LABEL, SCORES, WAITING
from busrun.files import MISSING, link, sync, write_atomically
from busrun.mirror.index import Contents, File, Home, is_mirrored
from busrun.protocol.model import Invalid

UPLOAD, DOWNLOAD = ".partial-upload", ".partial-download"
SEGMENT = re.compile(rf"{HISTORY}/[\w@+=-][\w.@+=-]*/[0-9]+-[0-9]+-\w+\.spill")


def read_contents(directory: Path) -> Contents:
    """As a kill would leave it. Raises FileNotFoundError if something is deleted meanwhile."""
    files: dict[str, File] = {}
    texts: dict[str, str] = {}
    # In the order in which weights turn into a score, so that none is missed on its way.
    for entry in (*filter(labels_of, entries_in(directory / DISCARDED)), *entries_in(directory)):
        name = entry.path.relative_to(directory).as_posix()
        with contextlib.suppress(Damaged):
            manifest = read_manifest(entry.path)
            checksums = {STATE: manifest.state_checksum, **manifest.parts, MANIFEST: None}
            files |= {
                f"{name}/{part}": File(size=(entry.path / part).stat().st_size, checksum=checksum)
                for part, checksum in checksums.items()
            }
            texts |= {f"{name}/{PIN}{label}": "" for label in labels_of(entry)}
    for last in (f"{WAITING}/step-*/{LABEL}", f"{EARLIER_BESTS}/step-*/{SCORE}"):
        for path in (each for mark in directory.glob(last) for each in mark.parent.glob("[!.]*")):
            # Someone may have put files of their own beside the best weights.
            if is_mirrored(name := path.relative_to(directory).as_posix()) and not path.is_dir():
                files[name] = File(size=path.stat().st_size)
    for name in (SINCE, f"{WAITING}/{EVALUATORS}", f"{WAITING}/{SCORES}"):
        with contextlib.suppress(*MISSING):
            texts[name] = (directory / name).read_text("utf-8", "replace")
    best = (directory / BEST).readlink().name if (directory / BEST).is_symlink() else None
    return Contents(files=files, texts=texts, best=best)


def last_serial(directory: Path) -> int:
    """0 if it has no checkpoint to continue from."""
    entries = entries_in(directory)
    return max(each.serial for each in (*entries, *entries_in(directory / DISCARDED))) if entries else 0


def is_head_damaged(directory: Path, mirrored: Contents) -> bool:
    """As far as the mirror has that checkpoint to compare with."""
    head = next((each.path.name for each in reversed(entries_in(directory))), None)
    files = {path: each for path, each in mirrored.files.items() if head and path.startswith(f"{head}/")}
    try:
        return bool(head and files and read_manifest(directory / head)) and any(
            each.checksum not in (None, digest(directory / path)) for path, each in files.items()
        )
    except (Damaged, *MISSING):
        return True


def segments_of(directory: Path) -> set[str]:
    return {each.relative_to(directory).as_posix() for each in directory.glob(f"{HISTORY}/*/[!.]*.spill")}


def read_home(directory: Path) -> Home | None:
    with contextlib.suppress(*MISSING, Invalid):
        return Home.from_json((directory / MIRRORED).read_bytes())
    return None


def write_home(directory: Path, home: Home) -> None:
    write_atomically(directory / MIRRORED, home.to_json().encode())


def link_all(source: Path, target: Path, paths: Iterable[str]) -> None:
    for path in paths:
        link(source / path, target / path)


def move_download_in(directory: Path, home: Home) -> None:
    """Into one whose own run has been put aside."""
    download = directory / DOWNLOAD
    # Until all is there, the note is that of another directory, and a start fetches again.
    write_home(directory, home.replace(directory="unfinished"))
    link_all(download, directory, segments_of(download))
    for each in download.iterdir():
        if each.name != HISTORY:
            each.replace(directory / each.name)
    shutil.rmtree(download)
    sync(directory)
    write_home(directory, home)
