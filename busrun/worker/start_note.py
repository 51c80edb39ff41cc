"""What `busrun show` tells of a worker's start. It goes into the bus's directory, and so never to another site."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from busrun.protocol.masking import masked, masked_arguments
from busrun.protocol.model import clip
from busrun.run_folders.starts import Commit, Start, add_start
from busrun.worker.identity import Described
from busrun.worker.origin import main_module, script_file
from busrun.worker.worker import Worker

_LIBRARIES = (
    "torch",
    "numpy",
    "lightning",
    "pytorch_lightning",
    "transformers",
    "accelerate",
    "peft",
    "trl",
    "ignite",
    "monai",
)
_GIT_SECONDS = 0.5
_MOST_CHARACTERS = 2000

_noted: set[tuple[int, Path, str]] = set()


def note_start(worker: Worker, description: Mapping[str, Described]) -> None:
    """Once in a process, however many runs a Trainer makes."""
    options = worker.options
    if not (options.bus and (directory := options.bus.directory) and worker.ranks.leads):
        return
    if (key := (os.getpid(), directory.starts(options.name), options.name)) in _noted and key[1].exists():
        return
    _noted.add(key)
    script, launch, folder = script_file(), options.launch, options.own_bus and options.own_bus.folder
    settings = {**description.get("params", {}), **description.get("starting", {})}
    settings |= folder.record.start["settings"] if folder else {}
    settings |= {f"config {name}": repr(value) for name, value in launch.config.items()}
    own = options.settings.non_defaults(without={"mirror", "order"})
    settings |= {f"busrun {name}": repr(value) for name, value in own.items()}
    config, is_job = launch.origin.rpartition(": [")[0], "job" in launch.config
    settings |= {"config": config} if config else {}
    with contextlib.suppress(OSError):
        start = Start(
            time=time.time(),
            program=[_fit(each) for each in _program(script, config if is_job else None)],
            arguments=[_fit(each) for each in masked_arguments(sys.argv[1:] if script and not is_job else [])],
            directory=_fit(launch.directory or str(Path.cwd())),
            host=socket.gethostname(),
            ranks=worker.ranks.size,
            settings={
                _fit(name): _fit(masked(text, name)) for name, text in settings.items() if not name.endswith(" layers")
            },
            versions=_versions(),
            commit=_commit_in(Path(launch.source or script or "script").absolute().parent),
        )
        add_start(directory, options.name, start)


def _program(script: Path | None, config: str | None) -> list[str]:
    if config:
        return ["busrun", "run", config]
    module = main_module()
    return ["python", *(["-m", module] if module else [sys.argv[0]])] if script else ["notebook"]


def _fit(text: str) -> str:
    return clip(text, _MOST_CHARACTERS)


def _versions() -> dict[str, str]:
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return {"python": platform.python_version(), "busrun": _own_version()} | {k: str(v) for k, v in loaded.items() if v}


@functools.cache
def _own_version() -> str:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version("busrun")
    return "not installed"


def _commit_in(folder: Path) -> Commit | None:
    def git(*words: str) -> str | None:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["git", "--no-optional-locks", "-C", str(folder), *words]
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_SECONDS, check=True
            )
            return done.stdout.decode(errors="replace")
        return None

    if not any(os.access(each / ".git", os.F_OK) for each in (folder, *folder.parents)):
        return None
    if (head := git("rev-parse", "HEAD", "--abbrev-ref", "HEAD")) is None:
        return None
    (commit, branch), changes = head.splitlines(), git("status", "--porcelain", "--untracked-files=no")
    return Commit(
        hash=commit, branch=None if branch == "HEAD" else branch, has_changes=None if changes is None else bool(changes)
    )
