"""An evaluator's loops, `evaluations` and `batches`."""

import itertools
import math
from collections.abc import Generator, Iterator
from typing import Any

from busrun.data.feed import length_of
from busrun.distributed.shares import unpadded
from busrun.gate import NEVER
from busrun.notices import say
from busrun.protocol.errors import BusrunError, UsageError
from busrun.protocol.messages import Scored, Weights
from busrun.protocol.names import listing
from busrun.state.modules import load_weights
from busrun.state.weights import unpack_weights
from busrun.worker.control import Control
from busrun.worker.features.evaluation import Evaluation, Job
from busrun.worker.loop.stepper import Batches, Stepper
from busrun.worker.safe_point import AFTER_BATCHES, AFTER_EVALUATION, SafePoint

_MOST_REPORTED_VALUES = 2000


class Evaluating:
    def __init__(self, point: SafePoint, control: Control, evaluation: Evaluation) -> None:
        self._point, self._control, self._evaluation = point, control, evaluation
        self._worker = point.worker
        self._progress = point.worker.progress
        self._stepper = Stepper(point, files_by_step=False, pass_counts=lambda: True)

    def evaluations(self) -> Iterator[int]:
        follows = self._worker.options.settings.follows
        # What was logged before, or by an evaluation that was left with `break`.
        self._conclude()
        if not self._worker.link:
            say("with no bus there is no trainer to follow, so the weights that this evaluator has are scored once.")
            yield from self.own_weights()
            return
        while job := (yield from self._next_job()):
            if not self._control.is_aborting:
                yield self._begin(job)
            self._conclude()
        if self._progress.weights_step is None:
            say(f"{follows} has ended, and has left no weights that this evaluator has not scored.")

    def own_weights(self) -> Iterator[int]:
        """One evaluation, of the weights that it has."""
        self._evaluation.job = job = Job(None, {})
        yield from self._point.pass_through()
        yield self._begin(job)
        self._conclude()

    def batches(self, loader: Any, accumulate: int, until_step: int | None) -> Batches[Any]:
        def start() -> Iterator[Any]:
            self._stepper.confirm_break()
            if not self._control.is_aborting:
                self._stepper.until = NEVER if until_step is None else until_step
                yield from self._stepper.run(iter(loader), self._progress.epoch_length, accumulate)
            # The code after the batches may have collectives, and a rank with more batches may yet be interrupted.
            if self._worker.ranks.size > 1 and not self._control.is_aborting:
                yield from self._point.barrier(AFTER_BATCHES)
            # The rest of an aborted evaluation's code still runs, and has nothing true to say.
            self._worker.recorder.muted = self._control.is_aborting

        loader = unpadded(loader)
        self._progress.batch, self._progress.epoch_length = 0, length_of(loader)
        return Batches(loader, start)

    def epochs(self, _count: int) -> Iterator[int]:
        raise UsageError("epochs() is for trainers. An evaluator loops over run.evaluations().")

    def finish(self) -> None:
        self._conclude()
        self._point.complete()

    def note_failure(self, _error: BaseException) -> None:
        self._stepper.undo_break()

    def _next_job(self) -> Generator[Any, None, Job | None]:
        """Wait at the safe point for something to score. None means that the trainer's final weights are done."""
        evaluation = self._evaluation
        evaluation.job, evaluation.is_idle = None, True
        try:
            yield from self._point.pass_through()
        finally:
            evaluation.is_idle = False
        evaluation.job = evaluation.job or evaluation.take_offer()
        return evaluation.job

    def _begin(self, job: Job) -> int:
        progress = self._progress
        if job.weights:
            self._load(job.weights, job.modules)
            self._worker.recorder.basis = job.weights.basis
            progress.weights_step = job.weights.step
        progress.filing_step = progress.weights_step = progress.weights_step or 0
        progress.batch = 0
        self._worker.report(only_if_changed=True)
        return progress.weights_step

    def _load(self, weights: Weights, contents: dict[str, memoryview]) -> None:
        own, trainer = self._worker.registry.modules, self._worker.options.settings.follows
        shared = own.keys() & contents.keys()
        if not shared:
            raise BusrunError(
                f"this evaluator's modules ({listing(own) or 'none'}) match none of {trainer}'s "
                f"({listing(weights.available) or 'none'}). Register the one to score under the trainer's key for it."
            )
        for key in sorted(shared):
            try:
                load_weights(own[key], unpack_weights(contents.pop(key)))
            except BusrunError as error:
                raise BusrunError(f"state[{key!r}] is not the model that {trainer} trains: {error}") from None

    def _publish(self) -> None:
        ranks, recorder = self._worker.ranks, self._worker.recorder
        others = ranks.gather("an evaluation's end", {} if ranks.leads else recorder.take_shares())[1:]
        if ranks.leads:
            for shares in others:
                for key, (total, weight) in shares.items():
                    recorder.mean(key, total, weight)
            recorder.flush(math.inf, wait=True)
        recorder.latest = ranks.decide("an evaluation's scores", lambda: recorder.latest)

    def _conclude(self) -> None:
        evaluation, recorder = self._evaluation, self._worker.recorder
        self._stepper.confirm_break()
        if self._worker.ranks.size > 1:
            self._point.wait_for_all(AFTER_EVALUATION)
        else:
            evaluation.take_late_abort()
        aborted = self._control.is_aborting
        if not aborted:
            self._publish()
        recorder.discard()
        values = dict(itertools.islice(recorder.take_delivered().items(), _MOST_REPORTED_VALUES))
        recorder.muted = False
        if job := evaluation.job:
            self._progress.epoch += not aborted
            self._progress.batch = 0
            if job.weights and self._worker.ranks.leads:
                self._worker.deliver(Scored(weights=job.weights, aborted=aborted, values=values))
        evaluation.conclude()
