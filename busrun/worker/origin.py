"""How a script was started, in as much detail as it takes never to continue another run by mistake."""

import collections
import contextlib
import hashlib
import linecache
import multiprocessing
import os
import re
import shlex
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from busrun.data.feed import length_of
from busrun.data.indexed import index_source
from busrun.distributed.ranks import is_in_group, launched_ranks, slurm_task
from busrun.found import arrays
from busrun.found.kinds import Kind, Sorter
from busrun.found.node import Context, Node
from busrun.found.snapshot import Snapshot
from busrun.protocol.masking import names_a_secret
from busrun.protocol.model import clip
from busrun.run_folders.choosing import DATA, LOADERS, SOURCE, VARIABLES
from busrun.run_folders.record import RunRecord
from busrun.state.registry import Registry
from busrun.worker import environment
from busrun.worker.identity import Described
from busrun.worker.options import Options

_CONFIG_FILES = frozenset({".yaml", ".yml", ".toml", ".json", ".ini", ".cfg", ".gin", ".py"})
_MOST_FILE_BYTES = 2**20
_CONFIG_NAMES = re.compile(r"(\w+_)?(cfg|conf|config|hparams|hyperparameters)", re.IGNORECASE)
# What a config may hold of the process, and not of the run.
_OF_THE_PROCESS = re.compile(
    r"(\w+_)?(port|pid|host|hostname|timestamp|date|url|world_?size)|(start|run|launch)_?time|now|resume\w*|"
    r"(job|run|slurm|wandb|exp|experiment)_?(id|name)|(out|output|log|save|ckpt|checkpoint|work|tmp|run)_?(dir|path)",
    re.IGNORECASE,
)
# A job's number, a date, a time, or a name that was drawn.
_STAMPED = re.compile(r"\d{5}|\d\d[-_:./]\d\d[-_:./]\d\d|(?=[a-f]*\d)[0-9a-f]{8}|/tmp")
# The copies of a sweep may differ in nothing else.
_TELLING_VARIABLES = re.compile(r"(\w+_)?(SEED|FOLD|ARRAY_TASK_ID|ARRAY_INDEX|JOBINDEX)|SGE_TASK_ID", re.IGNORECASE)
_COUNTS_STARTS = re.compile(r"\w*(attempt|retr[yi]|restart|requeue)\w*", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[\d_.]+([eE][-+]?\d+)?")
_MOST_SETTINGS = 2000

_runs_opened: collections.Counter[int] = collections.Counter()


def forget_runs() -> None:
    """A notebook's cell is a script of its own."""
    _runs_opened.clear()


def script_name() -> str:
    main = vars(sys.modules["__main__"])
    notebook = main.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME") or "notebook"
    path = Path(notebook if "get_ipython" in main else main.get("__file__") or "python")
    name = path.parent.name if path.stem == "__main__" else path.stem
    return re.sub(r"[^\w.@+=-]+", "_", name).strip("_.-")[:48] or "python"


def describe_start(
    options: Options, described: Mapping[str, Described], registry: Registry, snapshot: Snapshot | None
) -> RunRecord:
    _runs_opened[os.getpid()] += 1
    parts = [f"run {_runs_opened[os.getpid()]}"]
    parts += [f"rank {os.environ['RANK']}"] if launched_ranks() > 1 and not is_in_group() else []
    parts += [f"task {task[0]}"] if (task := slurm_task()) and not is_in_group() else []
    script = script_file()
    arguments = sys.argv[1:] if script else []
    settings = {**described["params"], **described["starting"], **dict(_layers(registry))}
    settings |= {f"${key}": text for key, text in os.environ.items() if _TELLING_VARIABLES.fullmatch(key)}
    settings |= dict(_settings_in(snapshot)) if snapshot else {}
    own = own_files(script, snapshot)
    names = _variables_read(own)
    numbers = {key: text for key, text in os.environ.items() if key in names and _NUMBER.fullmatch(text)}
    settings |= {f"${key}": numbers[key] for key in environment.computed_with(numbers, own)}
    start = {
        "arguments": {"arguments": shlex.join(arguments) or "(none)"},
        "settings": settings,
        LOADERS: dict(_batches_in(snapshot)) if snapshot else {},
        SOURCE: {**dict(_sources(script, own, snapshot)), **dict(config_files(arguments))},
    }
    if snapshot and names:
        given = {key: text for key, text in os.environ.items() if key in names and _is_setting(text, key)}
        start[VARIABLES] = {key: xxhash.xxh3_64_hexdigest(os.fsencode(text)) for key, text in given.items()}
        start[DATA] = _digests_of_data(snapshot)
    return RunRecord(
        script=script_name(),
        part=", ".join(parts),
        worker=options.name,
        checkpoint_dir=options.settings.checkpoint_dir and _sendable(options.settings.checkpoint_dir),
        mirror=options.settings.mirror and hashlib.sha256(ascii(options.settings.mirror).encode()).hexdigest(),
        start={kind: {_sendable(key): _sendable(each[key]) for key in each} for kind, each in start.items()},
        opened=time.time(),
    )


def _sendable(text: str) -> str:
    return clip(text, sys.maxsize)


def script_file() -> Path | None:
    main = vars(sys.modules["__main__"])
    return Path(main["__file__"]) if main.get("__file__") and "get_ipython" not in main else None


def _layers(registry: Registry) -> Iterator[tuple[str, str]]:
    def settings(layer: nn.Module) -> object:
        is_torchs = type(layer).__module__.startswith("torch.nn.modules.")
        own = vars(layer).items() if is_torchs else ()
        return [(key, each) for key, each in own if type(each) in (int, float, str, tuple) and key[:1] != "_"]

    for key, module in registry.modules.items():
        layers = [(type(each).__name__, settings(each)) for each in module.modules()]
        shapes = [(None if nn.parameter.is_lazy(each) else each.shape, each.dtype) for each in module.parameters()]
        yield f"the {key}'s layers", xxhash.xxh3_64_hexdigest(ascii((layers, shapes)).encode())


def _settings_in(snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    # Among a pool's workers, a run has no place of its own in the script. What it was called with has to tell.
    is_pooled = multiprocessing.parent_process() or threading.current_thread() is not threading.main_thread()
    for scope in snapshot.scopes.values():
        if is_pooled and scope.key.startswith("function "):
            yield from _plain_values(scope, scope.slots)
    configs: set[Node] = set()
    for node in snapshot.nodes.values():
        if issubclass(type(node.value), DataLoader):
            yield f"{node.path}'s samples", str(length_of(node.value.dataset))
        elif node.kind in (Kind.DICT, Kind.OBJECT) and not node.context and len(configs) < _MOST_SETTINGS:
            name = node.parent.key if node.parent and node.parent.kind is Kind.CELL else node.key
            if node.parent in configs or _CONFIG_NAMES.fullmatch(str(name)):
                configs.add(node)
                yield from _plain_values(node, node.slots)


def _batches_in(snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    for node in (each for each in snapshot.nodes.values() if issubclass(type(each.value), DataLoader)):
        loader = node.value
        if not isinstance(getattr(index_source(loader), "sampler", None), DistributedSampler):
            yield f"{node.path}'s batches", f"{length_of(loader)} of {loader.batch_size}, {loader.num_workers} workers"


def _plain_values(node: Node, slots: Mapping[Any, Any]) -> Iterator[tuple[str, str]]:
    for key, value in slots.items():
        is_list = type(value) is Node and value.kind in (Kind.LIST, Kind.TUPLE) and not value.is_bulk
        items = (value.items or []) if is_list and not isinstance(value.value, set | frozenset) else [value]
        if all(_is_setting(each, str(key)) for each in items) and not _OF_THE_PROCESS.fullmatch(str(key)):
            yield node.path_of(key), repr(items if is_list else value)


def _is_setting(value: object, key: str) -> bool:
    if type(value) is str:
        return len(value) < 200 and not (names_a_secret(key) or _STAMPED.search(value))
    return value is None or (isinstance(value, int | float) and not abs(value - int(time.time())) < 86400)


def main_module() -> str:
    """What followed `python -m`, if anything did."""
    return str(getattr(vars(sys.modules["__main__"]).get("__spec__"), "name", "")).removesuffix(".__main__")


def own_files(script: Path | None, snapshot: Snapshot | None) -> list[str]:
    """The script, and the modules of its own that it has imported."""
    sorter = snapshot.rules.sorter if snapshot else Sorter()
    files = {getattr(each, "__dict__", {}).get("__file__") for each in list(sys.modules.values())}
    own = {each for each in files if isinstance(each, str) and each.endswith(".py") and sorter.is_own_file(each)}
    return sorted(own | ({str(script)} if script else set()))


def _variables_read(files: list[str]) -> set[str]:
    names = environment.names_quoted(files, only_read=True)
    return {each for each in names if not (_OF_THE_PROCESS.fullmatch(each) or _COUNTS_STARTS.fullmatch(each))}


def _digests_of_data(snapshot: Snapshot) -> dict[str, str]:
    found = [each for each in snapshot.nodes.values() if each.kind is Kind.ARRAY and arrays.is_readable(each.value)]
    # The first may be a norm's constants, and the last a new head on a pretrained model.
    weights = [each for each in found if each.context & Context.WEIGHTS and isinstance(each.value, nn.Parameter)]
    parts = {"arrays": [x for x in found if not x.context & Context.WEIGHTS], "weights": weights[:2] + weights[-2:]}
    return {key: str(sum(arrays.digest_of(x.value, may_sample=True) for x in each)) for key, each in parts.items()}


def _sources(script: Path | None, own: list[str], snapshot: Snapshot | None) -> Iterator[tuple[str, str]]:
    home = script.absolute().parent if script else Path.cwd()
    for file in own:
        with contextlib.suppress(OSError):
            yield os.path.relpath(file, home), xxhash.xxh3_64_hexdigest(Path(file).read_bytes())
    if not script:
        # A cell's file has another name each time, and `python -c` has none.
        codes = [each for each in (snapshot.codes if snapshot else ()) if each.co_filename not in own]
        texts = {"".join(linecache.getlines(each.co_filename)) or ascii(sys.orig_argv) for each in codes}
        yield "its cells", xxhash.xxh3_64_hexdigest(ascii(sorted(texts)).encode())


def config_files(arguments: list[str]) -> Iterator[tuple[str, str]]:
    for path in (Path(each.rpartition("=")[2].removeprefix("@")) for each in arguments):
        with contextlib.suppress(OSError, ValueError):
            if path.suffix in _CONFIG_FILES and path.is_file() and path.stat().st_size <= _MOST_FILE_BYTES:
                yield str(path), xxhash.xxh3_64_hexdigest(path.read_bytes())
