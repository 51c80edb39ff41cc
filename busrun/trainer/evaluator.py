"""`Evaluator`: scores its own weights once, or a trainer's as they come."""

import contextlib
from collections.abc import Sequence
from typing import Any

from busrun.found.interpreter import is_supported
from busrun.found.state import FoundState
from busrun.gate import NEVER
from busrun.notices import say
from busrun.protocol.errors import UsageError
from busrun.trainer.attached import EvaluationSession
from busrun.trainer.driver import Loop
from busrun.trainer.models import evaluating
from busrun.trainer.progress_bar import progress_bar
from busrun.trainer.ranks import place_among_ranks
from busrun.trainer.runner import Runner
from busrun.worker.loop.driver import PARKED
from busrun.worker.loop.stepper import check_count
from busrun.worker.options import read_launch_note


class Evaluator(Runner):
    """An evaluation loop with hooks, alone or on a bus. docs/classes.md lists its keywords."""

    _ROLE = "evaluator"

    def __init__(
        self, *, split: str | Sequence[str] | None = None, max_steps: int | None = None, **keywords: Any
    ) -> None:
        if max_steps is not None:
            check_count("max_steps", max_steps, least=1)
        super().__init__(**keywords)
        self.split: str | None = None
        """The one that is being scored."""
        self._wanted, self._max_steps = split, max_steps
        self._asked: tuple[Any, ...] = ()
        # For `inspect`. Nothing of an evaluator's is saved.
        self._driver.found = FoundState((), lambda: {"self": self}, {id(self): ()}) if is_supported() else None

    @property
    def weights_step(self) -> int | None:
        """The trainer's step of the weights that it has."""
        return self._loop_state.progress.weights_step

    def run(
        self, split: Any = None, *, max_steps: int | None = None, steps: int | None = None, data: Any = None
    ) -> dict[str, float]:
        """Score until that is done or interrupted. Returns the last whole evaluation's metrics, if there was one.

        Args:
            split: The name of one, or a list of names. The metrics of all but the first get their split as a prefix.
            max_steps: Score no more batches than this of each split.
            steps: Hold, and return, after this many more batches.
            data: Data of any kind to score in place of a split.
        """
        for name, count in (("max_steps", max_steps), ("steps", steps)):
            if count is not None:
                check_count(name, count, least=1)
        with self._driver.driving():
            if self.outcome == "terminated":
                say(f"this evaluator was terminated ({self.reason}), so it scores no further.")
                return self.metrics
            self._place()
            asked = split, max_steps, data
            if not self._driver.loop:
                loaders = self._loaders(split or self._wanted, data)
                self._asked, self.metrics = asked, {}
                loop = self._lifecycle.with_fit_hooks(self._evaluations(loaders, max_steps or self._max_steps))
                self._driver.loop = self._lifecycle.run(self._options(), self._registry(), loop)
            elif any(
                now is not None and now is not then and not (isinstance(now, str | int | list) and now == then)
                for now, then in zip(asked, self._asked, strict=True)
            ):
                raise UsageError("an evaluation is interrupted. Finish it with run(), or drop it with abort().")
            done = self._loop_state.progress.step if self._lifecycle.is_attached else 0
            self._driver.asked.park_at = NEVER if steps is None else done + steps
            with progress_bar(self._shows_progress, self._loop_state):
                self._driver.advance()
        return self.metrics

    def _worker_keywords(self) -> dict[str, Any]:
        launch, own = read_launch_note(), self._given_keywords
        is_job = str(launch.config.get("job")).endswith(f":{type(self).__name__}")
        if is_job or launch.settings.get("follows") or any(own.get(key) for key in ("follows", "bus", "name")):
            return own
        # It may be part of a trainer's script, whose name, bus and signals are not its to take.
        return {"is_guest": True, "signals": (), **own}

    def _loaders(self, split: Any, data: Any) -> list[tuple[str | None, Any]]:
        share = (0, 1) if self._worker_keywords().get("is_guest") else place_among_ranks()
        if data is not None:
            return [(None, self._splits.loader(data, False, share))]
        names = [split or self._splits.name_to_score()] if split is None or isinstance(split, str) else split
        if not (isinstance(names, list | tuple) and all(isinstance(each, str) for each in names)):
            raise UsageError("split takes a name or a list of names. To score other data, pass it as data=.")
        return [(name, self._splits.loader(name, False, share)) for name in names]

    def _evaluations(self, loaders: list[tuple[str | None, Any]], most: int | None) -> Loop:
        session, state = EvaluationSession(self._driver), self._loop_state
        for step in session.evaluations():
            if step is PARKED:
                yield
                continue
            before = self.metrics
            results: dict[str, float] = {}
            for index, (self.split, loader) in enumerate(loaders):
                if session.is_aborted():
                    break
                batches = session.batches(loader, 1, None if most is None else state.progress.step + most)
                for _ in self._evaluation.run(batches, session.is_aborted, session.ranks):
                    # Part of an evaluation is no result.
                    self.metrics = before
                    yield
                results |= {f"{self.split}_{key}" if index else key: value for key, value in self.metrics.items()}
            self.metrics = before if session.is_aborted() else results
            if session.ranks.leads:
                session.recorder.log({**results, **self.measures, **(state.timers.take_laps() if state.timers else {})})

    def _surroundings(self) -> contextlib.AbstractContextManager[None]:
        return evaluating(self.models.values())
