"""The fine-tune mode: a brief run beside the main one, which leaves that as it is but for the weights."""

from dataclasses import dataclass
from typing import Any

import torch

from busrun.state.modules import modes_kept
from busrun.state.randomness import derive_seed, randomness_kept
from busrun.trainer.attached import TrainingSession
from busrun.trainer.limits import RunLimit
from busrun.trainer.models import switch_to_training
from busrun.trainer.optimization import Optimization
from busrun.trainer.ranks import place_among_ranks
from busrun.trainer.splits import Splits
from busrun.trainer.training_loop import TrainingLoop, check_had_batches, learners


@dataclass
class FineTuner:
    training: TrainingLoop
    splits: Splits
    count: int = 0
    """Of the fine-tunings so far. It seeds the next."""

    def run(self, limit: RunLimit, data: Any, optimization: Optimization) -> dict[str, float]:
        training, state = self.training, self.training.state
        models = state.runner.models.values()
        training.replicate()
        own, training.optimization = training.optimization, optimization
        # A hook may call this between the batches of a step.
        gradients = {each: each.grad for module in learners(state.runner) for each in module.parameters()}
        self.count += 1
        try:
            with randomness_kept(), modes_kept(models), torch.enable_grad(), state.in_mode("fine_tune"):
                switch_to_training(models)
                torch.manual_seed(derive_seed(torch.initial_seed(), "fine_tune", self.count))
                return self._epochs(limit, self.splits.loader(data, True, place_among_ranks()))
        finally:
            training.optimization = own
            for parameter, gradient in gradients.items():
                parameter.grad = gradient

    def _epochs(self, limit: RunLimit, loader: Any) -> dict[str, float]:
        training, state = self.training, self.training.state
        with TrainingSession.alone() as session:
            state.progress, state.last_step = session.progress, 0
            session.set_limits(*limit)
            state.fire("fit_start")
            for _ in session.epochs(limit.epochs):
                state.epoch_metrics.reset()
                state.fire("epoch_start")
                for _ in training.run(session.batches(loader, training.optimization.accumulate, None), None, ()):
                    pass
                check_had_batches(session.progress)
                state.runner.metrics = state.epoch_metrics.results(session.ranks)
                state.fire("epoch_end")
            state.fire("fit_end")
            return state.epoch_metrics.results(session.ranks)
