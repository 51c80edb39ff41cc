"""One `train` of Transformers'. busrun stands in for its loop over epochs, and before each step's batches."""

import contextlib
import inspect
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import transformers
from accelerate.utils import TensorInformation
from accelerate.utils.memory import should_reduce_batch_size

from busrun.adapters import best_files, first_release
from busrun.adapters.framework import NO_DEEPSPEED, STEP_LOSS, Framework, Upgrade, by_class, folder_of_fork
from busrun.adapters.hosted import Adapter, is_number
from busrun.adapters.training import Training, Unwind
from busrun.adapters.transformers_data import Resumed, Windows, frame_of
from busrun.checkpoint.files import Checkpoint, Enclose
from busrun.found.borders import Borders
from busrun.found.interpreter import read_variables
from busrun.protocol.errors import UsageError
from busrun.state.randomness import randomness_kept
from busrun.state.staging import Staging
from busrun.worker.identity import describe_run
from busrun.worker.loop.driver import Leave
from busrun.worker.options import Options

_ESSENTIAL_ARGUMENTS = (
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "optim", "max_grad_norm"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "seed", "data_seed"),
)
_REPORTERS = [name for name in vars(transformers.integrations.integration_utils) if name.endswith("Callback")]
_BORDERS = Borders(
    packages=("transformers", "accelerate", "torch"),
    apart=(
        *("Accelerator", "CallbackHandler", "TrainerControl", "TrainingArguments", "ProcessorMixin"),
        *("ProgressCallback", "NotebookProgressCallback", *(each for each in _REPORTERS if each != "TrainerCallback")),
        # Each time that TRL turns gradient checkpointing on again, the embeddings get one more of these hooks.
        "make_inputs_require_grads",
    ),
    only={
        "Trainer": (
            *("state", "lr_scheduler", "current_flos", "_tr_loss", "_total_loss_scalar", "_globalstep_last_logged"),
            *("_initial_global_step", "_initial_num_input_tokens_seen", "_eval_dataloaders"),
            *("data_collator", "train_dataset", "eval_dataset", "compute_metrics", "compute_loss_func"),
        ),
    },
    without={
        "TrainerState": (
            "log_history",
            "max_steps",
            "num_train_epochs",
            "is_local_process_zero",
            "is_world_process_zero",
        ),
        "DataLoader": ("__iter__",),
        # It is made from a set, and so has another order in each process.
        "RemoveColumnsCollator": ("signature_columns",),
        "PreTrainedModel": ("_require_grads_hook", "_require_grads_hooks"),
    },
)


class Train(Framework):
    key, borders = "transformers", _BORDERS

    def __init__(self, trainer: Any, callback: Adapter) -> None:
        super().__init__()
        self._trainer, self._training = trainer, Training(callback, self)
        self._check_can_host()
        give_folder_of_its_own(trainer.args, self._training.options)
        self.lacks = frozenset({"skip"} if _trains_from_a_buffer(trainer.args) else ())
        self._given: dict[str, Any] = {}
        """What the Trainer calls each epoch with."""
        self.data = self._windows = Windows(trainer, self._training)
        self._early_logs: list[Mapping[str, Any]] = []
        self._was_stopped_early = self._is_closing = False
        self._first_numbers = _numbers_in(trainer.args)
        self._is_restored = self._has_ended_before = False
        self._best_files = best_files.BestFiles()
        self._logs_before_closing: int | None = None
        handler = trainer.callback_handler
        self._run_epoch_plainly, self._begin_epoch = trainer._run_epoch, handler.on_epoch_begin
        self._finalize_plainly, self._step_plainly = trainer._finalize_training, trainer.training_step
        replacements: dict[str, Any] = {
            "_run_epoch": self._run,
            "_finalize_training": self._finalize,
            "get_batch_samples": self._windows.take,
        }
        self._training.watch_step_loss()
        if self._training.logs_step_loss:
            replacements["training_step"] = self._make_step
        self._patches = contextlib.ExitStack()
        self._patches.enter_context(patch.multiple(trainer, **replacements))
        # It is called for the first epoch before that is known.
        self._patches.enter_context(patch.object(handler, "on_epoch_begin", lambda _args, _state, control: control))

    def unpatch(self) -> None:
        self._patches.close()

    def log(self, values: Mapping[str, Any]) -> None:
        if not self._training.is_open:
            self._early_logs.append(dict(values))
        elif not self._training.hosted.has_left:
            self._training.hosted.log_numbers(values)

    def _check_can_host(self) -> None:
        trainer = self._trainer
        if not hasattr(trainer, "_run_epoch"):
            raise UsageError(f"busrun needs Transformers 5.3 or later, and this is {transformers.__version__}.")
        if trainer.is_deepspeed_enabled and not self._training.options.is_bare:
            raise UsageError(NO_DEEPSPEED)
        if self._training.options.launch.probe:
            trainer.args.push_to_hub = False

    # The run

    def _run(self, **given: Any) -> None:
        """In place of the first epoch, it runs them all."""
        trainer, training = self._trainer, self._training
        self._given = given
        with self._failing_with_it():
            if self._open():
                while training.next_epoch(self._is_done):
                    self._run_epoch()
                if not training.hosted.has_left:
                    self._was_stopped_early, self._is_closing = self._is_stopped_early(), True
                    # What follows runs again at a restart, to give `train` its result.
                    training.state.loop.kind, self._logs_before_closing = None, len(trainer.state.log_history)
                    training.state.end_loop()
        trainer.control.should_training_stop = True

    def _finalize(self, *arguments: Any, **keywords: Any) -> Any:
        if not self._given:
            # The Trainer's own checkpoint has left it no epoch. This is a stage all the same.
            variables = {**read_variables(frame_of("_inner_training_loop", "epochs_trained")), "epoch": None}
            parameters = inspect.signature(transformers.Trainer._run_epoch).parameters
            self._run(**{name: variables[name] for name in parameters if name != "self"})
        if self._has_ended_before:
            # Its weights are the best already, and a later fold may have written over that folder.
            self._patches.enter_context(patch.object(self._trainer, "_load_best_model", lambda: None))
        with self._failing_with_it():
            result = self._finalize_plainly(*arguments, **keywords)
            is_early = self._is_closing and self._was_stopped_early
            self._training.finish("a callback has stopped it early" if is_early else None)
        self.unpatch()
        return result

    @contextlib.contextmanager
    def _failing_with_it(self) -> Iterator[None]:
        with contextlib.ExitStack() as on_failure, self._training.failing_with_it():
            on_failure.callback(self.unpatch)
            yield
            on_failure.pop_all()

    def _open(self) -> bool:
        trainer, training, given = self._trainer, self._training, self._given
        args, state, path = trainer.args, trainer.state, given["resume_from_checkpoint"]
        start = state.global_step, given["epochs_trained"], given["steps_trained_in_current_epoch"]
        if (probe := training.options.launch.probe) and probe.epoch_steps:
            given["steps_in_epoch"] = min(given["steps_in_epoch"], probe.epoch_steps * args.gradient_accumulation_steps)
        resumed = Resumed(str(path), *start[1:]) if path else None
        self._windows.begin(given["train_dataloader"], given["steps_in_epoch"], resumed)
        if args.dataloader_persistent_workers and args.eval_strategy != "no":
            # The Trainer keeps them, and a restart can put back only the workers of loaders that it has.
            with randomness_kept():
                for name in trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]:
                    trainer.get_eval_dataloader(name)
        registry = training.registry({"model": trainer.model, "optimizer": trainer.optimizer})
        # The Trainer may have restored the optimizer by now, which then no longer shows how the run began.
        starting = {name: repr(getattr(args, name, None)) for name in _ESSENTIAL_ARGUMENTS}
        self.description = describe_run(training.options, registry) | {"starting": starting}
        training.open(registry)
        if args.auto_find_batch_size and training.has_to_fail_again():
            # By these words Accelerate goes on to the batch size that has the run's progress.
            raise RuntimeError("an earlier start has tried this batch size, and ran out of memory.")
        training.progress.total_steps = state.max_steps
        training.progress.epoch_length = self.data.length() and given["steps_in_epoch"]
        if not training.begin("steps", state.max_steps, start, path):
            self._has_ended_before = training.hosted.outcome == "completed" and self._is_restored
            return False
        for values in self._early_logs:
            self.log(values)
        return True

    def tries_again(self, error: BaseException) -> bool:
        return bool(self._trainer.args.auto_find_batch_size and should_reduce_batch_size(error))

    def _is_done(self) -> bool:
        trainer = self._trainer
        return bool(
            trainer.control.should_training_stop or self._training.progress.epoch >= trainer.state.num_train_epochs
        )

    def _is_stopped_early(self) -> bool:
        trainer = self._trainer
        return bool(trainer.control.should_training_stop and trainer.state.global_step < trainer.state.max_steps)

    def _run_epoch(self) -> None:
        trainer, training, epoch = self._trainer, self._training, self._training.progress.epoch
        trainer.control.should_training_stop = False
        trainer.control = self._begin_epoch(trainer.args, trainer.state, trainer.control)
        changes = {"epoch": epoch, "resume_from_checkpoint": None, **self._windows.open_epoch(epoch)}
        try:
            self._run_epoch_plainly(**self._given | changes)
        except Unwind:
            return
        except Leave as end:
            training.hosted.leave(end)
            return
        self._windows.close_epoch()
        training.end_epoch(epoch + 1)

    def _make_step(self, *arguments: Any, **keywords: Any) -> Any:
        loss = self._step_plainly(*arguments, **keywords)
        self._training.hosted.log_numbers({STEP_LOSS: loss * self._windows.size})
        return loss

    # Its state

    def roots(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "model": trainer.model,
            "optimizer": getattr(trainer.optimizer, "optimizer", trainer.optimizer),
            **by_class(trainer.callback_handler.callbacks),
            "trainer": trainer,
            "trainer.accelerator.scaler": trainer.accelerator.scaler,
            "train_dataloader": self._given["train_dataloader"],
            "the classes that it may make": (transformers.BatchEncoding, transformers.BatchFeature, TensorInformation),
        }

    def capture(self) -> dict[str, Any]:
        is_stopped = self._is_stopped_early() and not self._is_closing
        # As in the Trainer's own checkpoint. Its durations would make `busrun verify` doubt found state.
        history = self._trainer.state.log_history[: self._logs_before_closing]
        return {
            "resumed": self._windows.resumed and list(self._windows.resumed),
            "is_stopped_early": is_stopped,
            "arguments": dict(_numbers_in(self._trainer.args).items() - self._first_numbers.items()),
            "log_history": json.dumps(history, default=lambda each: float(each) if is_number(each) else str(each)),
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        self._is_restored = True
        vars(self._trainer.args).update(self._first_numbers | dict(saved["arguments"]))
        self._trainer.state.log_history[:] = json.loads(saved["log_history"])
        self._windows.resumed = saved["resumed"] and Resumed(*saved["resumed"])
        self._was_stopped_early = saved["is_stopped_early"]

    def verified_state(self) -> dict[str, Any]:
        return {"trainer.state.log_history": [each.get("loss") for each in self._trainer.state.log_history]}

    def arrive(self, checkpoint: Checkpoint) -> None:
        control, state = self._trainer.control, self._trainer.state
        control.should_training_stop = self._was_stopped_early or state.global_step >= state.max_steps
        control.should_log = control.should_evaluate = control.should_save = False
        if (folder := self._best_folder()) and checkpoint.path:
            self._put_best_back(checkpoint.path, folder)

    def stay_ended(self, checkpoint: Path) -> None:
        if folder := self._best_folder():
            # What is there now may be a later stage's.
            self._put_best_back(checkpoint, folder.with_name(f"best-of-{checkpoint.parent.name}"))

    def _put_best_back(self, kept: Path, folder: Path) -> None:
        state, is_fork = self._trainer.state, self._training.options.launch.fork

        def put_back() -> str:
            if not is_fork and best_files.is_as_kept(kept, Path(state.best_model_checkpoint)):
                return str(state.best_model_checkpoint)
            best_files.put_back(kept, folder)
            return str(folder)

        state.best_model_checkpoint = self._training.hosted.worker.ranks.decide("the best checkpoint", put_back)

    def enclose(self, staging: Staging) -> Enclose | None:
        if not (self._best_folder() and self._training.hosted.worker.ranks.leads):
            return None
        files = Path(self._trainer.state.best_model_checkpoint).glob("*")
        return self._best_files.enclosing(each for each in files if each.suffix not in (".pt", ".pth"))

    def _best_folder(self) -> Path | None:
        args, state = self._trainer.args, self._trainer.state
        is_loaded = args.load_best_model_at_end and state.best_model_checkpoint and state.best_global_step
        return Path(args.output_dir, f"checkpoint-{int(state.best_global_step)}") if is_loaded else None

    def upgrade(self, checkpoint: Checkpoint, saved: Mapping[str, Any]) -> Upgrade:
        path, position = first_release.transformers(self._trainer, checkpoint, saved), checkpoint.position
        self._windows.resumed = Resumed(path, position["epoch"], position["batch"]) if path else None
        return Upgrade(is_mid_epoch=False, finish=lambda: None)


def give_folder_of_its_own(arguments: Any, options: Options) -> None:
    """Or a fork would write over its source's best checkpoint, and delete it."""
    if fork := options.launch.fork:
        arguments.output_dir = folder_of_fork(arguments.output_dir, fork.name)
        Path(arguments.output_dir).mkdir(parents=True, exist_ok=True)


def _trains_from_a_buffer(arguments: Any) -> bool:
    """TRL's online trainers generate once for several steps, and use none of the batches in between."""
    batches = (getattr(arguments, "steps_per_generation", None) or 1) * getattr(arguments, "num_iterations", 1)
    return bool(batches > arguments.gradient_accumulation_steps)


def _numbers_in(arguments: object) -> dict[str, Any]:
    """A callback may change them. The rest of the arguments belong to the process."""
    return {name: each for name, each in vars(arguments).items() if type(each) in (int, float, bool) and name[0] != "_"}
