"""Tensors that do not change, in files of their own that each checkpoint hard-links from the one before."""

import contextlib
import itertools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct

from busrun.checkpoint.content import Content
from busrun.checkpoint.manifest import FROZEN, Damaged, Manifest, digest, read_manifest
from busrun.checkpoint.page_cache import FileCheck
from busrun.checkpoint.stillness import Stillness
from busrun.checkpoint.tensor_files import load_file, with_tensors, write_file
from busrun.files import syncing
from busrun.notices import say
from busrun.protocol.errors import BusrunError
from busrun.state.kept_buffers import Large
from busrun.state.plain import TAG, tagged
from busrun.threads import meanwhile

_LEAST_FILE_BYTES = 1024 * 1024


class _Earlier(Struct, frozen=True):
    """A file of the checkpoint before."""

    path: Path
    checksum: str
    sizes: Mapping[str, int]
    check: FileCheck


class FrozenFiles:
    """Rank 0's. It goes by what the head has on disk, and so carries on after a restart or an abort."""

    def __init__(self, find_head: Callable[[], Path | None]) -> None:
        self._find_head = find_head
        self._stillness = Stillness()
        self._sizes: dict[str, Mapping[str, int]] = {}
        """By a file's checksum, the bytes of each tensor in it."""
        self._checks: dict[str, FileCheck] = {}

    def write(self, state_file: Path, content: Content, large: Mapping[int, Large]) -> dict[str, str]:
        """Writes the content, and beside it the files that it refers to. Returns their checksums by name."""
        earlier = self._files_of_head() if large else []
        rest = self._stillness.choose(content, large, {key for each in earlier for key in each.sizes})
        members: dict[str, dict[str, Large]] = {}
        sources: dict[str, _Earlier] = {}
        for each in earlier:
            # One that is mostly out of date would take up its room for good.
            if 2 * sum(size for key, size in each.sizes.items() if key in rest) >= sum(each.sizes.values()):
                members[each.path.name] = {key: rest.pop(key) for key in each.sizes if key in rest}
                sources[each.path.name] = each
        if sum(each.tensor.nbytes for each in rest.values()) >= _LEAST_FILE_BYTES:
            names = (f"{FROZEN}{number}.pt" for number in itertools.count())
            members[next(name for name in names if name not in members)] = rest
        references = {
            id(each.tensor): tagged("frozen", file=name, key=key)
            for name, tensors in members.items()
            for key, each in tensors.items()
        }
        for key, buffer in large.items():
            buffer.is_watched = key in references
        if not references:
            return {state_file.name: write_file(state_file, content)}

        checksums: dict[str, str] = {}

        def provide() -> None:
            for name, tensors in members.items():
                checksums[name] = self._provide(state_file.with_name(name), tensors, sources.get(name))

        with meanwhile(provide):
            own = write_file(state_file, with_tensors(content, lambda tensor: references.get(id(tensor), tensor)))
        return {state_file.name: own, **checksums}

    def _provide(self, file: Path, tensors: Mapping[str, Large], source: _Earlier | None) -> str:
        if source and _link_if_whole(source, file):
            return source.checksum
        checksum = write_file(file, {key: each.tensor for key, each in tensors.items()})
        self._sizes[checksum] = {key: each.tensor.nbytes for key, each in tensors.items()}
        return checksum

    def _files_of_head(self) -> list[_Earlier]:
        files = []
        # Whatever cannot be read is written again.
        with contextlib.suppress(BusrunError, OSError):
            if (head := self._find_head()) is None:
                return []
            for name, checksum in read_manifest(head).frozen_files().items():
                if checksum not in self._sizes and digest(head / name) == checksum:
                    self._sizes[checksum] = {key: each.nbytes for key, each in load_file(head / name).items()}
                if checksum in self._sizes:
                    check = self._checks.get(checksum) or FileCheck(checksum)
                    files.append(_Earlier(head / name, checksum, self._sizes[checksum], check))
        self._sizes = {each.checksum: each.sizes for each in files}
        self._checks = {each.checksum: each.check for each in files}
        return files


def _link_if_whole(source: _Earlier, file: Path) -> bool:
    """It is read to its end each time, since a disk's own damage shows in no size or time stamp."""
    try:
        # Resolved, since a copy of a checkpoint may have a symbolic link here, which would not outlive its target.
        os.link(source.path.resolve(), file)
    except OSError:
        return False
    with contextlib.suppress(OSError), syncing(file):
        if source.check.passes(file):
            return True
    say(f"{source.path} is damaged or unreadable, in each checkpoint that shares it. The new one gets a new copy.")
    # Written over, it would change under those who have it open.
    file.unlink()
    return False


def with_frozen(content: Any, checkpoint: Path, manifest: Manifest) -> Any:
    """The content of `state.pt`, with a tensor in place of each reference."""
    files = {name: load_file(checkpoint / name) for name in manifest.frozen_files()}

    def fill(value: Any) -> Any:
        kind = type(value)
        if kind is dict and value.get(TAG) == "frozen":
            tensor = files.get(value["file"], {}).get(value["key"])
            if not isinstance(tensor, torch.Tensor):
                raise Damaged(f"it lacks a tensor of its {value['file']}")
            return tensor
        if kind is dict:
            return {key: fill(item) for key, item in value.items()}
        if kind in (list, tuple) and not {dict, list, tuple}.isdisjoint(map(type, value)):
            return kind(map(fill, value))
        return value

    return fill(content) if files else content
