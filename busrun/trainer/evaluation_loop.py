"""A pass over data that only scores."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from busrun.protocol.errors import BusrunError
from busrun.state.exchange import ALONE, Exchange
from busrun.trainer.driver import Loop
from busrun.trainer.loop_state import LoopState
from busrun.trainer.models import evaluating
from busrun.trainer.splits import Splits
from busrun.worker.loop.driver import PARKED


@dataclass
class EvaluationLoop:
    state: LoopState
    splits: Splits
    place: Callable[[], None]

    def evaluate(self, split: Any, steps: int | None, ranks: Exchange = ALONE) -> dict[str, float]:
        """Beside the run, and with no safe point."""
        state, splits = self.state, self.splits
        self.place()
        with evaluating(state.runner.models.values()), state.in_mode("evaluate"):
            loader = splits.loader(splits.name_to_score() if split is None else split, False, (ranks.rank, ranks.size))
            state.fire("fit_start")
            for _ in self.run(itertools.islice(loader, steps), lambda: False, ranks):
                pass
            state.fire("fit_end")
            return state.epoch_metrics.results(ranks)

    def run(self, batches: Iterable[Any], is_aborted: Callable[[], bool], ranks: Exchange) -> Loop:
        """One pass over a split. Its results are in the runner's `metrics`."""
        state, runner, is_main = self.state, self.state.runner, not self.state.trains
        timers, index = state.timers if is_main else None, 0
        state.epoch_metrics.reset()
        runner.samples = 0
        state.fire("epoch_start")
        if timers:
            timers.lap(None)
        for batch in batches:
            if batch is PARKED:
                yield
                continue
            state.take(batch, index)
            if timers:
                timers.lap("data")
            state.fire("batch_start")
            with state.autocast():
                state.fire("forward")
            if timers:
                timers.lap("forward")
            state.count(runner.loss)
            if state.wants_measures and is_main:
                state.measure()
            if is_main:
                state.last_step = state.progress.step + 1
            state.fire("batch_end")
            if timers:
                timers.lap(None)
            index, batch = index + 1, None
            runner.batch = runner.output = runner.loss = None
        runner.samples = 0
        if not is_aborted():
            if not any(ranks.gather("the end of a split", index)):
                raise BusrunError("the data to score gave no batch. An iterator is used up after one pass.")
            runner.metrics = state.epoch_metrics.results(ranks)
            state.fire("epoch_end")
            runner.metrics = state.epoch_metrics.results(ranks)
