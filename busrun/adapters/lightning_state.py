"""Where a Lightning job's state is: what found state goes into, and what it cannot make and so is saved by hand."""

import builtins
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from busrun.adapters.framework import by_class, folder_of_fork
from busrun.found.borders import Borders
from busrun.notices import warn
from busrun.protocol.names import listing

_RESTART = ("_restarting", "_loaded_from_state_dict", "_resuming_from_checkpoint", "_restart_stage")
BORDERS = Borders(
    packages=("lightning", "pytorch_lightning", "lightning_fabric"),
    apart=("Accelerator", "Logger", "Profiler", "ProgressBar", "ThroughputMonitor", "Timer", "_ResultCollection"),
    only={
        "Trainer": (
            *("fit_loop", "_logger_connector", "should_stop", "accumulate_grad_batches", "gradient_clip_val"),
            *("limit_train_batches", "limit_val_batches", "val_check_interval", "check_val_every_n_epoch"),
        ),
        "Strategy": ("_optimizers", "lr_scheduler_configs"),
        "Precision": ("scaler",),
        "_LoggerConnector": ("_callback_metrics", "_logged_metrics", "_first_loop_iter", "_current_fx"),
        "_FitLoop": ("epoch_progress", "epoch_loop", "_last_train_dl_reload_epoch", *_RESTART),
        "_TrainingEpochLoop": (
            *("batch_progress", "scheduler_progress", "automatic_optimization", "manual_optimization", "val_loop"),
            *("_batches_that_stepped", "_skip_next_val", *_RESTART),
        ),
        "_AutomaticOptimization": ("optim_progress", "_skip_backward"),
        "_ManualOptimization": ("optim_step_progress",),
        "_EvaluationLoop": ("batch_progress", "_has_run", *_RESTART),
        "ModelCheckpoint": (),
    },
    without={
        "LightningModule": ("_trainer", "_metric_attributes", "_current_fx_name", "_param_requires_grad_state"),
        "_DataFetcher": ("_start_profiler", "_stop_profiler"),
    },
)
# Its own `load_state_dict` drops them if its folder is another, as it is for each start with a logger.
_OF_MODEL_CHECKPOINT = (
    *("best_model_score", "current_score", "kth_value", "best_k_models", "best_model_path", "kth_best_model_path"),
    *("last_model_path", "_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation"),
)
_OF_A_RESULT = ("value", "cumulated_batch_size", "_forward_cache", "_computed", "_update_count")
_OF_ITS_LOG_CALL = (
    *("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph"),
    *("add_dataloader_idx", "dataloader_idx", "metric_attribute"),
)


def principals(trainer: Any) -> dict[str, Any]:
    schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
    optimizers = _numbered("optimizer", trainer.optimizers)
    return {"model": trainer.lightning_module, **optimizers, **_numbered("scheduler", schedulers)}


def roots(trainer: Any) -> dict[str, Any]:
    package = type(trainer.fit_loop).__module__.partition(".loops.")[0]
    modes, types = (sys.modules[f"{package}.utilities.{each}"] for each in ("combined_loader", "types"))
    return {
        "model": trainer.lightning_module,
        **_numbered("optimizer", trainer.optimizers),
        "hparams": trainer.lightning_module.hparams,
        "datamodule": trainer.datamodule,
        **by_class(trainer.callbacks),
        "trainer": trainer,
        "trainer.strategy": trainer.strategy,
        "trainer.precision_plugin": trainer.precision_plugin,
        "the classes that it may make": (modes._MaxSizeCycle, modes._MaxSize, modes._MinSize, types.LRSchedulerConfig),
    }


def loaders(trainer: Any) -> dict[str, Any]:
    """Between two passes too they have state: a generator, a sampler, or workers that persist."""
    validation = trainer.fit_loop.epoch_loop.val_loop
    made = validation._combined_loader
    return {
        "train_dataloader": tuple(trainer.fit_loop._combined_loader.flattened),
        "val_dataloaders": tuple(made.flattened) if made is not None else validation._data_source.instance,
    }


def capture(trainer: Any) -> dict[str, Any]:
    results = {key: each for key, each in trainer.fit_loop.epoch_loop._results.items() if not each.has_reset}
    if grouped := [each.meta.name for each in results.values() if each.meta.on_epoch and each.meta.sync.group]:
        warn(f"a resume in mid-epoch is not exact for the mean of {listing(grouped)}, which has a sync_dist_group.")
    return {
        "results": {key: _result(each) for key, each in results.items() if each.meta.sync.group is None},
        "best": {
            name: {key: getattr(each, key) for key in _OF_MODEL_CHECKPOINT}
            for name, each in _callbacks(trainer, "ModelCheckpoint").items()
        },
        "timers": {name: each.state_dict() for name, each in _callbacks(trainer, "Timer").items()},
    }


def restore(trainer: Any, saved: Mapping[str, Any], is_first: bool) -> None:
    results = trainer.fit_loop.epoch_loop._results
    results.clear()
    results.update({key: _made_result(trainer, each) for key, each in saved["results"].items()})
    for name, each in _callbacks(trainer, "ModelCheckpoint").items():
        vars(each).update(saved["best"].get(name, {}))
    # Time that was spent on discarded steps is spent.
    for name, each in _callbacks(trainer, "Timer").items() if is_first else ():
        each.load_state_dict(saved["timers"].get(name, {}))


def best_scores(trainer: Any) -> dict[str, Any]:
    callbacks = _callbacks(trainer, "ModelCheckpoint").items()
    return {f"{name}.best_model_score": each.best_model_score for name, each in callbacks}


def savers(trainer: Any) -> list[Any]:
    return list(_callbacks(trainer, "ModelCheckpoint").values())


def epoch_means(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Under the keys that had a step's value, and that Lightning has now given the epoch's as well."""
    stepped = (key for key in metrics if f"{key}_step" in metrics)
    return {key: metrics[key] for key in stepped if metrics.get(f"{key}_epoch") is metrics[key]}


def best_file(trainer: Any) -> list[Path]:
    """What `ckpt_path="best"` would load, if it is a local file."""
    callback = trainer.checkpoint_callback
    path = str(getattr(callback, "best_model_path", None) or "")
    return [Path(path)] if path and "://" not in path else []


def give_folders_of_its_own(trainer: Any, fork: str) -> None:
    """Or it would write over its source's best checkpoint, and delete it."""
    for each in savers(trainer):
        each.dirpath = folder_of_fork(str(each.dirpath), fork)


def point_into_own_folders(trainer: Any) -> None:
    """A fork's list of the best files is its source's, who may have written over them. Lightning chooses from it."""
    for each in savers(trainer):
        own = {path: str(Path(each.dirpath, Path(path).name)) for path in each.best_k_models if "://" not in path}
        each.best_k_models = {own.get(path, path): score for path, score in each.best_k_models.items()}
        each.kth_best_model_path = own.get(each.kth_best_model_path, each.kth_best_model_path)


def close_epoch(fit_loop: Any) -> None:
    """Count the epoch that is under way as not begun."""
    for tracker in (fit_loop.epoch_progress.current, fit_loop.epoch_progress.total):
        tracker.ready = tracker.started = tracker.completed = tracker.processed


def _result(result: Any) -> dict[str, Any]:
    """What `self.log` has summed up in this epoch. A metric of torchmetrics' is the module's, and is found there."""
    meta = result.meta
    return {
        "call": {name: getattr(meta, name) for name in _OF_ITS_LOG_CALL},
        "reduction": [meta.reduce_fx.__name__, meta.reduce_fx in (sum, max, min)],
        "sync": {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only},
        "is_tensor": result.is_tensor,
        "values": {name: vars(result)[name] for name in _OF_A_RESULT[not result.is_tensor :] if name in vars(result)},
    }


def _made_result(trainer: Any, saved: Mapping[str, Any]) -> Any:
    classes = sys.modules[type(trainer.fit_loop.epoch_loop._results).__module__]
    name, is_builtin = saved["reduction"]
    reductions = {
        each: getattr(builtins if is_builtin else torch, each, None) for each in ("mean", "sum", "max", "min")
    }
    meta = classes._Metadata(**saved["call"], reduce_fx=reductions[name])
    meta.sync = classes._Sync(fn=trainer.strategy.reduce, **saved["sync"])
    result = classes._ResultMetric(meta, saved["is_tensor"])
    if not saved["is_tensor"]:
        result.value = trainer.lightning_module.get_submodule(meta.metric_attribute)
    vars(result).update({key: each for key, each in saved["values"].items() if key in _OF_A_RESULT})
    return result


def _callbacks(trainer: Any, base: str) -> dict[str, Any]:
    named = by_class(trainer.callbacks).items()
    return {name: each for name, each in named if any(_is_lightnings(kind, base) for kind in type(each).__mro__)}


def _is_lightnings(kind: type, name: str) -> bool:
    return kind.__name__ == name and kind.__module__.partition(".")[0] in BORDERS.packages


def _numbered(key: str, values: Iterable[Any]) -> dict[str, Any]:
    listed = list(values)
    return {key: listed[0]} if len(listed) == 1 else {f"{key}{index}": each for index, each in enumerate(listed)}


def updates_in(epoch_loop: Any) -> int:
    """It moves when `global_step` does, which takes six calls to read."""
    automatic: int = epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed
    manual: int = epoch_loop.manual_optimization.optim_step_progress.total.completed
    return automatic + manual
