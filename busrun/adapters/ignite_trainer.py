"""An attached engine as a trainer. Its own loop runs, and busrun stands around the batches of each epoch."""

import contextlib
import functools
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from ignite.engine import Events

from busrun.adapters import first_release, ignite_folders
from busrun.adapters.framework import Framework, Upgrade
from busrun.adapters.hosted import Adapter, is_number
from busrun.adapters.ignite_data import EngineData
from busrun.adapters.ignite_engine import BORDERS, Handlers, roots_of
from busrun.adapters.ignite_files import HandlerFiles
from busrun.adapters.training import Training, Unwind
from busrun.checkpoint.files import Checkpoint, Enclose
from busrun.protocol.errors import BusrunError
from busrun.state.staging import Staging
from busrun.worker.loop.driver import Leave

_MONAIS_DATA = frozenset(("image", "label", "pred"))
_MONAIS_OUTPUT = _MONAIS_DATA | {"loss"}


class _Skipped(Unwind):
    """The engine counts an epoch's batches in a variable of its own, and takes another count only as it enters them."""


class TrainerRun(Framework):
    key, borders = "engine", BORDERS

    def __init__(self, engine: Any, adapter: Adapter) -> None:
        super().__init__()
        self.is_interrupted = False
        """By the script's own `engine.interrupt()`, after which it calls `run` again."""
        self._engine, self._handlers, self._training = engine, Handlers(engine, Unwind), Training(adapter, self)
        self._named_state = adapter.named_state
        self._has_completed = self._has_planned = False
        self._window = self._last_window = 0
        """The batches of this step so far, and those of the last whole one, by which a `skip` goes."""
        self._output: Any = None
        self.data: EngineData = EngineData(engine, self._training)
        self._patches = self._handlers.add(
            {
                Events.STARTED: self._start,
                Events.ITERATION_COMPLETED: self._end_iteration,
                Events.EPOCH_COMPLETED: self._end_epoch,
                Events.TERMINATE: self._training.begin_closing,
                Events.COMPLETED: self._complete,
            }
        )
        replacements: dict[str, Any] = {
            "interrupt_resume_enabled": True,
            "_run_once_on_dataset_as_gen": functools.partial(self._run_batches, engine._run_once_on_dataset_as_gen),
            **self.data.replacements(),
        }
        self._patches.enter_context(patch.multiple(engine, **replacements))

    def drive(self, run_engine: Callable[[], Any]) -> Any:
        engine, training, handlers = self._engine, self._training, self._handlers
        self.is_interrupted = False
        try:
            with training.failing_with_it():
                result = run_engine()
                handlers.after_run()
                self.is_interrupted = engine.last_event_name == Events.INTERRUPT
                if self.is_interrupted:
                    training.hosted.worker.become("running", "its script has interrupted the engine")
                elif handlers.is_stopping or self._has_completed or engine.should_terminate:
                    self._complete()
                else:
                    training.close(BusrunError("the engine has ended on an exception, which a handler has swallowed."))
        finally:
            if not self.is_interrupted:
                self._patches.close()
        return result

    # The run

    def _start(self) -> None:
        engine, state, training = self._engine, self._engine.state, self._training
        # MONAI makes its scaler anew in each run.
        scaler = getattr(engine, "scaler", None)
        named = self._named_state
        found, fork = training.found.search.look() if training.found else None, training.options.launch.fork
        self._files = HandlerFiles(found, fork.name if fork else None, self._patches)
        own = {"scaler": scaler} if named and scaler and "scaler" not in named else None
        is_continued = training.open(training.registry(own)) is not None
        self._patches.callback(ignite_folders.end_run)
        ignite_folders.begin_run(is_continued)
        training.progress.epoch_length = length = state.epoch_length
        start = 0, state.epoch, state.iteration % length if length else 0
        unit, limit = ("steps", last) if (last := _max_iters(state)) else ("epochs", state.max_epochs or 1)
        if training.begin(unit, limit, start, "its engine's state" if state.iteration else None):  # type: ignore[arg-type]
            self._next_epoch()
        else:
            self._handlers.stop(skip_completed=training.has_closed)

    def _next_epoch(self) -> None:
        engine, training = self._engine, self._training
        if not training.next_epoch(lambda: engine._is_done(engine.state)):
            if training.hosted.has_left:
                self._handlers.stop(skip_completed=False)
            else:
                training.begin_closing()
        elif training.state.returning_to and training.passes.wanted:
            # Or it would begin a pass in vain.
            engine._dataloader_iter = training.passes

    def _run_batches(self, run_plainly: Callable[[], Any]) -> Generator[Any, None, float]:
        engine, training = self._engine, self._training
        try:
            training.progress.epoch_length = engine.state.epoch_length
            if not training.state.returning_to:
                training.progress.batch = engine._init_iter or 0
            training.enter_batches()
            with contextlib.suppress(_Skipped):
                self._before_batch()
        except Unwind:
            return self._leave_epoch()
        except BaseException as error:
            self._handlers.fail(error)
        while not self._handlers.is_stopping and training.progress.batch != engine.state.epoch_length:
            engine._init_iter = training.progress.batch
            try:
                return (yield from run_plainly())  # type: ignore[no-any-return]
            except _Skipped:
                continue
            except Unwind:
                return self._leave_epoch()
        engine._init_iter = None
        yield from engine._maybe_terminate_or_interrupt()
        return 0.0

    def _leave_epoch(self) -> float:
        self._engine._init_iter, self._engine.should_terminate_single_epoch = None, "skip_epoch_completed"
        try:
            self._next_epoch()
        except BaseException as error:
            self._handlers.fail(error)
        return 0.0

    def _end_iteration(self) -> None:
        """A step has emptied the caches, and each call in here then costs a small one a quarter of a percent."""
        engine, state, training = self._engine, self._engine.state, self._training
        worker, progress, output = training.hosted.worker, training.progress, state.output
        if training.samples.is_wanted or training.verify:
            training.note_batch(state.batch, training.passes.size_of)
        if type(output) is float:
            worker.recorder.log({"loss": output})
        elif type(output) is dict and output.keys() == _MONAIS_OUTPUT:
            worker.recorder.log({"loss": output["loss"]})
        else:
            training.hosted.log_numbers(_named(output))
        if state.metrics:
            training.hosted.log_news(state.metrics)
        self._window += 1
        training.is_between_steps = ends_step = training.state.updated_in(progress.step + 1)
        training.loop.count(1, ends_step)
        if not ends_step:
            return
        if self._window > self._last_window:
            self._last_window = self._window
        self._window = 0
        if progress.batch == 1 or not self._has_planned:
            self._plan()
        # An epoch's last step has its safe point after the closing handlers.
        if progress.batch == state.epoch_length or state.iteration == getattr(state, "max_iters", None):
            return
        if (verify := training.verify) and verify.epoch_steps and progress.batch >= verify.epoch_steps:
            engine.terminate_epoch()
        if engine.should_terminate or engine.should_terminate_single_epoch:
            return
        if worker.gate.attention or worker.has_mail[0] or progress.step >= worker.gate.next_stop:
            self._before_batch()
        else:
            progress.filing_step = progress.step + 1

    def _before_batch(self) -> None:
        training, batch = self._training, self._training.progress.batch
        try:
            training.before_batch(self._pass_over)
        except Leave as end:
            training.hosted.leave(end)
            self._handlers.stop(skip_completed=False)
        if training.progress.batch != batch:
            raise _Skipped

    def _pass_over(self) -> tuple[int, bool]:
        engine, state, count = self._engine, self._engine.state, 0
        left = state.epoch_length - self._training.progress.batch if state.epoch_length else None
        while count < (self._last_window or getattr(engine, "accumulation_steps", 1)) and count != left:
            if next(engine._dataloader_iter, self) is self:
                if left is None:
                    break
                engine._fire_event(Events.DATALOADER_STOP_ITERATION)
                self.data.begin_pass()
                next(engine._dataloader_iter, None)
            count += 1
        state.iteration += count
        return count, 0 < count != left

    def _end_epoch(self) -> None:
        state, training = self._engine.state, self._training
        training.progress.filing_step = training.progress.step
        training.hosted.log_news(state.metrics)
        training.end_epoch(state.epoch)
        if not self._engine.should_terminate:
            self._next_epoch()

    def _complete(self) -> None:
        engine, self._has_completed = self._engine, True
        is_early = engine.should_terminate and engine.state.iteration != _max_iters(engine.state)
        self._training.finish("the script has terminated its engine" if is_early else None)

    def _plan(self) -> None:
        self._has_planned, state, progress = True, self._engine.state, self._training.progress
        iterations = _max_iters(state) or (state.epoch_length or 0) * (state.max_epochs or 0)
        # Only if each iteration has been a step is it known how many there will be.
        progress.total_steps = iterations if iterations and progress.step == state.iteration else None

    # Its state

    def roots(self) -> dict[str, Any]:
        return roots_of(self._engine)

    def capture(self) -> dict[str, Any]:
        # The epoch's closing handlers may come next, and read it.
        return {"window": self._last_window, "output": _numbers_in(self._engine.state.output)}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self._last_window, self._output = saved["window"], saved["output"]

    def arrive(self, checkpoint: Checkpoint) -> None:
        engine, training, self._window = self._engine, self._training, 0
        engine.state.output, engine.last_event_name = self._output, Events.ITERATION_COMPLETED
        engine.state.epoch = training.progress.epoch + checkpoint.position["mid_epoch"]
        if training.passes.is_under_way:
            engine._dataloader_iter = training.passes
        else:
            engine._dataloader_iter = None
            engine._init_iter = None if checkpoint.ranks == training.hosted.worker.ranks.size else 0
        training.hosted.log_news(engine.state.metrics)
        if kept := checkpoint.path:
            training.hosted.worker.ranks.decide("the best checkpoint", lambda: self._files.put_best_back(kept))

    def stay_ended(self, checkpoint: Path) -> None:
        self._training.hosted.worker.ranks.decide("the last checkpoints", lambda: self._files.put_last_back(checkpoint))

    def enclose(self, staging: Staging) -> Enclose | None:
        return self._files.enclose(self._training.has_closed) if self._training.state.worker.ranks.leads else None

    def upgrade(self, checkpoint: Checkpoint, saved: Mapping[str, Any]) -> Upgrade:
        return first_release.ignite(self._engine, self._training, self.data.begin_pass, checkpoint, saved)


def _numbers_in(output: Any) -> Any:
    if type(output) in (list, tuple):
        return type(output)(map(_numbers_in, output))
    if isinstance(output, dict):
        return {key: _numbers_in(each) for key, each in output.items() if type(key) in (str, int)}
    return (output if type(output) in (float, int) else torch.tensor(float(output))) if is_number(output) else None


def _named(output: Any) -> Mapping[Any, Any]:
    if isinstance(output, list) and output and isinstance(output[0], dict):
        # MONAI has split the batch into samples, each with the batch's loss, and perhaps with a label that is a number.
        output = output[0]
    if not isinstance(output, dict):
        return {"loss": output}
    return {key: value for key, value in output.items() if key not in _MONAIS_DATA}


def _max_iters(state: object) -> int | None:
    """Ignite 0.5.2 has none."""
    return getattr(state, "max_iters", None)
