"""A Trainer's epochs: their batches, and then validation and the schedulers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from busrun.gate import NEVER
from busrun.state.exchange import ALONE, Exchange
from busrun.state.registry import Registry
from busrun.trainer.attached import TrainingSession
from busrun.trainer.driver import Loop
from busrun.trainer.evaluation_loop import EvaluationLoop
from busrun.trainer.limits import RunLimit
from busrun.trainer.loop_state import LoopState
from busrun.trainer.optimization import Schedules
from busrun.trainer.splits import TrainingData
from busrun.trainer.training_loop import TrainingLoop, check_had_batches
from busrun.worker.loop.driver import PARKED


@dataclass
class FitLoop:
    state: LoopState
    training: TrainingLoop
    evaluation: EvaluationLoop
    data: TrainingData
    schedules: Schedules
    limit: RunLimit
    registry: Callable[[], Registry]
    under_way: Literal["step", "epoch"] | None = None
    """What the worker has not counted yet."""

    def run(self, session: TrainingSession) -> Loop:
        progress = self.state.progress
        for epoch in session.epochs(self.limit.epochs):
            if epoch is PARKED:
                yield
                continue
            self.under_way = None
            self.state.fire("epoch_start")
            yield from self._batches(session)
            if session.is_cut_short():
                continue
            if isinstance(self.data.loader(), Iterator) and self.limit.epochs == NEVER:
                session.set_limits(progress.epoch + 1, NEVER)
            else:
                check_had_batches(progress)
            self.under_way = "epoch"
            self._close_epoch(session.ranks, session.recorder.keys)
        self.under_way = None

    def _batches(self, session: TrainingSession) -> Loop:
        data, self.under_way = self.data, "step"
        data.is_new = False
        batches = session.batches(data.loader(), self.training.optimization.accumulate, None)
        for _ in self.training.run(batches, session.recorder, self.schedules.each_step):
            yield
            if data.is_new:
                session.begin_batches_anew()
                break
        if data.is_new:
            yield from self._batches(session)

    def _close_epoch(self, ranks: Exchange, logged: set[str]) -> None:
        state, schedules = self.state, self.schedules
        results = {f"train_{name}": value for name, value in state.epoch_metrics.results(ranks).items()}
        state.epoch_metrics.reset()
        if split := self.data.validation_split():
            self.training.share_buffers()
            # Each forward pass of a sharded model takes all ranks, so they cannot have shares of different lengths.
            scores = self.evaluation.evaluate(split, None, ALONE if self.registry().is_sharded() else ranks)
            results |= {f"{split}_{name}": value for name, value in scores.items()}
        state.runner.metrics = results
        state.runner.log(results)
        for step_scheduler in schedules.each_epoch:
            step_scheduler()
        late = [each for each in schedules.on_metrics if each[1] not in results]
        schedules.step_on_metrics([each for each in schedules.on_metrics if each not in late], logged)
        state.fire("epoch_end")
        # Those hooks may be what logs it.
        schedules.step_on_metrics(late, logged)
