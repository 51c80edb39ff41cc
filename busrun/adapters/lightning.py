"""`Callback`, for a Lightning Trainer."""

import signal
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from busrun.adapters.extras import needs_extra
from busrun.adapters.hosted import Hosted
from busrun.adapters.lightning_checkpoints import (
    LightningFiles,
    drop_loaded_checkpoint,
    has_picked_slurm_checkpoint,
    restore_natively,
)
from busrun.adapters.loader import ResumableLoader
from busrun.adapters.native import NativeCallback
from busrun.gate import NEVER
from busrun.state.registry import Registry
from busrun.worker.own_bus import with_own_bus

with needs_extra("lightning", "lightning", "pytorch_lightning"):
    import lightning.pytorch
    import pytorch_lightning

__all__ = ["Callback"]


class Callback(NativeCallback, lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Puts `Trainer.fit` on a bus: `Trainer(callbacks=[Callback()])`.

    The safe point is the start of a step's first batch. Only there are the last step's validation, its epoch's end
    and the other callbacks all done, none of which Lightning would make up for after a restart.
    """

    # Lightning passes over these, which saves a few percent of a small step.
    on_before_zero_grad = on_before_backward = on_after_backward = on_before_optimizer_step = None  # type: ignore[assignment]

    _global_step: int

    def on_load_checkpoint(self, trainer: Any, _module: Any, checkpoint: dict[str, Any]) -> None:
        self._given_step = checkpoint.get("global_step", 0)

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        options, optimizers, configs = self._options(), trainer.optimizers, trainer.lr_scheduler_configs
        is_unasked = has_picked_slurm_checkpoint(trainer)
        given = (Path(trainer.ckpt_path), self._given_step) if trainer.ckpt_path and not is_unasked else None
        native = {"model": module, **_numbered("optimizer", optimizers)}
        native |= _numbered("scheduler", [each.scheduler for each in configs])
        options = with_own_bus(options, Registry(native), None)
        self._files = files = LightningFiles(trainer, options.checkpoint_directory(), given)
        self._sigterm_handler = signal.getsignal(signal.SIGTERM)
        hosted = self._host(Hosted(options, self._registry(native, {"lightning": files}), files))
        self._is_between_steps, self._has_arrived, self._has_begun_epoch = True, False, False
        checkpoint = hosted.loop.state.returning_to
        self._is_own = bool(
            checkpoint and (not given or given[0].resolve() == files.resumes_from(checkpoint).resolve())
        )
        if checkpoint and self._is_own:
            files.unfreeze_as_saved()
            if not given:
                drop_loaded_checkpoint(trainer)
                restore_natively(trainer, module, files.load(checkpoint))
        if (verify := hosted.session.verify) and verify.epoch_steps:
            _cut_epochs(trainer, verify.epoch_steps * trainer.accumulate_grad_batches)
        epochs = NEVER if trainer.max_epochs in (None, -1) else trainer.max_epochs
        hosted.begin(*(("steps", trainer.max_steps) if trainer.max_steps >= 0 else ("epochs", epochs)))
        # Lightning is about to note the handlers, and puts those back when it ends.
        hosted.session.signals.release()

    def on_train_start(self, trainer: Any, _module: Any) -> None:
        hosted = self._hosted
        if not hosted or hosted.has_left:
            return
        self._take_signals(hosted)
        # Lightning updates this table after each batch. Asking for it again would compute it a second time.
        self._metrics = trainer.callback_metrics
        loader, total = trainer.train_dataloader, trainer.estimated_stepping_batches
        hosted.progress.total_steps = int(total) if 0 <= total < NEVER else None
        # Such a loader's saved state would be past the batch that Lightning has just fetched.
        self._stops_at_batch_end = hasattr(loader, "state_dict") and not isinstance(loader, ResumableLoader)
        if isinstance(loader, ResumableLoader):
            if self._is_own and self._files.loader_state and not loader.is_in_use:
                loader.load_state_dict(self._files.loader_state)
        elif self._stops_at_batch_end:
            hosted.doubt("with a loader that has state of its own, Lightning skips a validation that was due.")
        else:
            hosted.doubt(
                "Lightning would begin this loader anew, and so repeat some batches of the epoch and miss others. "
                "Give it a single loader, wrapped in busrun.adapters.resumable()."
            )

    def on_train_epoch_start(self, trainer: Any, _module: Any) -> None:
        state = self._stop_if_ended(trainer).loop.state
        is_returning = self._is_own and state.returning_to is not None
        is_repeat = is_returning and self._files.reopens_epoch
        if is_returning:
            # Opening hooks that run again must draw what they drew the first time.
            state.restore("epoch" if is_repeat else "checkpoint")
        if not is_repeat:
            state.begin_epoch()
            self._has_begun_epoch = True
        loader = trainer.train_dataloader
        if isinstance(loader, ResumableLoader) and not loader.is_in_use and loader.epoch != trainer.current_epoch:
            loader.place_at(trainer.current_epoch)
        # The loader may now go through the epoch's earlier batches.
        self._stop_if_ended(trainer).session.signals.leave_at_once(is_returning)

    def on_train_batch_start(self, trainer: Any, _module: Any, batch: Any, batch_index: int) -> None:
        hosted = self._stop_if_ended(trainer)
        progress, is_first = hosted.progress, not self._has_arrived
        if is_first or batch_index == 0:
            length = trainer.num_training_batches
            progress.epoch, progress.epoch_length = trainer.current_epoch, length if isinstance(length, int) else None
        if is_first:
            self._arrive(trainer, hosted, batch_index)
        hosted.log_news(self._metrics if batch_index else trainer.callback_metrics)
        if self._is_between_steps and not self._stops_at_batch_end:
            self._files.fetched_batch = batch_index
            hosted.pass_safe_point(is_sync=is_first or batch_index == 0)
            self._files.fetched_batch = None
            self._stop_if_ended(trainer)
        hosted.loop.begin_step()
        if verify := hosted.session.verify:
            verify.note_batch(batch)

    def on_train_batch_end(self, trainer: Any, _module: Any, _outputs: Any, _batch: Any, batch_index: int) -> None:
        hosted = self._stop_if_ended(trainer)
        before, self._global_step = self._global_step, trainer.global_step
        self._is_between_steps = self._global_step != before
        hosted.progress.batch = batch_index
        hosted.loop.end_batch(self._is_between_steps)
        if self._is_between_steps and self._stops_at_batch_end:
            hosted.log_news(trainer.callback_metrics)
            hosted.pass_safe_point()
            self._stop_if_ended(trainer)

    def on_validation_start(self, trainer: Any, _module: Any) -> None:
        if self._hosted and self._has_arrived and not self._hosted.has_left:
            self._hosted.log_news(trainer.callback_metrics)

    def on_train_epoch_end(self, trainer: Any, _module: Any) -> None:
        hosted = self._stop_if_ended(trainer)
        if isinstance(loader := trainer.train_dataloader, ResumableLoader):
            loader.place_at(trainer.current_epoch + 1)
        hosted.loop.end_epoch(trainer.current_epoch + 1)
        if self._stops_at_batch_end:
            hosted.pass_safe_point(is_sync=True)

    def on_train_end(self, trainer: Any, _module: Any) -> None:
        if (hosted := self._hosted) and not hosted.has_left:
            hosted.session.signals.leave_at_once(False)
            hosted.loop.arrive(restore=False)
            hosted.log_news(trainer.callback_metrics)

    def on_save_checkpoint(self, _trainer: Any, _module: Any, checkpoint: dict[str, Any]) -> None:
        if self._hosted:
            self._files.take_back_fetched_batch(checkpoint)

    def on_fit_end(self, trainer: Any, _module: Any) -> None:
        # Only now are the weights final: callbacks that average them put those in place in on_train_end.
        if (hosted := self._hosted) and not hosted.has_left and not hosted.loop.state.returning_to:
            hosted.session.signals.install()
            if trainer.should_stop:
                hosted.loop.control.request_end("Lightning has stopped it early")
            hosted.pass_safe_point(is_sync=True)
        self._let_go(None)

    def on_exception(self, trainer: Any, _module: Any, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt) and trainer.state.fn == "fit":
            _exit_as_interrupted(trainer)
        self._let_go(exception)

    def _let_go(self, error: BaseException | None) -> None:
        try:
            super()._let_go(error)
        finally:
            vars(self).pop("_files", None)
            self._metrics = {}

    def _arrive(self, trainer: Any, hosted: Hosted, batch_index: int) -> None:
        self._has_arrived, state, step = True, hosted.loop.state, trainer.global_step
        if self._is_own and state.returning_to:
            if self._files.reopens_epoch:
                # What the epoch's opening hooks did to the saved state, they have now done twice.
                self._files.unfreeze_as_saved()
                saved = self._files.load(state.returning_to)
                restore_natively(trainer, trainer.lightning_module, saved, is_repeat=True)
            if not self._has_begun_epoch:
                state.restore()
            trainer.callback_metrics.update(self._files.metrics)
            # Logged while the records are still muted, so that they are no news afterwards.
            hosted.log_news(trainer.callback_metrics)
            # Lightning counts a step for each optimizer.
            step = hosted.progress.step
        hosted.loop.move_to(step, trainer.current_epoch, batch_index)
        # For as long as this is set, it steps no scheduler that watches a metric, which would be all of this epoch.
        trainer.fit_loop.restarting = False
        # Lightning leaves this one behind when it opens an epoch again, and its later checkpoints would be misread.
        epochs = trainer.fit_loop.epoch_progress.current
        epochs.ready = epochs.started
        self._global_step = trainer.global_step
        hosted.loop.arrive(restore=False)

    def _take_signals(self, hosted: Hosted) -> None:
        # Lightning's own handler for SIGTERM begins a collective, in which ranks that have ended would not join.
        if (
            "SIGTERM" in hosted.worker.options.settings.signals
            and threading.current_thread() is threading.main_thread()
        ):
            signal.signal(signal.SIGTERM, self._sigterm_handler or signal.SIG_DFL)
        hosted.session.signals.install()

    def _stop_if_ended(self, trainer: Any) -> Hosted:
        assert self._hosted
        self._hosted.session.signals.leave_at_once(False)
        if self._hosted.has_left:
            # `should_stop` alone would wait for `min_epochs`, and begin a validation. Each loop ends on StopIteration.
            trainer.should_stop = True
            raise StopIteration
        return self._hosted


def _exit_as_interrupted(trainer: Any) -> None:
    """Lightning's teardown is followed by an exit with 1, which would pass for a failure, and by no hook."""

    def tear_down_and_exit() -> None:
        del trainer._teardown
        trainer._teardown()
        # As Lightning does with the ranks that it has started as copies of the script.
        if type(launcher := trainer.strategy.launcher).__name__ == "_SubprocessScriptLauncher":
            launcher.kill(signal.SIGKILL)
        raise SystemExit(128 + signal.SIGINT)

    trainer._teardown = tear_down_and_exit


def _cut_epochs(trainer: Any, batches: int) -> None:
    # Both are counts of batches if they are integers, and otherwise shares of an epoch.
    limit = trainer.limit_train_batches
    trainer.limit_train_batches = batches = min(limit, batches) if isinstance(limit, int) else batches
    if isinstance(trainer.val_check_interval, int):
        trainer.val_check_interval = min(trainer.val_check_interval, batches)


def _numbered(key: str, values: Iterable[Any]) -> dict[str, Any]:
    listed = list(values)
    return {key: listed[0]} if len(listed) == 1 else {f"{key}{index}": each for index, each in enumerate(listed)}
