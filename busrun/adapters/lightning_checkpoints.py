"""Lightning's own checkpoint, which lies inside busrun's."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from busrun.adapters.lightning_loading import WAY_OUT, Loader
from busrun.adapters.loader import ResumableLoader
from busrun.adapters.native import Framework
from busrun.checkpoint.files import PARTIAL, CannotWrite, Checkpoint, Enclose
from busrun.notices import warn
from busrun.protocol.errors import BusrunError

FILE = "lightning.ckpt"
_REGISTERED = ("state_dict", "optimizer_states", "lr_schedulers", "loops", "hyper_parameters")


class LightningFiles(Framework):
    """Also a piece of state, for what Lightning leaves out: other ranks' data, watched metrics and what is trained."""

    def __init__(self, trainer: Any, directory: Path | None, given: tuple[Path, int] | None) -> None:
        """`given` is the script's own `ckpt_path`, and its step."""
        super().__init__()
        self.fetched_batch: int | None = None
        """The number of a batch that Lightning has fetched, and has not trained on."""
        self.loader_state: Mapping[str, Any] | None = None
        self.metrics: Mapping[str, Any] = {}
        self.reopens_epoch = False
        """Whether the restored checkpoint's epoch has had its opening hooks already, and gets them again."""
        parameters = trainer.lightning_module.named_parameters()
        self._trained_at_start = {name: each.requires_grad for name, each in parameters}
        self._switched: Mapping[str, bool] = {}
        """Only what the run has frozen or unfrozen, so that a script which continues it can unfreeze more."""
        self._groups: list[list[list[str | None]]] = []
        self._trainer, self._directory, self._given = trainer, directory, given
        self._loader = Loader(trainer) if directory else None

    def state_dict(self) -> dict[str, Any]:
        loader = self._trainer.train_dataloader
        position = loader.state_at(self.fetched_batch) if isinstance(loader, ResumableLoader) else None
        names = {each: name for name, each in self._trainer.lightning_module.named_parameters()}
        return {
            "loader": position,
            "metrics": dict(self._trainer.callback_metrics),
            "reopens_epoch": self.fetched_batch is not None,
            "switched": {
                name: each.requires_grad
                for each, name in names.items()
                if each.requires_grad != self._trained_at_start.get(name)
            },
            "groups": [
                [[names.get(each) for each in group["params"]] for group in optimizer.param_groups]
                for optimizer in self._trainer.optimizers
            ],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader_state, self.metrics = state["loader"], state["metrics"]
        self.reopens_epoch, self._switched, self._groups = state["reopens_epoch"], state["switched"], state["groups"]

    def unfreeze_as_saved(self) -> None:
        """The hooks that unfroze layers in earlier epochs, and gave them to an optimizer, do not run again."""
        parameters = dict(self._trainer.lightning_module.named_parameters())
        for name, each in parameters.items():
            each.requires_grad_(self._switched.get(name, each.requires_grad))
        for optimizer, groups in zip(self._trainer.optimizers, self._groups, strict=False):
            for names in groups[len(optimizer.param_groups) :]:
                optimizer.add_param_group({"params": [parameters[name] for name in names if name in parameters]})

    def choose(self, head: Checkpoint | None, at_or_before: Callable[[int], Checkpoint | None]) -> Checkpoint | None:
        if not (head and self._given) or self._given[0].resolve() == self.resumes_from(head).resolve():
            return head
        warn(
            f"fit() was given ckpt_path={str(self._given[0])!r}, and continues from that, not from this run's newest "
            f"checkpoint, which is of step {head.step}. For that one, leave ckpt_path out."
        )
        return at_or_before(self._given[1])

    def native_state(self) -> dict[str, Any]:
        checkpoint = self._trainer._checkpoint_connector.dump_checkpoint()
        return {key: each for key, each in checkpoint.items() if key not in _REGISTERED}

    def restore_native(self, state: dict[str, Any]) -> None:
        module = self._trainer.lightning_module
        _restore_hooked(self._trainer, module, {**self._trainer._checkpoint_connector.dump_checkpoint(), **state})

    def resumes_from(self, checkpoint: Checkpoint) -> Path:
        assert checkpoint.path
        return checkpoint.path / FILE

    def load(self, checkpoint: Checkpoint) -> Any:
        assert self._loader
        return self._loader.load(self.resumes_from(checkpoint))

    def save_natively(self, is_complete: bool) -> tuple[Enclose | None, Callable[[Path], Path]]:
        assert self._directory
        saved = self._directory / f"{PARTIAL}lightning" / FILE
        try:
            self._trainer.save_checkpoint(saved, weights_only=False)
        except OSError as error:
            shutil.rmtree(saved.parent, ignore_errors=True)
            raise CannotWrite(f"cannot write a checkpoint in {self._directory}: {error.strerror}") from error
        self._check_can_load(saved)

        def enclose(checkpoint: Path) -> list[Path]:
            # A strategy that shards its state writes a directory.
            moved = saved.rename(checkpoint / FILE)
            saved.parent.rmdir()
            return [each for each in (moved, *moved.rglob("*")) if each.is_file()]

        return enclose, lambda checkpoint: checkpoint / FILE

    def _check_can_load(self, saved: Path) -> None:
        assert self._loader
        trainer = self._trainer
        problem = self._loader.why_refused(saved) if trainer.is_global_zero else None
        # Later, a refusal would lose steps, while the checkpoint opens once the script allows the value.
        if trainer.global_step == 0 and (problem := trainer.strategy.broadcast(problem)):
            shutil.rmtree(saved.parent, ignore_errors=True)
            raise BusrunError(f"Lightning's checkpoint could not be opened again safely: it {problem}. {WAY_OUT}.")
        if problem:
            warn(f"a restart will refuse Lightning's checkpoint as the script stands: it {problem}. {WAY_OUT}.")

    def take_back_fetched_batch(self, checkpoint: dict[str, Any]) -> None:
        if self.fetched_batch is None or "loops" not in checkpoint:
            return
        loop = checkpoint["loops"]["fit_loop"]
        batches = loop["epoch_loop.batch_progress"]
        batches["total"]["ready"] -= 1
        batches["current"]["ready"] -= 1
        batches["is_last_batch"] = False
        # So Lightning calls on_train_epoch_start again. What that sets up is in no checkpoint.
        loop["epoch_progress"]["total"]["started"] -= 1
        if isinstance(loader := self._trainer.train_dataloader, ResumableLoader):
            loop["state_dict"]["combined_loader"] = [loader.state_at(self.fetched_batch)]


def has_picked_slurm_checkpoint(trainer: Any) -> bool:
    """Under Slurm, Lightning writes `hpc_ckpt_N.ckpt` on SIGUSR1, and later takes the last one for `ckpt_path`."""
    return bool(trainer.ckpt_path) and str(trainer.ckpt_path) == trainer._checkpoint_connector._hpc_resume_path


def drop_loaded_checkpoint(trainer: Any) -> None:
    """Lightning would restore its loops and optimizers from it after `on_fit_start`."""
    trainer._checkpoint_connector._loaded_checkpoint = {}


def restore_natively(trainer: Any, module: Any, checkpoint: dict[str, Any], is_repeat: bool = False) -> None:
    """What `fit(ckpt_path=)` does, which a callback comes too late to ask for. A repeat leaves the loops alone."""
    _restore_hooked(trainer, module, checkpoint)
    if not is_repeat:
        trainer.fit_loop.load_state_dict(checkpoint["loops"]["fit_loop"])
    if trainer.strategy.lightning_restore_optimizer:
        trainer.strategy.load_optimizer_state_dict(checkpoint)
    # A callback may add a scheduler later, as StochasticWeightAveraging does.
    for config, saved in zip(trainer.lr_scheduler_configs, checkpoint["lr_schedulers"], strict=False):
        config.scheduler.load_state_dict(saved)


def _restore_hooked(trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
    """The module, and all that its hooks and the callbacks have saved."""
    module.on_load_checkpoint(checkpoint)
    trainer.strategy.load_model_state_dict(checkpoint, strict=module.strict_loading)
    for part in (trainer.datamodule, trainer.precision_plugin):
        if (key := type(part).__qualname__) in checkpoint:
            part.load_state_dict(checkpoint[key])
    trainer.precision_plugin.on_load_checkpoint(checkpoint)
    for callback in trainer.callbacks:
        callback.on_load_checkpoint(trainer, module, checkpoint)
        if saved := checkpoint["callbacks"].get(callback.state_key):
            callback.load_state_dict(saved)
