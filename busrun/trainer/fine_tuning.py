"""The fine-tune mode: a brief run beside the main one, which leaves that as it is but for the weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from busrun.protocol.scores import SAMPLES
from busrun.protocol.settings import LaunchNote, Settings
from busrun.state.modules import modes_kept
from busrun.state.randomness import derive_seed, randomness_kept
from busrun.state.registry import Registry
from busrun.trainer.learning import Learning, check_had_batches
from busrun.trainer.optimization import Optimization, fresh_optimizer
from busrun.trainer.ranks import place_among_ranks
from busrun.trainer.runs import RunLimit, limit_of
from busrun.worker.attachment import Attachment
from busrun.worker.options import Options
from busrun.worker.training import Training


class FineTuning(Learning):
    _fine_tunings = 0

    def fine_tune(
        self, max_epochs: int | None = None, *, steps: int | None = None, data: Any = "train", optimizer: Any = None
    ) -> dict[str, float]:
        """Train briefly with that mode's own hooks and optimizer, outside the run's counts and schedules.

        `optimizer` is one, a function that makes one from the parameters, or a dict of settings such as `lr` for a
        fresh copy of the run's. With no limit, it makes one epoch. Returns the last epoch's loss and metrics.
        """
        reach = limit_of(max_epochs, steps) or RunLimit(epochs=1)
        return self._driver.call(lambda: self._fine_tune(reach, data, optimizer))

    def _scorer(self, split: str, steps: int) -> Callable[[], object]:
        self._loader(split, trains=False)

        def score() -> dict[str, float]:
            count = self._fine_tunings
            try:
                with self._driver.aside():
                    if steps:
                        self.fine_tune(steps=steps)
                    return self._evaluate_and_count(split)
            finally:
                # It seeds later fine-tunings, and a round may be scored twice.
                self._fine_tunings = count

        return score

    def _evaluate_and_count(self, split: str) -> dict[str, float]:
        sizes: list[int] = []

        def count(_trainer: object) -> None:
            sizes.append(self.samples)

        if self._replicas:
            self._replicas.share_buffers()
        self.add_hook("batch_end", count, "evaluate")
        try:
            scores = self.evaluate(split)
        finally:
            self.remove_hook("batch_end", count, "evaluate")
        if place_among_ranks()[0] and not self._splits.is_taken_as_it_is(split):
            # Each rank has scored the whole split, whose samples count once.
            return {}
        # An `evaluate` of a subclass's own may fire no hook.
        return {**scores, SAMPLES: sum(sizes)} if sizes else scores

    def _fine_tune(self, reach: RunLimit, data: Any, optimizer: Any) -> dict[str, float]:
        self._place()
        if optimizer is None or (
            isinstance(optimizer, Mapping) and not any(hasattr(each, "step") for each in optimizer.values())
        ):
            optimizers = [fresh_optimizer(each, optimizer or {}) for each in self.optimizers.values()]
        else:
            optimizers = list(self._optimizers_from(optimizer).values())
        self._replicate()
        own = self._updates, self._progress, self._last_made
        self._updates = Optimization(optimizers, own[0].accumulate, own[0].clip_norm, self._new_scaler())
        # A hook may call this between the batches of a step.
        gradients = {each: each.grad for module in self._learners() for each in module.parameters()}
        self._fine_tunings += 1
        try:
            with randomness_kept(), modes_kept(self.models.values()), torch.enable_grad(), self._in_mode("fine_tune"):
                self._switch_to_training()
                torch.manual_seed(derive_seed(torch.initial_seed(), "fine_tune", self._fine_tunings))
                return self._tune(reach, self._loader(data, True, place_among_ranks()))
        finally:
            self._updates, self._progress, self._last_made = own
            for parameter, gradient in gradients.items():
                parameter.grad = gradient

    def _tune(self, reach: RunLimit, loader: Any) -> dict[str, float]:
        """On a worker of its own, which has no bus, no checkpoints and no signals."""
        alone = Options("fine_tune", "trainer", None, "auto", {}, Settings(signals=[]), LaunchNote())
        attachment = Attachment(alone, Registry({}))
        loops, progress = attachment.loops, attachment.member.progress
        assert isinstance(loops, Training)
        self._progress, self._last_made = progress, 0
        loops.sets_epoch = True
        loops.set_limits(*reach)
        try:
            self._fire("fit_start")
            for _ in loops.epochs(reach.epochs):
                self._tally.reset()
                self._fire("epoch_start")
                for _ in self._learn(loops.batches(loader, self._updates.accumulate, None), progress, None):
                    pass
                check_had_batches(progress)
                self.metrics = self._tally.results(attachment.member.crew)
                self._fire("epoch_end")
            self._fire("fit_end")
            results = self._tally.results(attachment.member.crew)
        except BaseException as error:
            attachment.leave(error)
            raise
        attachment.leave(None)
        return results
