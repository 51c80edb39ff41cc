"""Early stopping in a trainer: scores come in, the best weights are kept, and a verdict goes out."""

import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self, TypedDict

from msgspec import Struct, structs

from busrun.checkpoint.bests import Bests, Modules
from busrun.checkpoint.exports import read_best
from busrun.checkpoint.waiting import name_for
from busrun.notices import say, warn
from busrun.protocol.errors import BusrunError, UsageError
from busrun.protocol.messages import Score
from busrun.protocol.names import listing, model_key, nearest, unknown
from busrun.protocol.settings import EarlyStopping
from busrun.protocol.snapshot import Best
from busrun.state.plain import freeze, thaw
from busrun.state.staging import copy_to_cpu
from busrun.worker.features.scoring.patience import Count, High, count_score, highs_to_keep, verdict
from busrun.worker.worker import Worker

# A metric that is logged only now and then must not pass for a misspelling of another: val_loss is 0.67 like loss.
_SURELY_MISSPELT = 0.85


class StoppingSection(TypedDict):
    subject: Any
    count: dict[str, Any]
    weights: Any
    """The best ones, for a trainer that has no directory to keep them in."""


class BestSoFar(Struct):
    """Outlives the run."""

    score: Best | None = None
    frozen: Any = None
    """The weights, if they are not on disk."""

    def modules(self) -> Modules:
        if self.score and self.score.path:
            return read_best(Path(self.score.path))
        if self.frozen is None:
            cause = "its weights are gone" if self.score else "that needs early_stopping=, and a first score"
            raise BusrunError(f"there are no best weights: {cause}.")
        modules: Modules = thaw(self.frozen)
        return modules

    @classmethod
    def saved_in(cls, saved: Mapping[str, Any] | None) -> Self:
        if not (saved and saved["count"]["highs"]):
            return cls()
        high = High(*saved["count"]["highs"][-1])
        return cls(Best(metric=saved["subject"][1], value=high.value, step=high.step), saved["weights"])

    def weights(self, key: str | None) -> dict[str, Any]:
        modules = self.modules()
        if key is not None and key not in modules:
            raise UsageError(unknown("module", key, modules))
        return dict(modules[model_key(list(modules)) if key is None else key])


class Stopping:
    def __init__(
        self, rule: EarlyStopping, worker: Worker, bests: Bests | None, checkpoint_steps: Callable[[], Iterable[int]]
    ) -> None:
        self.rule = rule
        self.best = BestSoFar()
        self._worker = worker
        self._disk_thread = worker.disk_thread
        self._bests = bests
        self._checkpoint_steps = checkpoint_steps
        self._count = Count()
        self._has_warned = False
        if rule.evaluator is None:
            worker.recorder.watch(rule.metric)

    def verdict(self) -> str | None:
        return verdict(self.rule, self._count)

    def judge_own_score(self, total: float, weight: float) -> None:
        step, value = self._worker.progress.step, total / weight if weight else math.nan
        self._judge(step, value, name_for(step, self._worker.recorder.mark()), self._copy_weights)

    def wait_until_kept(self) -> None:
        best, shown = self._count.best, self.best.score
        if best and (shown is None or shown.step != best.step):
            self._disk_thread.wait()

    def judge(self, score: Score, weights: Callable[[], Modules]) -> None:
        if self.rule.metric not in score.values:
            raise UsageError(f"early_stopping: {score.evaluator}: {unknown('metric', self.rule.metric, score.values)}")
        self._judge(score.step, score.values[self.rule.metric], name_for(score.step, score.basis), weights)

    def judge_present_weights(self, score: Score) -> None:
        """By a score that another run has had for the same ones."""
        if score.step > self._count.last_step:
            copy = self._copy_weights()
            self.judge(score.replace(basis=self._worker.recorder.mark()), lambda: copy)

    def check_metric(self, is_last_chance: bool) -> None:
        """After an epoch, by when most scripts have logged all that they log."""
        metric, logged = self.rule.metric, self._worker.recorder.keys
        if self.rule.evaluator or self._count.last_step >= 0 or metric in logged:
            return
        is_like_another = nearest(metric, logged, _SURELY_MISSPELT) or any(metric in key for key in logged)
        if self._worker.progress.epoch > 0 and (is_last_chance or is_like_another):
            raise UsageError(f"early_stopping: {unknown('metric', metric, logged)}")
        self.warn_once(f"{metric!r} has not been logged so far. These have: {listing(logged) or 'none'}.")

    def warn_once(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"early stopping has no score to go by: {cause}")

    def capture(self) -> StoppingSection:
        count = self._count
        return {
            "subject": self._subject(),
            "count": {**structs.asdict(count), "highs": [tuple(each) for each in count.highs]},
            "weights": None if self._bests else self.best.frozen,
        }

    def restore(self, saved: StoppingSection | None, later: Iterable[Score], be_patient: bool) -> None:
        """`later` has the scores that may have come after the checkpoint, for steps before it."""
        self._disk_thread.wait()
        self._count, self.best.frozen = Count(), None
        if saved and saved["subject"] != self._subject():
            say("early stopping goes by another metric than before, so it counts afresh.")
        elif saved:
            highs = tuple(High(*each) for each in saved["count"]["highs"])
            self._count, self.best.frozen = Count(**{**saved["count"], "highs": highs}), saved["weights"]
        if be_patient and self.verdict():
            self._count = structs.replace(self._count, stale=0)
        for score in later:
            if score.evaluator == self.rule.evaluator and self.rule.metric in score.values:
                name = name_for(score.step, score.basis)
                self._count = count_score(self.rule, self._count, score.step, score.values[self.rule.metric], name)
        self._show(self._count.best)

    def tidy(self) -> None:
        """Once the run really goes on from what was restored: put the best of an abandoned branch aside."""
        if bests := self._bests:
            highs = self._count.highs
            self._disk_thread.do(lambda: bests.discard_unless_among([each.name for each in highs]))
            if highs and self.best.frozen is not None:
                # They have come with a loaded state.
                self._disk_thread.do(lambda: self._keep(highs, thaw(self.best.frozen)))
            self._disk_thread.do(lambda: self._file(bests, highs))
            # They may have come back from among the discarded.
            self._disk_thread.do(lambda: self._show(highs[-1] if highs else None))

    def _subject(self) -> list[str | None]:
        return [self.rule.evaluator, self.rule.metric, self.rule.mode]

    def _judge(self, step: int, value: float, name: str, weights: Callable[[], Modules]) -> None:
        before, self._count = self._count.best, count_score(self.rule, self._count, step, value, name)
        best = self._count.best
        if best is None or best == before:
            return
        # One copy in memory at a time.
        self._disk_thread.wait()
        highs = highs_to_keep(self._count.highs, self._checkpoint_steps())
        self._count = structs.replace(self._count, highs=highs)
        copy = weights() if self.rule.evaluator is None else None
        if self._bests:
            self._disk_thread.do(lambda: self._keep(highs, weights() if copy is None else copy))
        else:
            self._keep(highs, weights() if copy is None else copy)

    def _keep(self, highs: tuple[High, ...], modules: Modules) -> None:
        best = highs[-1]
        self.best.frozen = freeze(modules, "the best weights", lambda tensor, _: tensor)
        try:
            if self._bests:
                self._bests.add(best.name, Best(metric=self.rule.metric, value=best.value, step=best.step), modules)
                self._file(self._bests, highs)
                self.best.frozen = None
        except (OSError, BusrunError) as error:
            say(f"the best weights, of step {best.step}, are in memory only: {error}")
        self._show(best)

    def _file(self, bests: Bests, highs: tuple[High, ...]) -> None:
        bests.point_at(highs[-1].name if highs and bests.has(highs[-1].name) else None)
        bests.keep_only([each.name for each in highs])

    def _show(self, high: High | None) -> None:
        score = None
        if high:
            on_disk = self._bests and self._bests.has(high.name) and self.best.frozen is None
            path = str(self._bests.link) if self._bests and on_disk else None
            score = Best(metric=self.rule.metric, value=high.value, step=high.step, path=path)
        self.best.score = self._worker.best = score

    def _copy_weights(self) -> Modules:
        live = self._worker.whole_weights(list(self._worker.registry.modules))
        copy: Modules = copy_to_cpu(live, "the best weights")
        return copy
