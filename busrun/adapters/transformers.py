"""`Callback`, for a Transformers Trainer."""

import atexit
import dataclasses
import sys
from pathlib import Path
from typing import Any

from busrun.adapters.extras import needs_extra
from busrun.adapters.hosted import Hosted
from busrun.adapters.native import NativeCallback
from busrun.adapters.transformers_checkpoints import TransformersFiles, newest_checkpoint
from busrun.adapters.transformers_verify import cut_length, prepare_trainers
from busrun.data.fingerprint import fingerprint
from busrun.protocol.errors import BusrunError
from busrun.state.randomness import global_states
from busrun.state.registry import Registry
from busrun.state.staging import Staging
from busrun.worker.identity import describe_run
from busrun.worker.options import Options
from busrun.worker.own_bus import with_own_bus

with needs_extra("transformers", "transformers"):
    from transformers import TrainerCallback
    from transformers.trainer_utils import SaveStrategy

__all__ = ["Callback"]

_ESSENTIAL_ARGUMENTS = (
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "optim", "max_grad_norm"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "seed", "data_seed"),
)
_running: list["Callback"] = []


class Callback(NativeCallback, TrainerCallback):
    """Puts `Trainer.train` on a bus: `Trainer(..., callbacks=[Callback()])`.

    The safe point is a step's end, or its epoch's. The Trainer saves after that hook has returned, so whatever needs
    a checkpoint asks for one and goes on in `on_save`.
    """

    def __init__(self, **keywords: Any) -> None:
        """It takes the keywords of `busrun.attach`. `state` is for what the Trainer does not save by itself."""
        super().__init__(**keywords)
        self._chosen: Options | None = None
        """For the next `train`, by reading `checkpoint`."""
        self._last_directory: Path | None = None
        if probe := self._options().launch.probe:
            prepare_trainers(probe.epoch_steps)

    @property
    def checkpoint(self) -> str | None:
        """For `trainer.train(resume_from_checkpoint=...)`: where this run continues, or None if it begins."""
        if not (self._chosen or self._last_directory):
            self._chosen = with_own_bus(self._options(), Registry({}), None)
        options = self._chosen or self._options()
        directory = options.checkpoint_directory() or self._last_directory
        return newest_checkpoint(directory) if directory and options.resume != "never" else None

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        _fail_what_is_running()
        options, self._chosen = self._chosen or self._options(), None
        if options.wants_own_bus and not (options.own_bus or options.settings.checkpoint_dir or state.global_step):
            # The Trainer begins at step 0, and no callback can have it continue a run.
            options = dataclasses.replace(options, resume="never", run_to_resume=None)
        options = with_own_bus(options, Registry({}), None)
        self._last_directory = options.checkpoint_directory()
        self._files = files = TransformersFiles(args, state, options, parts["model"], parts["lr_scheduler"])
        native = {"model": parts["model"], "optimizer": parts["optimizer"]}
        files.registry = registry = self._registry(native, {"transformers": files})
        # The optimizer has been restored by now, and no longer shows how the run began.
        starting = {name: repr(getattr(args, name, None)) for name in _ESSENTIAL_ARGUMENTS}
        files.description = describe_run(options, registry) | {"starting": starting}
        hosted = self._host(Hosted(options, registry, files))
        _running.append(self)
        self._owes_safe_point = self._is_saving = False
        self._strategy = args.save_strategy
        self._before_void_step: Any = None
        self._random: int | None = None
        self._has_watched_loading = False
        files.note_start(hosted.loop.state.returning_to)
        is_continued = hosted.loop.state.returning_to is not None
        if hosted.begin("steps", state.max_steps):
            verify = hosted.session.verify
            length = cut_length(parts["train_dataloader"], args, verify.epoch_steps if verify else None)
            self._plan(hosted, args, state, length)
            hosted.loop.arrive(restore=False)
            self._pass_safe_point(args, control, is_sync=True)
            # The Trainer now goes through the epoch's earlier batches.
            hosted.session.signals.leave_at_once(is_continued and not hosted.has_left)
        if hosted.has_left:
            # The Trainer heeds this only after a step, which is then undone.
            control.should_training_stop = True
            self._before_void_step = registry.pieces["model"].capture(Staging()), state.global_step, state.epoch

    def on_step_begin(self, args: Any, state: Any, control: Any, **_parts: Any) -> None:
        if self._hosted:
            self._hosted.session.signals.leave_at_once(False)
            self._hosted.loop.begin_step()
        if self._random is not None and self._hosted:
            if self._random != fingerprint(global_states()):
                self._hosted.doubt(
                    "the data set or the collator draws random numbers, which the Trainer cannot repeat."
                )
            self._random = None

    def on_step_end(self, args: Any, state: Any, control: Any, **_parts: Any) -> None:
        hosted = self._hosted
        assert hosted
        if hosted.has_left:
            weights, state.global_step, state.epoch = self._before_void_step
            hosted.worker.registry.pieces["model"].restore(weights)
            self._stop(control)
            return
        self._locate(hosted, state)
        self._files.note_change()
        # An epoch's last step has its safe point after the epoch's end, which a restart would not make up for.
        if not (state.epoch % 1 == 0 or control.should_training_stop or control.should_epoch_stop):
            self._owes_safe_point = control.should_log
            if not control.should_log:
                self._pass_safe_point(args, control)
            if not (self._has_watched_loading or control.should_evaluate or control.should_save):
                self._random, self._has_watched_loading = fingerprint(global_states()), True

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_parts: Any) -> None:
        if (hosted := self._hosted) and not hosted.has_left:
            hosted.log_numbers(logs or {})
            if self._owes_safe_point:
                self._owes_safe_point = False
                self._pass_safe_point(args, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_parts: Any) -> None:
        hosted = self._hosted
        assert hosted
        if hosted.has_left:
            self._stop(control)
            return
        hosted.loop.end_epoch(hosted.progress.epoch + (hosted.progress.batch > 0))
        if hosted.progress.epoch_length is None and not (control.should_training_stop or control.should_epoch_stop):
            hosted.doubt("the data set has no length and has run out, and the Trainer cannot find a later pass again.")
        if control.should_evaluate:
            self._files.note_change()
        if control.should_training_stop and state.global_step < state.max_steps:
            hosted.loop.control.request_end("a callback has stopped it early")
        self._pass_safe_point(args, control, is_sync=True)

    def on_save(self, args: Any, state: Any, control: Any, **_parts: Any) -> None:
        if (hosted := self._hosted) and not hosted.has_left:
            args.save_strategy = self._strategy
            self._files.note_saved(was_asked_for=self._is_saving)
            if not self._is_saving:
                hosted.session.checkpoints.want_one()
            self._is_saving = False
            self._pass_safe_point(args, control, is_sync=True)

    def on_train_end(self, args: Any, state: Any, control: Any, **_parts: Any) -> None:
        self._files.can_save = False
        self._let_go(None)

    def _plan(self, hosted: Hosted, args: Any, state: Any, epoch_length: int | None) -> None:
        hosted.progress.total_steps, hosted.progress.epoch_length = state.max_steps, epoch_length
        self._locate(hosted, state)
        if args.ignore_data_skip:
            hosted.doubt("with ignore_data_skip, the Trainer begins the epoch anew.")
        if args.save_only_model:
            hosted.doubt("with save_only_model, the Trainer saves neither the optimizer nor the random state.")
        if args.dataloader_num_workers:
            hosted.doubt(
                "if the data set or the collator draws random numbers in the loader's workers, it draws others."
            )

    def _locate(self, hosted: Hosted, state: Any) -> None:
        epoch, share = divmod(state.epoch or 0, 1)
        hosted.loop.move_to(state.global_step, int(epoch), round(share * (hosted.progress.epoch_length or 0)))

    def _pass_safe_point(self, args: Any, control: Any, is_sync: bool = False) -> None:
        hosted = self._hosted
        assert hosted
        hosted.session.signals.leave_at_once(False)
        try:
            if hosted.pass_safe_point(is_sync):
                return
        except BaseException as error:
            self._let_go(error)
            raise
        if hosted.has_left:
            self._stop(control)
            return
        self._is_saving, control.should_save = not control.should_save, True
        if args.save_strategy == SaveStrategy.BEST:
            # Under that one, an evaluation that is no improvement would call the save off.
            args.save_strategy = SaveStrategy.STEPS

    def _stop(self, control: Any) -> None:
        control.should_training_stop = True
        control.should_evaluate = control.should_save = control.should_log = False

    def _let_go(self, error: BaseException | None) -> None:
        if self in _running:
            _running.remove(self)
        try:
            super()._let_go(error)
        finally:
            vars(self).pop("_files", None)
            self._before_void_step = None


@atexit.register
def _fail_what_is_running() -> None:
    """The Trainer tells its callbacks of no exception, so that shows at the next `train` or at the process's end."""
    for callback in list(_running):
        callback._let_go(getattr(sys, "last_value", None) or BusrunError("Trainer.train() was left by an exception."))
