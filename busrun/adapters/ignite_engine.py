"""What a trainer and an evaluator both need of an Ignite engine: where its state is, and handlers that can fail."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine
from ignite.engine.deterministic import ReproducibleBatchSampler
from ignite.handlers import Checkpoint

from busrun.found.borders import Borders

BORDERS = Borders(
    packages=("ignite", "monai"),
    apart=("BaseLogger", "BasicTimeProfiler", "HandlersTimeProfiler", "TimeLimit", "Timer"),
    without={
        "Engine": (
            *("run", "set_data", "_run_once_on_dataset_as_gen", "_setup_dataloader_iter", "_setup_engine"),
            *("_setup_seed", "_dataloader_iter", "_init_iter", "_internal_run_generator", "last_event_name"),
            *("should_terminate", "should_terminate_single_epoch", "should_interrupt", "interrupt_resume_enabled"),
        ),
        "DiskSaver": ("remove", "dirname"),
        "State": ("batch", "output", "times"),
    },
)


def roots_of(engine: Any) -> dict[str, Any]:
    """Ignite's own steps keep the model and the optimizer in a closure."""
    step = engine._process_function
    is_ignites = inspect.isfunction(step) and step.__module__.startswith("ignite.")
    enclosed = inspect.getclosurevars(step).nonlocals if is_ignites else {}
    return {**enclosed, "engine": engine, "the classes that it may make": (ReproducibleBatchSampler, Checkpoint.Item)}


class Handlers:
    """They come after all of the script's. Their errors wait until the engine returns, past any handler for those."""

    def __init__(self, engine: Engine, passing: type[BaseException] | tuple[()] = ()) -> None:
        """What is `passing` is raised at once."""
        self.is_stopping = False
        self._engine, self._passing = engine, passing
        self._error: BaseException | None = None

    def add(self, handlers: Mapping[Any, Callable[[], None]]) -> contextlib.ExitStack:
        added = contextlib.ExitStack()
        for event, handler in handlers.items():
            added.enter_context(self._engine.add_event_handler(event, self._guarded(handler)))
        return added

    def stop(self, skip_completed: bool) -> None:
        self.is_stopping = True
        self._engine.terminate(skip_completed=skip_completed)

    def fail(self, error: BaseException) -> None:
        self._error = error
        self.stop(skip_completed=True)

    def after_run(self) -> None:
        if self.is_stopping:
            self._engine.state.batch = self._engine.state.output = None
        if error := self._error:
            self._error = None
            raise error

    def _guarded(self, handler: Callable[[], None]) -> Callable[..., None]:
        def guarded(*_arguments: object, **_keywords: object) -> None:
            try:
                if not self.is_stopping:
                    handler()
            except self._passing:
                raise
            except BaseException as error:
                self.fail(error)

        return guarded
