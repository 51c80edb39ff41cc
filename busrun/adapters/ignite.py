"""`attach`, for an Ignite engine, and so for MONAI's trainers and evaluators."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from busrun.adapters.extras import needs_extra
from busrun.adapters.hosted import Adapter
from busrun.protocol.errors import UsageError
from busrun.protocol.lifecycle import Role

with needs_extra("ignite", "ignite"):
    from ignite.engine import Engine

    from busrun.adapters.ignite_evaluator import EvaluatorRun
    from busrun.adapters.ignite_trainer import TrainerRun

__all__ = ["Attached", "attach"]


def attach(
    engine: Engine, *, state: Mapping[str, Any] | None = None, role: Role | None = None, **keywords: Any
) -> "Attached":
    """From now on, `engine.run` is a worker. It takes the keywords of `busrun.attach`.

    The role is "evaluator" for one of MONAI's evaluators, and otherwise "trainer" unless it is given.
    """
    if not isinstance(engine, Engine):
        raise UsageError(f"attach() takes an Ignite Engine or a MONAI workflow, not a {type(engine).__name__}.")
    if isinstance(getattr(engine.run, "__self__", None), Attached):
        raise UsageError("this engine is attached already. Attach it once, and call run() as often as you like.")
    monai = sys.modules.get("monai.engines")
    role = role or ("evaluator" if monai and isinstance(engine, monai.Evaluator) else "trainer")
    attached = Attached(engine, state, role, keywords)
    # Handlers alone could not tell of an exception without swallowing it, nor repeat an evaluator's run.
    engine.run = attached._run  # type: ignore[method-assign]
    return attached


class Attached(Adapter):
    """What `attach` returns. A script that needs none of its members can drop it."""

    def __init__(
        self, engine: Engine, state: Mapping[str, Any] | None, role: Role, keywords: Mapping[str, Any]
    ) -> None:
        super().__init__(role, state, keywords)
        self._engine = engine
        self._plain_run: Callable[..., Any] = engine.run
        self._interrupted: TrainerRun | None = None

    def log(self, mapping: Mapping[str, Any] | None = None, /, **values: Any) -> None:
        """From a handler: record more than the engine's own output and metrics, such as those of a validation."""
        if self.hosted and not self.hosted.has_left:
            self.hosted.worker.recorder.log({**(mapping or {}), **values})

    def _run(self, *arguments: Any, **keywords: Any) -> Any:
        run_engine = functools.partial(self._plain_run, *arguments, **keywords)
        if self.role == "evaluator":
            return EvaluatorRun(self._engine, self).drive(run_engine)
        run, self._interrupted = self._interrupted or TrainerRun(self._engine, self), None
        result = run.drive(run_engine)
        self._interrupted = run if run.is_interrupted else None
        return result
