"""`Run`: what a training script holds inside its `with` block."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any, Self, TypeVar

from busrun.protocol.errors import UsageError
from busrun.protocol.lifecycle import Finish
from busrun.protocol.snapshot import Best
from busrun.state.progress import Progress
from busrun.state.registry import Registry
from busrun.worker import current
from busrun.worker.features.scoring.stopping import BestSoFar
from busrun.worker.finding import find_state, found_registry
from busrun.worker.loop.driver import Leave, LoopDriver
from busrun.worker.loop.evaluating import Evaluating
from busrun.worker.loop.stepper import Batches, check_count, check_iterable
from busrun.worker.loop.training import Training
from busrun.worker.loop.wrapping import epochs_of, steps_of
from busrun.worker.options import Options
from busrun.worker.own_bus import with_own_bus
from busrun.worker.session import Session

Item = TypeVar("Item")


class Run:
    """A worker's side of the bus. Get one from `busrun.attach`, and use it in a `with` statement."""

    def __init__(self, options: Options, state: Mapping[str, Any] | None) -> None:
        self.params: dict[str, Any] = {}
        """The live values of the script's own params."""
        self.outcome: Finish | None = None
        """Once the loops are over: how the run ended."""
        self._pending: tuple[Options, Registry | None] | None = None
        self._session: Session | None = None
        self._progress = Progress()
        self._best = BestSoFar()
        self._configure(options, state)

    def __enter__(self) -> Self:
        self._open(LoopDriver())
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: TracebackType | None) -> bool:
        self._close(error)
        return isinstance(error, Leave)

    @property
    def step(self) -> int:
        """Steps completed."""
        return self._progress.step

    @property
    def epoch(self) -> int:
        """The epoch in progress, from 0."""
        return self._progress.epoch

    @property
    def batch(self) -> int:
        """Batches completed in this epoch."""
        return self._progress.batch

    @property
    def ends_step(self) -> bool:
        """True on the last batch of an accumulation window, the short last window included."""
        if self._session and isinstance(self._session.loops, Training):
            self._session.loops.look_ahead()
        return self._progress.ends_step

    @property
    def best(self) -> Best | None:
        """With early stopping: the best score so far, its step, and where its weights are."""
        return self._best.score

    def best_weights(self, key: str | None = None) -> dict[str, Any]:
        """The state dict that had the best score, of the model or of the module with this key. Also after the block."""
        return self._best.weights(key)

    def epochs(self, n: int) -> Iterator[int]:
        """Yield epoch numbers, from 0 or from where the run stopped, up to `n - 1`."""
        check_count("epochs()", n, least=0)
        return self._inside().loops.epochs(int(n))

    def batches(self, loader: Iterable[Item], accumulate: int = 1, until_step: int | None = None) -> Batches[Item]:
        """Yield the rest of this epoch's batches. A step is `accumulate` of them, and commands act between steps.

        With `until_step`, used without `epochs`, go through as many epochs as it takes to reach that step.
        """
        check_iterable(loader)
        check_count("accumulate", accumulate, least=1)
        if until_step is not None:
            check_count("until_step", until_step, least=0)
        return self._inside().loops.batches(loader, int(accumulate), None if until_step is None else int(until_step))

    def evaluations(self) -> Iterator[int]:
        """Wait for the trainer's weights, load them and yield their step. Ends after its final weights."""
        loops = self._inside().loops
        if not isinstance(loops, Evaluating):
            raise UsageError("evaluations() is for evaluators: attach with role='evaluator' and follows=.")
        return loops.evaluations()

    def log(self, mapping: Mapping[str, Any] | None = None, /, **values: Any) -> None:
        """Record numbers, or tensors of one element. Several values of one key in one step are averaged."""
        recorder = (self._session or self._inside()).recorder
        if mapping is not None:
            if isinstance(mapping, Mapping):
                values = {**mapping, **values}
            else:
                recorder.warn_once("a value with no name", "write log(loss=value) or log({'loss': value})")
        recorder.log(values)

    def mean(self, name: str, total: Any, count: Any) -> None:
        """Add to a score: totals and counts are summed, then divided."""
        self._inside().recorder.mean(name, total, count)

    def declare_samples(self, count: int) -> None:
        """For a site: add to the samples that it has trained on in this round, in place of its loader's count."""
        check_count("declare_samples()", count, least=0)
        self._inside().declare_samples(int(count))

    def terminate(self, reason: str = "the script asked for it") -> None:
        """Ask that the run end. This returns; the loop leaves the `with` block at its next safe point."""
        self._inside().control.request_end(str(reason))

    def _configure(self, options: Options, state: Mapping[str, Any] | None) -> None:
        self._pending = options, None if state is None else Registry(state)
        self.params.update(copy.deepcopy(options.params))

    def _open(self, driver: LoopDriver, blockless_caller: str | None = None) -> None:
        if self._pending is None:
            raise UsageError("this run has been used. Call busrun.attach again for another `with` block.")
        (options, registry), self._pending = self._pending, None
        found = find_state(options, is_needed=registry is None, blockless_caller=blockless_caller)
        registry = registry or found_registry(found)
        options = with_own_bus(options, registry, found)
        self._session = session = Session(options, registry, driver, found=found, params=self.params)
        self._progress, self._best = session.worker.progress, session.best
        current.runs.append(self)

    def _close(self, error: BaseException | None) -> None:
        # Let go of, so that a `run` which outlives its block holds no tensor.
        session, self._session, self.outcome = self._inside(), None, None
        current.runs.remove(self)
        state = session.leave(error)
        self.outcome = state if state == "completed" or state == "terminated" else None

    def _wrap_epochs(self, iterable: Any) -> Iterator[Any]:
        return epochs_of(iterable, self._training(), self._inside().loop.state)

    def _wrap_steps(self, given: Any, accumulate: int, _bare: Any) -> Iterator[Any]:
        return steps_of(given, accumulate, self._training())

    def _training(self) -> Training:
        if not isinstance(loops := self._inside().loops, Training):
            raise UsageError("epochs() and steps() are for trainers. An evaluator loops over run.evaluations().")
        return loops

    def _inside(self) -> Session:
        if self._session is None:
            raise UsageError("a run works only inside its block: `with busrun.attach(...) as run:`.")
        return self._session
