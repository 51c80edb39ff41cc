"""Continuing a framework's job from a checkpoint of the first release, which has no found state.

Lightning and Transformers had saved their own state there, and Ignite's position was saved by hand.
"""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from busrun.adapters import lightning_state
from busrun.adapters.framework import Upgrade
from busrun.adapters.loader import ResumableLoader
from busrun.adapters.training import Training
from busrun.checkpoint.files import Checkpoint
from busrun.data import replayed
from busrun.data.survey import private_generators
from busrun.protocol.errors import START_OVER, BusrunError
from busrun.state.randomness import GLOBAL_GENERATORS, Generators


def ignite(
    engine: Any, training: Training, begin_pass: Callable[[], None], checkpoint: Checkpoint, saved: Mapping[str, Any]
) -> Upgrade:
    state, position = engine.state, checkpoint.position
    vars(state).update(saved["values"], iteration=saved["iteration"], epoch=position["epoch"])
    state.epoch_length = state.epoch_length or saved["epoch_length"]

    def finish() -> None:
        loader, under_way = state.dataloader, saved["pass"]
        vars(state).update(saved["values"])
        # That one finds its own place.
        if type(engine).__name__ == "DeterministicEngine":
            engine._setup_engine()
        elif saved["loader"]:
            loader.load_state_dict(saved["loader"])
            begin_pass()
        elif under_way:
            private = private_generators({"loader": loader})
            generators, sampler = Generators(GLOBAL_GENERATORS | private), getattr(loader, "sampler", None)
            generators.restore(under_way["random"])
            if under_way["epoch"] is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(under_way["epoch"])  # type: ignore[union-attr]
            begin_pass()
            generators.restore(under_way.get("random_at_first", {}))
            replayed.replay(training.passes, under_way["batches"], done=0)
            Generators(private).restore(saved["private"])
        elif position["batch"]:
            begin_pass()

    return Upgrade(position["batch"] > 0, finish)


def lightning(
    trainer: Any,
    load: Callable[[], Any],
    begin_pass: Callable[[], None],
    checkpoint: Checkpoint,
    saved: Mapping[str, Any],
) -> Upgrade:
    loop, is_mid_epoch = trainer.fit_loop, saved["reopens_epoch"] or checkpoint.position["batch"] > 0

    def restore() -> None:
        _unfreeze_as_saved(trainer, saved)
        _restore_as_lightning_does(trainer, load())
        # busrun finds the place in the epoch, so Lightning is not to.
        for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
            each.on_iteration_done()
        lightning_state.close_epoch(loop)
        trainer._logger_connector._callback_metrics.update(saved["metrics"])

    def finish() -> None:
        loaders = loop._combined_loader
        if is_mid_epoch:
            # What the epoch's opening hooks did to the saved state, they have now done twice.
            restore()
            loop.epoch_progress.increment_ready()
            loop.epoch_progress.increment_started()
            for tracker in (loop.epoch_loop.batch_progress.current, loop.epoch_loop.batch_progress.total):
                tracker.completed = tracker.ready
        states, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
        is_resumable = isinstance(loaders.flattened[0], ResumableLoader) and saved["loader"]
        loaders._load_state_dicts([saved["loader"]] if is_resumable else states)
        if is_mid_epoch:
            begin_pass()

    restore()
    return Upgrade(is_mid_epoch, finish)


def _unfreeze_as_saved(trainer: Any, saved: Mapping[str, Any]) -> None:
    """The hooks that unfroze layers in earlier epochs, and gave them to an optimizer, do not run again."""
    parameters = dict(trainer.lightning_module.named_parameters())
    for name, each in parameters.items():
        each.requires_grad_(saved["switched"].get(name, each.requires_grad))
    for optimizer, groups in zip(trainer.optimizers, saved["groups"], strict=False):
        for names in groups[len(optimizer.param_groups) :]:
            optimizer.add_param_group({"params": [parameters[name] for name in names if name in parameters]})


def _restore_as_lightning_does(trainer: Any, content: dict[str, Any]) -> None:
    connector = trainer._checkpoint_connector
    connector._loaded_checkpoint = content
    connector.restore_model()
    connector.restore_datamodule()
    connector.restore_callbacks()
    connector.restore_training_state()
    connector._loaded_checkpoint = {}


def transformers(trainer: Any, checkpoint: Checkpoint, saved: Mapping[str, Any]) -> str | None:
    """Loads the Trainer's checkpoint that goes with it, and returns that if it is of the same step."""
    assert checkpoint.path
    if path := saved["path"]:
        # The first is right for a project that was moved or copied as a whole.
        places = (os.path.normpath(checkpoint.path.parent / saved.get("relative_path", path)), path)
        path = next((each for each in places if Path(each).is_dir()), None)
        if path is None and not checkpoint.outcome:
            raise BusrunError(
                f"the checkpoint {checkpoint.path} needs the Trainer's {saved['path']}, which is missing. "
                f"Put that back, or {START_OVER}."
            )
    if path:
        max_steps, epochs = trainer.state.max_steps, trainer.state.num_train_epochs
        trainer._load_from_checkpoint(path)
        trainer._load_optimizer_and_scheduler(path)
        trainer._load_scaler(path)
        trainer.state = type(trainer.state).load_from_json(Path(path, "trainer_state.json"))
        trainer._load_callback_state()
        trainer.state.init_training_references(trainer, max_steps, epochs, None)
    if "scheduler" in saved:
        trainer.lr_scheduler.load_state_dict(dict(saved["scheduler"]))
    trainer.state.global_step = trainer._globalstep_last_logged = trainer._initial_global_step = checkpoint.step
    return str(path) if path and saved["step"] == checkpoint.step else None
