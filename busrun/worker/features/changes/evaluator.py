"""What commands have changed in an evaluator. It has no checkpoints, so that waits in a file until it has finished."""

import contextlib
import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from busrun.checkpoint.files import CannotWrite
from busrun.checkpoint.manifest import FORMAT, check_format
from busrun.files import MISSING, read_patiently, write_atomically
from busrun.notices import say
from busrun.protocol import arguments as commands
from busrun.protocol.errors import START_OVER, BusrunError
from busrun.protocol.names import listing
from busrun.state.plain import freeze, thaw
from busrun.state.staging import Staging
from busrun.worker.commands import QueuedCommand
from busrun.worker.features.base import Feature, Handlers
from busrun.worker.states import Applied, Ending
from busrun.worker.tuning import Rate
from busrun.worker.worker import Worker


class EvaluatorChanges(Feature):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._keys: set[str] = set()
        self._params: dict[str, Any] = {}

    def open(self) -> None:
        if self._worker.link:
            is_fresh = self._worker.options.resume == "never"
            self._worker.ranks.together("the start", self._forget if is_fresh else self._restore)

    def handlers(self) -> Handlers:
        return {commands.Set: self._set}

    def finish_saving_end(self, ending: Ending) -> None:
        if self._worker.link and ending.state != "preempted":
            self._forget()

    def lend_buffers(self) -> Staging:
        return Staging()

    def take_back(self, buffers: Staging) -> None:
        pass

    def keep_state(self, keys: list[str], params: list[str]) -> None:
        if self._worker.registry.is_sharded():
            raise BusrunError("an evaluator cannot keep changes to a sharded model")
        values = {key: each for key, each in self._worker.tuning.params.items() if key in params}
        self._worker.ranks.together("a change", lambda: self._keep(keys, values, {}))

    def _set(self, _command: QueuedCommand, given: commands.Set) -> Applied:
        ranks, tuning = self._worker.ranks, self._worker.tuning
        params, rates = ranks.together("set", lambda: tuning.plan(given.values))
        numbers = {key: each for key, each in params.items() if key in tuning.numbers.names}
        ranks.together("set", lambda: self._keep((), tuning.converted(params) | numbers, rates))
        tuning.apply(params, rates)
        return Applied()

    def _keep(self, keys: Iterable[str], params: Mapping[str, Any], rates: Mapping[str, Rate]) -> None:
        """These keys of `state` as they are now, and these values."""
        all_keys, all_params, staging = self._keys.union(keys), {**self._params, **params}, Staging()
        pieces = {key: piece for key, piece in self._worker.registry.pieces.items() if key in all_keys}
        content = {
            "format": FORMAT,
            "state": {key: {"kind": piece.kind, "saved": piece.capture(staging)} for key, piece in pieces.items()},
            "params": freeze(all_params, "params", staging.copy_with_device),
            "rates": {**self._worker.tuning.rates, **rates},
        }
        torch.save(content, buffer := io.BytesIO())
        try:
            self._worker.options.prepare_checkpoint_directory().mkdir(parents=True, exist_ok=True)
            write_atomically(self._path(), buffer.getvalue())
        except OSError as error:
            raise CannotWrite(f"cannot write {self._path()}: {error.strerror}") from error
        self._keys, self._params = all_keys, all_params

    def _restore(self) -> None:
        worker, path = self._worker, self._path()
        try:
            stored = read_patiently(path, Path.read_bytes)
        except MISSING:
            return
        try:
            content = torch.load(io.BytesIO(stored), map_location="cpu", weights_only=True)
        except Exception:
            # Damage can show as any error of the archive's reader or the unpickler.
            raise BusrunError(
                f"{path} is damaged, and had what commands changed. Delete it to go on without."
            ) from None
        check_format(path, content["format"])
        if misfits := worker.registry.misfits(content["state"]):
            raise BusrunError(
                f"what commands have changed no longer fits ({'; '.join(misfits)}). Undo that, or {START_OVER}."
            )
        worker.registry.restore(content["state"])
        self._keys = set(content["state"])
        tuning = worker.tuning
        known = {*tuning.params, *tuning.numbers.names}
        self._params = {key: each for key, each in thaw(content["params"]).items() if key in known}
        tuning.params.update({key: each for key, each in self._params.items() if key in tuning.params})
        numbers = {key: each for key, each in self._params.items() if key not in tuning.params}
        tuning.apply(numbers, content.get("rates", {}))
        if worker.ranks.leads:
            say(f"continuing with what commands had changed: {listing([*self._keys, *self._params, *tuning.rates])}.")

    def _forget(self) -> None:
        with contextlib.suppress(OSError):
            self._path().unlink()

    def _path(self) -> Path:
        directory = self._worker.options.checkpoint_directory()
        assert directory
        return directory / f"changes-{self._worker.ranks.rank}.pt"
