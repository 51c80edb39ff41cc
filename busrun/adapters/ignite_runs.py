"""One call of an attached engine's `run`: the handlers that make it a worker."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ignite.engine import Engine, Events

from busrun.adapters.hosted import Hosted
from busrun.adapters.ignite_position import Position
from busrun.protocol.errors import BusrunError
from busrun.state.registry import Registry
from busrun.worker.loop.driver import Leave, LoopDriver
from busrun.worker.loop.evaluating import Evaluating
from busrun.worker.options import Options
from busrun.worker.safe_point import AFTER_BATCHES

_MONAIS_DATA = frozenset(("image", "label", "pred"))
_MONAIS_OUTPUT = _MONAIS_DATA | {"loss"}


class _EngineDriver(LoopDriver):
    # The engine counts an epoch's iterations in a variable of its own, which nothing can set back.
    lacks = frozenset({"abort"})


class _Run:
    hosted: Hosted

    def __init__(
        self, engine: Engine, options: Options, state: Mapping[str, Any], host: Callable[[Hosted], Hosted]
    ) -> None:
        self._engine, self._options, self._state, self._host = engine, options, state, host
        self._error: BaseException | None = None
        self._is_stopping = False

    @contextlib.contextmanager
    def _handling(self, handlers: Mapping[Any, Callable[[], None]]) -> Iterator[None]:
        """They are added only now, and so come after all of the script's."""
        with contextlib.ExitStack() as added:
            for event, handler in handlers.items():
                added.enter_context(self._engine.add_event_handler(event, self._guarded(handler)))
            try:
                yield
            finally:
                if self._is_stopping:
                    self._engine.state.batch = self._engine.state.output = None
        if error := self._error:
            self._error = None
            raise error

    def _guarded(self, handler: Callable[[], None]) -> Callable[..., None]:
        def guarded(*_arguments: object, **_keywords: object) -> None:
            try:
                if not self._is_stopping:
                    handler()
            except BaseException as error:
                # Raised once the engine has returned, since a handler of EXCEPTION_RAISED would swallow it.
                self._error = error
                self._stop(skip_completed=True)

        return guarded

    def _stop(self, skip_completed: bool) -> None:
        self._is_stopping = True
        self._engine.terminate(skip_completed=skip_completed)


class TrainerRun(_Run):
    is_interrupted = False
    """By the script's own `engine.interrupt()`, after which it calls `run` again."""

    def drive(self, run_engine: Callable[[], Any]) -> Any:
        self._has_completed = False
        handlers = {
            Events.STARTED: self._start,
            Events.EPOCH_STARTED: self._begin_epoch,
            Events.DATALOADER_STOP_ITERATION: lambda: self._position.begin_pass(),
            Events.TERMINATE_SINGLE_EPOCH: lambda: self._position.begin_pass(),
            Events.ITERATION_COMPLETED: self._end_iteration,
            Events.EPOCH_COMPLETED: self._end_epoch,
            Events.COMPLETED: self._complete,
        }
        with self._handling(handlers):
            result = run_engine()
        engine = self._engine
        self.is_interrupted = engine.last_event_name == Events.INTERRUPT
        if not (self.is_interrupted or self._is_stopping or self._has_completed or not hasattr(self, "hosted")):
            if engine.should_terminate:
                self._complete()
            else:
                self.hosted.leave(BusrunError("the engine has ended on an exception, which a handler has swallowed."))
        return result

    def _start(self) -> None:
        engine, state = self._engine, self._engine.state
        self._position = position = Position(engine, lambda cause: self.hosted.doubt(cause))
        # MONAI makes its scaler anew in each run.
        registry = Registry({"scaler": getattr(engine, "scaler", None), **self._state, "engine": position})
        self.hosted = hosted = self._host(Hosted(self._options, registry, _EngineDriver()))
        self._loop, self._run_state, progress = hosted.loop, hosted.loop.state, hosted.progress
        self._is_between_steps, self._has_planned = True, False
        if not hosted.begin(*(("steps", last) if (last := _max_iters(state)) else ("epochs", state.max_epochs or 1))):
            state.iteration, state.epoch = position.saved_iteration, progress.epoch + (progress.batch > 0)
            self._stop(skip_completed=True)
        elif not self._run_state.returning_to:
            progress.epoch_length = length = state.epoch_length
            hosted.loop.move_to(progress.step, state.epoch, state.iteration % length if length else 0)
            self._sync()
        elif position.go_back(progress.epoch, progress.batch):
            hosted.loop.begin_epoch()
        else:
            hosted.loop.arrive(restore=False)
            self._sync()

    def _begin_epoch(self) -> None:
        hosted, run_state = self.hosted, self._run_state
        hosted.progress.epoch_length = self._engine.state.epoch_length
        with hosted.session.signals.leaving_at_once() if run_state.returning_to else contextlib.nullcontext():
            self._position.begin_epoch()
        if run_state.returning_to:
            hosted.loop.arrive(restore=True)
            self._sync()
        hosted.loop.begin_step()

    def _end_iteration(self) -> None:
        hosted, engine, state = self.hosted, self._engine, self._engine.state
        progress = hosted.progress
        self._run_state.samples.add(self._position.count_batch())
        # The usual outputs come first, since a few microseconds are a percent of a small step.
        output: Any = state.output
        if type(output) is float:
            hosted.worker.recorder.log({"loss": output})
        elif type(output) is dict and output.keys() == _MONAIS_OUTPUT:
            hosted.worker.recorder.log({"loss": output["loss"]})
        else:
            hosted.log_numbers(_named(output))
        if state.metrics:
            hosted.log_news(state.metrics)
        if verify := hosted.session.verify:
            verify.note_batch(state.batch)
        self._is_between_steps = self._run_state.updated_in(progress.step + 1)
        self._loop.end_batch(self._is_between_steps)
        if not self._is_between_steps:
            return
        if progress.batch == 1 or not self._has_planned:
            self._plan()
        # An epoch's last step has its safe point after the closing handlers, which a restart would not make up for.
        is_last = progress.batch == state.epoch_length or state.iteration == _max_iters(state)
        if verify and verify.epoch_steps and progress.batch >= verify.epoch_steps and not is_last:
            engine.terminate_epoch()
        if not (is_last or engine.should_terminate or engine.should_terminate_single_epoch):
            if not hosted.pass_safe_point():
                self._stop(skip_completed=False)
            self._loop.begin_step()

    def _end_epoch(self) -> None:
        hosted, state = self.hosted, self._engine.state
        hosted.progress.filing_step = hosted.progress.step
        hosted.log_news(state.metrics)
        hosted.loop.end_epoch(state.epoch)
        if state.epoch == state.max_epochs:
            self._run_state.end_loop()
        if self._is_between_steps and not self._engine.should_terminate:
            self._sync()

    def _complete(self) -> None:
        engine, self._has_completed = self._engine, True
        if engine.should_terminate and engine.state.iteration != _max_iters(engine.state):
            self.hosted.loop.control.request_end("the script has terminated its engine")
        self.hosted.pass_safe_point(is_sync=True)

    def _plan(self) -> None:
        self._has_planned, state, progress = True, self._engine.state, self.hosted.progress
        iterations = _max_iters(state) or (state.epoch_length or 0) * (state.max_epochs or 0)
        # Only if each iteration has been a step is it known how many there will be.
        progress.total_steps = iterations if iterations and progress.step == state.iteration else None

    def _sync(self) -> None:
        if not self.hosted.pass_safe_point(is_sync=True):
            self._stop(skip_completed=False)
        elif self.hosted.progress.batch == 0:
            self._loop.begin_epoch()


class EvaluatorRun(_Run):
    def drive(self, run_engine: Callable[[], Any]) -> Any:
        """One run of the engine for each of the trainer's weights, or with no `follows`, one for its own."""
        self.hosted = hosted = self._host(Hosted(self._options, Registry(self._state), LoopDriver()))
        loops, result = hosted.session.loops, None
        assert isinstance(loops, Evaluating)
        handlers = {Events.ITERATION_COMPLETED: self._end_iteration, Events.COMPLETED: self._complete}
        try:
            for _ in loops.evaluations() if self._options.settings.follows else loops.own_weights():
                self._is_stopping = False
                with self._handling(handlers):
                    result = run_engine()
                if self._is_stopping:
                    # Or its next run would continue this one.
                    self._engine.state.max_epochs = None
                if hosted.has_left:
                    break
        except Leave as end:
            hosted.leave(end)
            self._engine.state.batch = self._engine.state.output = None
        return result

    def _end_iteration(self) -> None:
        progress = self.hosted.progress
        progress.step, progress.batch = progress.step + 1, progress.batch + 1
        progress.epoch_length = self._engine.state.epoch_length
        # The metrics' collectives come next, and a rank with more batches may yet be interrupted.
        is_last = progress.batch == progress.epoch_length and self.hosted.worker.ranks.size > 1
        if not (self.hosted.barrier(AFTER_BATCHES) if is_last else self.hosted.pass_safe_point()):
            self._stop(skip_completed=True)

    def _complete(self) -> None:
        if self.hosted.worker.ranks.leads:
            # Ignite's metrics have been combined over the ranks already.
            self.hosted.log_numbers(self._engine.state.metrics)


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
