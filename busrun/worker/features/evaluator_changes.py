"""What commands have changed in an evaluator. It has no checkpoints, so that waits in a file until it has finished."""

import contextlib
import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from busrun.files import MISSING, read_patiently, write_atomically
from busrun.notices import say
from busrun.protocol import arguments as orders
from busrun.protocol.errors import START_OVER, BusrunError
from busrun.protocol.names import listing
from busrun.state.checkpoint import CannotWrite
from busrun.state.manifest import FORMAT, check_format
from busrun.state.plain import freeze, thaw
from busrun.state.staging import Staging
from busrun.worker.features.base import Feature, Handlers
from busrun.worker.member import Member
from busrun.worker.orders import Task
from busrun.worker.states import Applied, Ending


class EvaluatorChanges(Feature):
    def __init__(self, member: Member) -> None:
        self._member = member
        self._keys: set[str] = set()
        self._params: dict[str, Any] = {}

    def open(self) -> None:
        if self._member.link:
            is_fresh = self._member.options.resume == "never"
            self._member.crew.together("the start", self._forget if is_fresh else self._restore)

    def handlers(self) -> Handlers:
        return {orders.Set: self._set}

    def finish_saving_end(self, ending: Ending) -> None:
        if self._member.link and ending.state != "preempted":
            self._forget()

    def lend_buffers(self) -> Staging:
        return Staging()

    def take_back(self, buffers: Staging) -> None:
        pass

    def keep_state(self, keys: list[str], params: list[str]) -> None:
        if self._member.registry.is_sharded():
            raise BusrunError("an evaluator cannot keep changes to a sharded model")
        values = {key: each for key, each in self._member.tuning.params.items() if key in params}
        self._member.crew.together("a change", lambda: self._keep(keys, values))

    def _set(self, _task: Task, command: orders.Set) -> Applied:
        crew, tuning = self._member.crew, self._member.tuning
        params, rates = crew.together("set", lambda: tuning.plan(command.values))
        crew.together("set", lambda: self._keep((), tuning.converted(params)))
        tuning.apply(params, rates)
        return Applied()

    def _keep(self, keys: Iterable[str], params: Mapping[str, Any]) -> None:
        """These keys of `state` as they are now, and these values."""
        all_keys, all_params, staging = self._keys.union(keys), {**self._params, **params}, Staging()
        pieces = {key: piece for key, piece in self._member.registry.pieces.items() if key in all_keys}
        content = {
            "format": FORMAT,
            "state": {key: {"kind": piece.kind, "saved": piece.capture(staging)} for key, piece in pieces.items()},
            "params": freeze(all_params, "params", staging.copy_with_device),
        }
        torch.save(content, buffer := io.BytesIO())
        try:
            self._member.options.prepare_checkpoint_directory().mkdir(parents=True, exist_ok=True)
            write_atomically(self._path(), buffer.getvalue())
        except OSError as error:
            raise CannotWrite(f"cannot write {self._path()}: {error.strerror}") from error
        self._keys, self._params = all_keys, all_params

    def _restore(self) -> None:
        member, path = self._member, self._path()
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
        if misfits := member.registry.misfits(content["state"]):
            raise BusrunError(
                f"what commands have changed no longer fits ({'; '.join(misfits)}). Undo that, or {START_OVER}."
            )
        member.registry.restore(content["state"])
        self._keys = set(content["state"])
        self._params = {key: each for key, each in thaw(content["params"]).items() if key in member.tuning.params}
        member.tuning.params.update(self._params)
        if member.crew.leads:
            say(f"continuing with what commands had changed: {listing([*self._keys, *self._params])}.")

    def _forget(self) -> None:
        with contextlib.suppress(OSError):
            self._path().unlink()

    def _path(self) -> Path:
        directory = self._member.options.checkpoint_directory()
        assert directory
        return directory / f"changes-{self._member.crew.rank}.pt"
