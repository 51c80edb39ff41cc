"""`attach`, for an Ignite engine, and so for MONAI's trainers and evaluators."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from busrun.adapters.extras import needs_extra
from busrun.adapters.hosted import Adapter
from busrun.protocol.errors import UsageError
from busrun.protocol.lifecycle import Role
from busrun.state.registry import Registry
from busrun.worker.loop.stepper import check_count

with needs_extra("ignite", "ignite"):
    from ignite.engine import Engine

    from busrun.adapters.ignite_runs import EvaluatorRun, TrainerRun

__all__ = ["Attached", "attach"]


def attach(engine: Engine, *, state: Mapping[str, Any], role: Role | None = None, **keywords: Any) -> "Attached":
    """From now on, `engine.run` is a worker. It takes the keywords of `busrun.attach`.

    The role is "evaluator" for one of MONAI's evaluators, and otherwise "trainer" unless it is given.
    """
    if not isinstance(engine, Engine):
        raise UsageError(f"attach() takes an Ignite Engine or a MONAI workflow, not a {type(engine).__name__}.")
    if isinstance(getattr(engine.run, "__self__", None), Attached):
        raise UsageError("this engine is attached already. Attach it once, and call run() as often as you like.")
    if "engine" in Registry(state).pieces:
        raise UsageError("state['engine'] is one that attach() registers by itself. Leave it out.")
    monai = sys.modules.get("monai.engines")
    role = role or ("evaluator" if monai and isinstance(engine, monai.Evaluator) else "trainer")
    attached = Attached(engine, state, role, keywords)
    # Handlers alone could not tell of an exception without swallowing it, nor repeat an evaluator's run.
    engine.run = attached._run  # type: ignore[method-assign]
    return attached


class Attached(Adapter):
    """What `attach` returns. A script that needs none of its members can drop it."""

    def __init__(self, engine: Engine, state: Mapping[str, Any], role: Role, keywords: Mapping[str, Any]) -> None:
        super().__init__(role, keywords)
        self._engine, self._state = engine, state
        self._plain_run: Callable[..., Any] = engine.run
        self._interrupted: TrainerRun | None = None

    def log(self, mapping: Mapping[str, Any] | None = None, /, **values: Any) -> None:
        """From a handler: record more than the engine's own output and metrics, such as those of a validation."""
        if self._hosted and not self._hosted.has_left:
            self._hosted.worker.recorder.log({**(mapping or {}), **values})

    def declare_samples(self, count: int) -> None:
        """For a site: add to the samples that it has trained on in this round, in place of its loader's count."""
        check_count("declare_samples()", count, least=0)
        if self._hosted:
            self._hosted.session.declare_samples(int(count))

    def _run(self, *arguments: Any, **keywords: Any) -> Any:
        run_engine = functools.partial(self._plain_run, *arguments, **keywords)
        run: TrainerRun | EvaluatorRun
        if self._role == "trainer":
            run = self._interrupted or TrainerRun(self._engine, self._options(), self._state, self._host)
        else:
            run = EvaluatorRun(self._engine, self._options(), self._state, self._host)
        self._interrupted = None
        try:
            result = run.drive(run_engine)
        except BaseException as error:
            self._let_go(error)
            raise
        if isinstance(run, TrainerRun) and run.is_interrupted:
            self._interrupted = run
        else:
            self._let_go(None)
        return result
