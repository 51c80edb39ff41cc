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
from busrun.checkpoint.manifest import FROZEN, Damaged, Manifest, read_manifest
from busrun.checkpoint.shared_file import SharedFile
from busrun.checkpoint.stillness import Stillness
from busrun.checkpoint.tensor_files import load_file, with_tensors, write_file
from busrun.files import sync
from busrun.notices import say
from busrun.protocol.errors import BusrunError
from busrun.state.kept_buffers import Large
from busrun.state.plain import TAG, tagged

_LEAST_FILE_BYTES = 1024 * 1024


class _Known(Struct, frozen=True):
    file: SharedFile
    sizes: Mapping[str, int]
    """The bytes of each tensor in it."""


class FrozenFiles:
    """Rank 0's. It goes by what the head has on disk, and so carries on after a restart or an abort."""

    def __init__(self, find_head: Callable[[], Path | None]) -> None:
        self._find_head = find_head
        self._stillness = Stillness()
        self._known: dict[str, _Known] = {}
        """By their checksums."""

    def write(self, state_file: Path, content: Content, large: Mapping[int, Large]) -> dict[str, str]:
        """Writes the content, and beside it the files that it refers to. Returns their checksums by name."""
        earlier = self._files_of_head() if large else {}
        rest = self._stillness.choose(content, large, {key for each in earlier.values() for key in each.sizes})
        members: dict[str, dict[str, Large]] = {}
        sources: dict[str, tuple[Path, SharedFile]] = {}
        for path, each in earlier.items():
            # One that is mostly out of date would take up its room for good.
            if 2 * sum(size for key, size in each.sizes.items() if key in rest) >= sum(each.sizes.values()):
                members[path.name] = {key: rest.pop(key) for key in each.sizes if key in rest}
                sources[path.name] = path, each.file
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

        checksums = {
            name: file.checksum
            for name, (source, file) in sources.items()
            if _link_if_whole(source, file, state_file.with_name(name))
        }
        own = write_file(state_file, with_tensors(content, lambda tensor: references.get(id(tensor), tensor)))
        # By now the file system has little left to flush for a link.
        for name in checksums:
            sync(state_file.with_name(name))
        for name in members.keys() - checksums.keys():
            checksums[name] = self._write_anew(state_file.with_name(name), members[name])
        return {state_file.name: own, **checksums}

    def settle(self, checkpoint: Path) -> None:
        """Once that is the head, and those that it has pushed out are deleted."""
        with contextlib.suppress(BusrunError, OSError):
            for name, checksum in read_manifest(checkpoint).frozen_files().items() if self._known else ():
                if known := self._known.get(checksum):
                    known.file.note_linked(checkpoint / name)

    def _write_anew(self, path: Path, tensors: Mapping[str, Large]) -> str:
        file = SharedFile(write_file(path, {key: each.tensor for key, each in tensors.items()}))
        file.note_written(path)
        self._known[file.checksum] = _Known(file, {key: each.tensor.nbytes for key, each in tensors.items()})
        return file.checksum

    def _files_of_head(self) -> dict[Path, _Known]:
        files = {}
        # Whatever cannot be read is written again.
        with contextlib.suppress(BusrunError, OSError):
            if (head := self._find_head()) is None:
                return {}
            for name, checksum in read_manifest(head).frozen_files().items():
                if checksum in self._known:
                    files[head / name] = self._known[checksum]
                elif (file := SharedFile(checksum)).is_whole(head / name):
                    files[head / name] = _Known(
                        file, {key: each.nbytes for key, each in load_file(head / name).items()}
                    )
        self._known = {each.file.checksum: each for each in files.values()}
        return files


def _link_if_whole(source: Path, file: SharedFile, target: Path) -> bool:
    is_whole = False
    with contextlib.suppress(OSError):
        is_whole = file.is_whole(source)
    if not is_whole:
        say(f"{source} is damaged or unreadable, in each checkpoint that shares it. The new one gets a new copy.")
        return False
    try:
        # Resolved, since a copy of a checkpoint may have a symbolic link here, which would not outlive its target.
        os.link(source.resolve(), target)
    except OSError:
        return False
    return True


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
