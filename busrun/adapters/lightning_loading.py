"""Opening Lightning's checkpoint without running code from it."""

import contextlib
import functools
import io
import pickle
import types
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch
from torch.utils.data import DataLoader, Dataset

from busrun.protocol.errors import START_OVER, BusrunError
from busrun.state.allowed import JobTypes
from busrun.state.randomness import randomness_kept
from busrun.state.unpickling import AllowList, Refused, Unpickler

WAY_OUT = (
    "If that is your own, keep it out of the checkpoint, as with save_hyperparameters(ignore=...), or import it and "
    "pass it to torch.serialization.add_safe_globals([...]) before fit()"
)

_ZIP = b"PK\x03\x04"
_FRAMEWORKS = ("busrun", "torch", "lightning", "pytorch_lightning")
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial)


class Loader:
    def __init__(self, trainer: Any) -> None:
        self._strategy = trainer.strategy
        module, schedulers = trainer.lightning_module, [each.scheduler for each in trainer.lr_scheduler_configs]
        owners = [each for each in (module, trainer.datamodule) if each is not None]
        held = [
            *(each.hparams for each in owners),
            # Lightning saves that beside hyperparameters from OmegaConf.
            *(type(each.hparams) for each in owners),
            *(each.param_groups for each in trainer.optimizers),
        ]
        for part in (*owners[1:], *trainer.callbacks, *schedulers):
            # It may have no state before training has begun.
            with contextlib.suppress(Exception), randomness_kept():
                held.append(part.state_dict())

        def is_apart(value: object) -> bool:
            kind = type(value)
            # Through the module, its attributes would come in unsifted.
            return (
                value is trainer
                or value is module
                or issubclass(kind, Dataset | DataLoader)
                or _package_of(kind) == "busrun"
            )

        self._allowed = JobTypes(owners, held, _attributes(module, trainer.callbacks), is_apart)

    def load(self, path: Path) -> Any:
        try:
            if self._is_read_by_torch():
                return _load(path, self._allowed)
            is_checked = self._check(path)
        except Refused as error:
            raise BusrunError(
                f"the checkpoint {path} is not opened, since it could run code: it {error}. {WAY_OUT}. Otherwise "
                f"put a copy that you trust in its place, or {START_OVER}."
            ) from None
        return self._strategy.load_checkpoint(path, weights_only=not is_checked)

    def load_own(self, path: Path) -> Any:
        """One that busrun has written, with no plugin between. Raises Refused."""
        return _load(path, self._allowed)

    def _is_read_by_torch(self) -> bool:
        plugin = self._strategy.checkpoint_io
        # The one that saves in the background wraps another.
        plugin = getattr(plugin, "checkpoint_io", plugin)
        return _is_inherited(self._strategy, "Strategy") and _is_inherited(plugin, "TorchCheckpointIO")

    def _check(self, path: Path) -> bool:
        """For a strategy or a plugin that unpickles by itself. False if the format is the plugin's own."""
        if not path.is_dir():
            is_plugins = not self._is_read_by_torch() and _is_inherited(self._strategy, "Strategy")
            if is_plugins and not _is_zip(path):
                return False
            _load(path, self._allowed, is_trial=True)
        for file in sorted(path.rglob("*")):
            if file.is_symlink():
                raise Refused(f"has the link {file.name}")
            if file.name.endswith(".metadata"):
                for item in _pickled_items(file):
                    _load(item, self._allowed)
            elif file.suffix in (".pt", ".ckpt"):
                _load(file, self._allowed, is_trial=True)
        return True


def _attributes(module: torch.nn.Module, callbacks: list[object]) -> list[object]:
    """Only where a hook of the job's could save them, since each class that is allowed has its `__setstate__` run."""
    savers = [each for each in (module, *callbacks) if has_own(each, "on_save_checkpoint")]
    layers = [each for each in module.modules() if savers or has_own(each, "get_extra_state")]
    values = [value for each in (*savers, *layers) for value in vars(each).values()]
    # A function that is kept to be called, as torch.load may be, is not for a file to put elsewhere.
    return [
        *(each for each in layers if each is not module),
        *(each for each in values if type(each) not in _FUNCTIONS),
    ]


def has_own(part: object, hook: str) -> bool:
    return _package_of(getattr(type(part), hook, torch.nn.Module)) not in _FRAMEWORKS


def _package_of(value: object) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _is_inherited(part: object, base: str) -> bool:
    """By name, since `lightning` and `pytorch_lightning` each have these classes."""
    return bool(type(part).load_checkpoint.__qualname__ == f"{base}.load_checkpoint")  # type: ignore[attr-defined]


def _pickled_items(file: Path) -> Iterator[IO[bytes]]:
    from busrun.state.shard_index import pickled_keys, read_index

    index = read_index(file)
    keys = set(pickled_keys(index))
    for item, place in index.storage_data.items():
        if item.fqn in keys:
            with (file.parent / place.relative_path).open("rb") as shard:
                shard.seek(place.offset)
                yield io.BytesIO(shard.read(place.length))


def _is_zip(source: Path | IO[bytes]) -> bool:
    with source.open("rb") if isinstance(source, Path) else contextlib.nullcontext(source) as file:
        start = file.read(len(_ZIP))
        file.seek(0)
    return start == _ZIP


def _load(source: Path | IO[bytes], allowed: AllowList, is_trial: bool = False) -> Any:
    if not _is_zip(source):
        raise Refused("is not in the format that torch.save writes")

    class Limited(Unpickler):
        def __init__(self, file: IO[bytes], **keywords: Any) -> None:
            super().__init__(file, allowed, **keywords)

    limited = types.ModuleType("limited")
    vars(limited)["Unpickler"] = Limited
    load = functools.partial(torch.load, source, map_location="cpu", mmap=is_trial)
    try:
        # This also turns away a TorchScript archive, which the second attempt would run.
        with contextlib.suppress(pickle.UnpicklingError):
            return load(weights_only=True)
        if not isinstance(source, Path):
            source.seek(0)
        return load(weights_only=False, pickle_module=limited)
    except (Refused, OSError):
        raise
    except Exception as error:
        raise Refused(f"cannot be loaded ({error!r:.200})") from error
