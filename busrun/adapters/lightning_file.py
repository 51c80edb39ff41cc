"""Lightning's own checkpoint, which lies inside busrun's for `load_from_checkpoint` and `ckpt_path`."""

import itertools
import pickle
from pathlib import Path
from typing import Any

import torch
from lightning_utilities import apply_to_collection

from busrun.adapters.lightning_loading import WAY_OUT, Loader, has_own
from busrun.checkpoint.files import Checkpoint, Enclose
from busrun.notices import warn
from busrun.state.modules import without_frozen_base
from busrun.state.randomness import randomness_kept
from busrun.state.staging import Staging
from busrun.state.unpickling import Refused
from busrun.torch_compat.objects import copy_module_versions

FILE = "lightning.ckpt"


class LightningFile:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loader = trainer, Loader(trainer)

    def stage(self, staging: Staging) -> Enclose | None:
        """On all ranks, since the job's hooks may have collectives. Its tensors are those that busrun has copied."""
        trainer, numbers = self._trainer, itertools.count()
        with randomness_kept():
            content = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        if not trainer.is_global_zero:
            return None
        if "state_dict" in content:
            content["state_dict"] = without_frozen_base(trainer.lightning_module, content["state_dict"])

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            staged = staging.copy(tensor, f"lightning/{next(numbers)}")
            return staged if isinstance(staged, torch.Tensor) else tensor.detach().clone()

        staged = {
            key: apply_to_collection(each, torch.Tensor, copy, allow_frozen=True) for key, each in content.items()
        }
        copy_module_versions(content.get("state_dict"), staged.get("state_dict"))

        def write(checkpoint: Path) -> list[Path]:
            try:
                with (checkpoint / FILE).open("wb") as file:
                    torch.save(staged, file)
            except (pickle.PickleError, AttributeError, TypeError) as error:
                (checkpoint / FILE).unlink()
                warn(f"the checkpoints have no {FILE}, since that cannot be pickled: {error}. A restart needs none.")
                return []
            return [checkpoint / FILE]

        return write

    def load(self, checkpoint: Checkpoint) -> Any:
        assert checkpoint.path
        return self._loader.load(checkpoint.path / FILE)

    def call_load_hooks(self, checkpoint: Checkpoint) -> None:
        """The job's own may know of state that cannot be found."""
        trainer, module = self._trainer, self._trainer.lightning_module
        callbacks = [each for each in trainer.callbacks if has_own(each, "on_load_checkpoint")]
        is_wanted = callbacks or has_own(module, "on_load_checkpoint")
        if not (is_wanted and checkpoint.path and (checkpoint.path / FILE).is_file()):
            return
        try:
            content = self._loader.load_own(checkpoint.path / FILE)
        except Refused as error:
            warn(f"a resume may not be exact: on_load_checkpoint is not called, since {FILE} {error}. {WAY_OUT}.")
            return
        module.on_load_checkpoint(content)
        for callback in callbacks:
            callback.on_load_checkpoint(trainer, module, content)
