"""One `fit` of Lightning's. busrun takes the place of its loop over epochs, and stands before each fetch of a batch.

Only there are the last step's validation and the other callbacks all done.
"""

import contextlib
import inspect
import itertools
import signal
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

from busrun.adapters import best_files, first_release
from busrun.adapters import lightning_state as state
from busrun.adapters.framework import NO_DEEPSPEED, STEP_LOSS, Framework, Upgrade
from busrun.adapters.hosted import Adapter
from busrun.adapters.lightning_data import Fetcher, FitData
from busrun.adapters.lightning_file import FILE, LightningFile
from busrun.adapters.lightning_versions import OwnFiles
from busrun.adapters.training import Training, Unwind
from busrun.checkpoint.files import Checkpoint, Enclose
from busrun.checkpoint.manifest import entries_in
from busrun.gate import NEVER
from busrun.protocol.errors import UsageError
from busrun.state.plain import thaw
from busrun.state.staging import Staging
from busrun.torch_compat.loader_iterators import holding_first_tasks
from busrun.worker.identity import describe_run
from busrun.worker.loop.driver import Leave


class Fit(Framework):
    key, borders = "lightning", state.BORDERS

    def __init__(self, trainer: Any, callback: Adapter) -> None:
        super().__init__()
        self._trainer, self._callback, self._loop = trainer, callback, trainer.fit_loop
        self._training = Training(callback, self)
        _check_can_host(trainer, self._training.options.is_bare)
        self._sigterm_handler = signal.getsignal(signal.SIGTERM)
        self._file: LightningFile | None = None
        self._best_files = best_files.BestFiles()
        self._own_files: OwnFiles | None = None
        self._first_loaders: dict[str, Any] = {}
        self.data: FitData = FitData(trainer, self._training)
        self._chosen: str | None = None
        """The checkpoint of this run's that the script has named."""
        self._is_in_batches = self._is_stopped = self._has_restored = False
        self._updates_before: int | None = None
        """Before the batch that has yet to be counted."""
        self._patches, self._holding = contextlib.ExitStack(), contextlib.ExitStack()
        self._plain_run = self._loop.run
        self._patches.enter_context(patch.multiple(self._loop, run=self._run, **self.data.replacements()))
        # Its first pass begins before it is known whether a checkpoint's takes its place.
        self._holding.enter_context(holding_first_tasks())
        if (probe := self._training.options.launch.probe) and probe.epoch_steps:
            _cut_epochs(trainer, probe.epoch_steps * trainer.accumulate_grad_batches)

    def describe(self) -> None:
        """Before Lightning gives the optimizers what a `ckpt_path` has."""
        if fork := self._training.options.launch.fork:
            state.give_folders_of_its_own(self._trainer, fork.name)
        self.description = describe_run(
            self._training.options, self._training.registry(state.principals(self._trainer))
        )

    def unpatch(self) -> None:
        self._holding.close()
        self._patches.close()

    # The run

    def _run(self) -> None:
        loop, training = self._loop, self._training
        # A tuner's trial steps are made with other callbacks.
        if not any(each is self._callback for each in self._trainer.callbacks):
            self._plain_run()
            return
        loop.setup_data()
        if loop.max_batches == 0 or loop._combined_loader is None:
            return
        if is_trained := not loop.skip:
            loop.reset()
            loop.on_run_start()
        with training.failing_with_it():
            if self._open():
                while training.next_epoch(lambda: self._is_stopped or loop.done):
                    self._run_epoch()
                training.begin_closing()
            elif training.has_closed:
                is_trained = False
            loop._restarting = False
            if is_trained:
                loop.on_run_end()
            self.log_news()
            is_early = self._trainer.should_stop
            training.finish("Lightning has stopped it early" if is_early else None)

    def _open(self) -> bool:
        trainer, training = self._trainer, self._training
        if trainer.lightning_module.automatic_optimization:
            training.watch_step_loss()
        self.data.take_first_pass()
        self._first_loaders = state.loaders(trainer)
        # Lightning's own handler for SIGTERM begins a collective, in which ranks that have ended would not join.
        if "SIGTERM" in training.options.settings.signals and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._sigterm_handler or signal.SIG_DFL)
        self._file = LightningFile(trainer)
        if training.open(training.registry(state.principals(trainer))):
            training.state.way_back.enter_context(self._holding.pop_all())
        self._holding.close()
        if directory := training.hosted.worker.options.checkpoint_directory():
            self._own_files = OwnFiles(trainer, directory, training.hosted.worker.recorder.run_id)
            self._own_files.watch(self._patches)
        self._plan()
        epochs = NEVER if trainer.max_epochs in (None, -1) else trainer.max_epochs
        unit, limit = ("steps", trainer.max_steps) if trainer.max_steps >= 0 else ("epochs", epochs)
        return training.begin(unit, limit, (trainer.global_step, trainer.current_epoch, 0), trainer.ckpt_path)  # type: ignore[arg-type]

    def _plan(self) -> None:
        progress, total, length = self._training.progress, self._trainer.estimated_stepping_batches, self.data.length()
        progress.total_steps, progress.epoch_length = int(total) if 0 <= total < NEVER else None, length

    def _run_epoch(self) -> None:
        loop, training = self._loop, self._training
        self._is_in_batches = False
        try:
            self.data.make_loaders_again()
            loop.on_advance_start()
            self.data.take_new_pass()
            with self._trainer.profiler.profile("run_training_epoch"):
                loop.epoch_loop.run(Fetcher(loop._data_fetcher, self.data.begin_pass, self._next_batch))
            self._count_batch()
            loop.on_advance_end()
        except Unwind:
            return
        except Leave as end:
            training.hosted.leave(end)
            return
        except StopIteration:
            # As a hook's way to end the fit.
            self._is_stopped = True
        finally:
            self._updates_before = None
            loop.on_iteration_done()
        training.hosted.pass_over(state.epoch_means(self._trainer._logger_connector._callback_metrics))
        self.log_news()
        training.end_pass()
        training.end_epoch(self._trainer.current_epoch)

    def _next_batch(self) -> Any:
        training = self._training
        if not self._is_in_batches:
            self._is_in_batches = True
            if not training.state.returning_to:
                training.progress.batch = self._loop.epoch_loop.batch_progress.current.ready
            training.enter_batches()
            training.progress.epoch_length = self.data.length()
        updates = self._count_batch()
        if not training.before_batch(self._pass_over):
            raise StopIteration
        fetched = next(training.passes)
        if training.samples.is_wanted or training.verify:
            training.note_batch(fetched[0], training.passes.size_of)
        self._updates_before = updates
        return fetched

    def _count_batch(self) -> int:
        """Here and not in a hook, which a batch of None does not get. Returns the number of updates so far."""
        training, updates = self._training, state.updates_in(self._loop.epoch_loop)
        if self._updates_before is not None:
            training.hosted.log_news(self._trainer._logger_connector._callback_metrics)
            training.is_between_steps = ends_step = updates != self._updates_before
            training.loop.count(1, ends_step)
            self._updates_before = None
        return updates

    def _pass_over(self) -> tuple[int, bool]:
        """The validation and the epoch's schedulers that were due in those batches are not passed over."""
        epoch_loop, fetcher, count = self._loop.epoch_loop, self._loop._data_fetcher, 0
        for _ in itertools.islice(self._training.passes, self._trainer.accumulate_grad_batches):
            count += 1
            epoch_loop.batch_progress.increment_by(1, is_last_batch=fetcher.done)
            if is_last := epoch_loop._num_ready_batches_reached():
                epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
            stepped = epoch_loop._batches_that_stepped
            with patch.object(epoch_loop, "update_lr_schedulers", lambda *_, **__: None):
                epoch_loop.on_advance_end(fetcher)
            epoch_loop._batches_that_stepped = stepped
            if is_last:
                break
        self.log_news()
        return count, bool(count) and not epoch_loop.done

    def note_outputs(self, outputs: Any) -> None:
        if self._training.logs_step_loss and outputs and not self._training.hosted.has_left:
            self._training.hosted.log_numbers({STEP_LOSS: outputs.get("loss")})

    def log_news(self) -> None:
        # `trainer.callback_metrics` would compute them all a second time.
        if not self._training.hosted.has_left:
            self._training.hosted.log_news(self._trainer._logger_connector._callback_metrics)

    # Its state

    def roots(self) -> dict[str, Any]:
        return {**state.roots(self._trainer), **self._first_loaders}

    def capture(self) -> dict[str, Any]:
        return {**state.capture(self._trainer), "reload": self.data.reload, "chosen": self._chosen}

    def restore(self, saved: Mapping[str, Any]) -> None:
        state.restore(self._trainer, saved, is_first=not self._has_restored)
        self.data.wanted_reload, self._has_restored = saved["reload"], True

    def verified_state(self) -> dict[str, Any]:
        return state.best_scores(self._trainer)

    def before_arriving(self, checkpoint: Checkpoint) -> None:
        assert self._file
        self._file.call_load_hooks(checkpoint)
        if not checkpoint.position["mid_epoch"]:
            self.data.make_loaders_again(even_if_due=bool(self._training.passes.wanted))

    def arrive(self, checkpoint: Checkpoint) -> None:
        trainer, loop, fetcher = self._trainer, self._loop, self._loop._data_fetcher
        self._put_best_back(checkpoint.path)
        if self._own_files:
            self._own_files.go_back(checkpoint.content.get("time", 0))
        # Its wrappers of the optimizers, which a hook may have replaced.
        trainer.strategy.optimizers = trainer.strategy.optimizers
        if not checkpoint.position["mid_epoch"]:
            # On another number of ranks, an epoch that was under way is opened once more.
            if checkpoint.ranks != trainer.world_size:
                state.close_epoch(loop)
        elif fetcher.length is not None:
            fetcher.fetched = loop.epoch_loop.batch_progress.current.ready
            fetcher.done = fetcher.fetched >= fetcher.length
        self.log_news()

    def stay_ended(self, checkpoint: Path) -> None:
        self._put_best_back(checkpoint)

    def _put_best_back(self, checkpoint: Path | None) -> None:
        trainer, callback = self._trainer, self._trainer.checkpoint_callback
        if not (checkpoint and getattr(callback, "dirpath", None)):
            return
        if self._training.options.launch.fork:
            state.point_into_own_folders(trainer)
        for best in state.best_file(trainer) if trainer.is_global_zero else ():
            # A fork's source may delete its own.
            may_stay = best.exists() and not self._training.options.launch.fork
            if not (may_stay and best_files.is_as_kept(checkpoint, best.parent)):
                best_files.put_back(checkpoint, Path(callback.dirpath))
                callback.best_model_path = str(Path(callback.dirpath, best.name))
        callback.best_model_path = trainer.strategy.broadcast(callback.best_model_path)

    def reopen(self) -> None:
        self._trainer.should_stop = False

    def choose(self, head: Checkpoint | None, at_or_before: Callable[[int], Checkpoint | None]) -> Checkpoint | None:
        """A `ckpt_path` that is one of this run's own names the checkpoint to continue from."""
        given = Path(self._trainer.ckpt_path or "").resolve().parent
        entries = entries_in(head.path.resolve().parent) if head and head.path else []
        if not (head and entries and (named := next((each for each in entries if each.path == given), None))):
            return head
        self._chosen, saved = given.name, thaw(head.content["state"].get(self.key, {}).get("saved", {}))
        # A job that is preempted again and again has the same path each time.
        was_followed = saved.get("own", {}).get("chosen") == given.name and head.outcome is None
        return head if was_followed or named == entries[-1] else at_or_before(named.step)

    def shown_as(self, checkpoint: Path) -> Path:
        return checkpoint / FILE if (checkpoint / FILE).exists() else checkpoint

    def enclose(self, staging: Staging) -> Enclose | None:
        assert self._file
        own = None if self._training.hosted.worker.registry.is_sharded() else self._file.stage(staging)
        best = self._best_files.enclosing(state.best_file(self._trainer) if self._trainer.is_global_zero else ())
        return lambda checkpoint: [*(own(checkpoint) if own else ()), *best(checkpoint)]

    def upgrade(self, checkpoint: Checkpoint, saved: Mapping[str, Any]) -> Upgrade:
        assert self._file
        file = self._file
        return first_release.lightning(
            self._trainer, lambda: file.load(checkpoint), self.data.begin_pass, checkpoint, saved
        )


def _check_can_host(trainer: Any, is_bare: bool) -> None:
    if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
        raise UsageError(
            "training_step takes dataloader_iter, so busrun cannot tell which batches it has had. Have it take a batch."
        )
    if not is_bare and any(each.__name__ == "DeepSpeedStrategy" for each in type(trainer.strategy).__mro__):
        raise UsageError(NO_DEEPSPEED)


def _cut_epochs(trainer: Any, batches: int) -> None:
    # Both are counts of batches if they are integers, and otherwise shares of an epoch.
    limit = trainer.limit_train_batches
    trainer.limit_train_batches = batches = min(limit, batches) if isinstance(limit, int) else batches
    if isinstance(trainer.val_check_interval, int):
        trainer.val_check_interval = min(trainer.val_check_interval, batches)
