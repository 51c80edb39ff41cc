"""The Trainer's own checkpoints, which stay in its `output_dir`. Each of busrun's names the one that it goes with."""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.distributed import is_initialized

from busrun.adapters.native import Framework
from busrun.checkpoint.files import CannotWrite, Checkpoint, Enclose, read_checkpoint
from busrun.checkpoint.manifest import Damaged, entries_in
from busrun.files import sync
from busrun.notices import warn
from busrun.protocol.errors import START_OVER, BusrunError
from busrun.state.plain import thaw
from busrun.state.registry import NATIVE, Registry
from busrun.torch_compat.objects import version_of
from busrun.worker.loop.driver import FRAMEWORK, SaveFirst
from busrun.worker.options import Options

_SMALL_FILES_BYTES = 256 * 1024


def newest_checkpoint(directory: Path) -> str | None:
    for entry in reversed(entries_in(directory)):
        with contextlib.suppress(Damaged):
            saved = _saved_in(read_checkpoint(entry.path))
            if saved["path"] is None:
                return None
            # The first is right for a project that was moved or copied as a whole.
            places = (os.path.normpath(directory / saved.get("relative_path", saved["path"])), saved["path"])
            if found := next((str(each) for each in places if Path(each).is_dir()), None):
                return found
    return None


class TransformersFiles(Framework):
    """Also a piece of state, by which busrun's checkpoint names the Trainer's."""

    # The Trainer prunes its own checkpoints, by a rule that a callback has no say in.
    lacks = Framework.lacks | {"pin", "unpin"}
    registry: Registry

    def __init__(self, args: Any, state: Any, options: Options, model: nn.Module, scheduler: Any) -> None:
        super().__init__()
        self.can_save = False
        """Whether the Trainer would save if it were asked now."""
        self._state, self._options, self._model = state, options, model
        self._folder = Path(args.output_dir).absolute()
        self._path: str | None = None
        self._step = 0
        self._asked_for: list[str] = []
        """Those that busrun has had written, and so may delete."""
        self._is_current = False
        self._versions: list[int] | None = None
        self._scheduler = scheduler
        self._has_own_optimizer = self._has_own_scheduler = False
        """Whether a command has changed them since the Trainer last saved."""

    def state_dict(self) -> dict[str, Any]:
        saved = {"path": self._path, "step": self._step, "asked_for": list(self._asked_for)}
        saved |= {"scheduler": self.native_state()} if self._has_own_scheduler else {}
        directory = self._options.checkpoint_directory()
        return saved | ({"relative_path": os.path.relpath(self._path, directory)} if self._path and directory else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._path, self._step, self._asked_for = state["path"], state["step"], state["asked_for"]
        if "scheduler" in state and self._step == self._state.global_step:
            self._has_own_scheduler = True
            self.restore_native(state["scheduler"])
        # Those in another folder are the original's, if this run is a copy.
        self._asked_for = [each for each in self._asked_for if Path(each).parent == self._folder]
        if self._state.global_step and (self._step != self._state.global_step or self._native_path().is_dir()):
            self._path, self._step = str(self._native_path()), self._state.global_step

    def choose(self, head: Checkpoint | None, at_or_before: Callable[[int], Checkpoint | None]) -> Checkpoint | None:
        step = self._state.global_step
        if head is None or head.step == step:
            return head
        has_ended = head.outcome == "terminated" or self._state.max_steps <= head.position["limit"]
        if head.outcome and has_ended and self._options.resume == "auto" and _holds(head, "model"):
            return head
        saved = _saved_in(head)
        if saved["path"] and not step:
            raise BusrunError(
                f"this run has a checkpoint at step {saved['step']}, and the Trainer begins at step 0. Continue it "
                f"with trainer.train(resume_from_checkpoint=callback.checkpoint), or {START_OVER}."
                + ("" if Path(saved["path"]).is_dir() else f" That checkpoint, {saved['path']}, is missing.")
            )
        warn(f"the Trainer goes on from step {step}, though this run had reached step {head.step}.")
        return at_or_before(step)

    def resumes_from(self, checkpoint: Checkpoint) -> Path:
        assert checkpoint.path
        return Path(self._path or checkpoint.path)

    def note_start(self, restored: Checkpoint | None) -> None:
        # Weights that busrun's checkpoint has brought back are in none of the Trainer's.
        self._versions = None if restored and _holds(restored, "model") else self._weight_versions()
        self._has_own_optimizer = restored is not None and _holds(restored, "optimizer")
        self._is_current = True

    def note_changed(self, keys: list[str]) -> None:
        self._versions = None if "model" in keys else self._versions
        self._has_own_optimizer |= "optimizer" in keys
        self._has_own_scheduler |= FRAMEWORK in keys

    def native_state(self) -> Any:
        return self._scheduler and self._scheduler.state_dict()

    def verified_state(self) -> dict[str, Any]:
        return {"trainer.lr_scheduler": self.native_state(), "trainer.state.best_metric": self._state.best_metric}

    def restore_native(self, state: Any) -> None:
        self._scheduler.load_state_dict(dict(state))

    def note_change(self) -> None:
        self.can_save, self._is_current = True, False

    def note_saved(self, was_asked_for: bool) -> None:
        self._path, self._step = str(self._native_path()), self._state.global_step
        self._asked_for = [each for each in self._asked_for if each != self._path] + [self._path] * was_asked_for
        self._is_current, self._versions = True, self._weight_versions()
        self._has_own_optimizer = self._has_own_scheduler = False

    def save_natively(self, is_complete: bool) -> tuple[Enclose | None, Callable[[Path], Path]]:
        if self.can_save and not self._is_current:
            self._check_room()
            raise SaveFirst
        # The Trainer saves once at a step, and not before the first or after the last. So weights that were loaded
        # since, and the final ones, go into busrun's checkpoint.
        is_in_native = self._is_current and self._versions == self._weight_versions() and not is_complete
        is_native = {"model": is_in_native, "optimizer": not self._has_own_optimizer}
        self.registry.saved_natively = {key for key, each in is_native.items() if each}
        native = self._path

        def flush(_checkpoint: Path) -> list[Path]:
            for each in (*Path(native).rglob("*"), Path(native), self._folder) if native and is_in_native else ():
                sync(each)
            return []

        return flush, lambda checkpoint: Path(native or checkpoint)

    def note_written(self) -> None:
        best, keep = self._state.best_model_checkpoint, self._options.settings.keep
        for path in self._asked_for[:-keep]:
            if not (best and Path(best).resolve() == Path(path).resolve()):
                shutil.rmtree(path, ignore_errors=True)
                self._asked_for.remove(path)

    def _check_room(self) -> None:
        """A save of the Trainer's that fails ends the job. Several ranks could see the disk differently."""
        states = (each for piece in self.registry.optimizers.values() for each in piece.value.state.values())
        tensors = [*self._model.state_dict().values(), *(value for each in states for value in each.values())]
        needed = sum(each.nbytes for each in tensors if isinstance(each, Tensor)) + _SMALL_FILES_BYTES
        if not is_initialized() and self._folder.is_dir() and shutil.disk_usage(self._folder).free < needed:
            raise CannotWrite(f"cannot write a checkpoint in {self._folder}: {os.strerror(errno.ENOSPC)}")

    def _native_path(self) -> Path:
        return self._folder / f"checkpoint-{self._state.global_step}"

    def _weight_versions(self) -> list[int]:
        return [version_of(each) for each in (*self._model.parameters(), *self._model.buffers())]


def _saved_in(checkpoint: Checkpoint) -> dict[str, Any]:
    piece = checkpoint.content["state"].get("transformers")
    if piece is None:
        raise BusrunError(f"{checkpoint.path} is not of a Transformers Trainer. Take another name, or {START_OVER}.")
    saved: dict[str, Any] = thaw(piece["saved"])
    return saved


def _holds(checkpoint: Checkpoint, key: str) -> bool:
    return bool(checkpoint.content["state"][key]["kind"] != NATIVE)
