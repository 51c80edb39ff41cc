"""An attached engine as an evaluator."""

import functools
from collections.abc import Callable
from typing import Any

from ignite.engine import Engine, Events

from busrun.adapters.hosted import Adapter
from busrun.adapters.ignite_engine import BORDERS, Handlers, roots_of
from busrun.found.interpreter import is_supported
from busrun.state.registry import Registry
from busrun.worker.finding import find_frameworks_state, found_registry
from busrun.worker.loop.driver import Answer, Leave
from busrun.worker.loop.evaluating import Evaluating
from busrun.worker.safe_point import AFTER_BATCHES
from busrun.worker.session import Session


class EvaluatorRun:
    def __init__(self, engine: Engine, adapter: Adapter) -> None:
        self._engine, self._adapter, self._handlers = engine, adapter, Handlers(engine)
        options, named = adapter.options(), adapter.named_state
        roots = functools.partial(roots_of, engine)
        found = find_frameworks_state(options, roots, BORDERS) if named is None or is_supported() else None
        registry = found_registry(found) if named is None else Registry(named)
        self._hosted = adapter.host(Session(options, registry, found=found))

    def drive(self, run_engine: Callable[[], Any]) -> Any:
        """One run of the engine for each of the trainer's weights, or with no `follows`, one for its own."""
        hosted, handlers, result = self._hosted, self._handlers, None
        loops = hosted.session.loops
        assert isinstance(loops, Evaluating)
        try:
            for _ in loops.evaluations() if hosted.worker.options.settings.follows else loops.own_weights():
                handlers.is_stopping = False
                with handlers.add({Events.ITERATION_COMPLETED: self._end_iteration, Events.COMPLETED: self._complete}):
                    result = run_engine()
                handlers.after_run()
                if handlers.is_stopping:
                    # Or its next run would continue this one.
                    self._engine.state.max_epochs = None
                if hosted.has_left:
                    break
        except Leave as end:
            self._engine.state.batch = self._engine.state.output = None
            self._adapter.let_go(end)
        except BaseException as error:
            self._adapter.let_go(error)
            raise
        self._adapter.let_go(None)
        return result

    def _end_iteration(self) -> None:
        progress = self._hosted.progress
        progress.step, progress.batch = progress.step + 1, progress.batch + 1
        progress.epoch_length = self._engine.state.epoch_length
        try:
            goes_on = self._pass_safe_point()
        except Leave as end:
            self._hosted.leave(end)
            goes_on = False
        if not goes_on:
            self._handlers.stop(skip_completed=True)

    def _pass_safe_point(self) -> bool:
        worker, progress, point = self._hosted.worker, self._hosted.progress, self._hosted.session.point
        # The metrics' collectives come next, and a rank with more batches may yet be interrupted.
        if progress.batch == progress.epoch_length and worker.ranks.size > 1:
            try:
                # A framework never parks, so it never yields.
                next(point.barrier(AFTER_BATCHES))
            except StopIteration as end:
                return bool(end.value)
        is_due = worker.gate.attention or worker.has_mail[0] or progress.step >= worker.gate.next_stop
        return not is_due or point.reach() is Answer.GO_ON

    def _complete(self) -> None:
        if self._hosted.worker.ranks.leads:
            # Ignite's metrics have been combined over the ranks already.
            self._hosted.log_numbers(self._engine.state.metrics)
