"""`Trainer`: its methods and hooks, and how its parts are put together."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from busrun.checkpoint.content import Content
from busrun.notices import say
from busrun.protocol.errors import BusrunError, UsageError
from busrun.protocol.snapshot import Best
from busrun.state.modules import TrainingFlags, modes_of, set_modes
from busrun.trainer.attached import TrainingSession
from busrun.trainer.fine_tuning import FineTuner
from busrun.trainer.fit_loop import FitLoop
from busrun.trainer.limits import RunLimit, limit_of
from busrun.trainer.loop_state import LoopState
from busrun.trainer.models import by_key, merge_weights, place_state
from busrun.trainer.optimization import Optimization, Schedules, optimizers_from
from busrun.trainer.progress_bar import progress_bar
from busrun.trainer.runner import Runner
from busrun.trainer.runs import Runs
from busrun.trainer.site_scoring import make_scorer
from busrun.trainer.splits import TrainingData
from busrun.trainer.training_loop import TrainingLoop, learners
from busrun.worker.finding import find_state
from busrun.worker.loop.stepper import check_count

# Attributes that the loop sets for its hooks, or that are settings of this process.
_NOT_CARRIED = frozenset(
    {"mode", "batch", "batch_index", "samples", "output", "loss", "outcome", "reason", "measures", "model"}
    | {"params", "_modes", "_given_keywords", "_shows_progress"}
)


class Trainer(Runner):
    """A training loop with hooks, alone or on a bus. docs/classes.md lists its keywords, which include `attach`'s."""

    _ROLE = "trainer"

    def __init__(
        self,
        *,
        optimizer: Any = None,
        scheduler: Any = None,
        schedule: str | Mapping[str, str] | None = None,
        regularizer: Callable[[nn.Module], torch.Tensor] | None = None,
        accumulate: int = 1,
        clip_norm: float | None = None,
        validate: str | bool = True,
        find_unused_parameters: bool = False,
        max_epochs: int | None = None,
        max_steps: int | None = None,
        **keywords: Any,
    ) -> None:
        limit = limit_of(max_epochs, max_steps) or RunLimit()
        check_count("accumulate", accumulate, least=1)
        if clip_norm is not None and not (isinstance(clip_norm, int | float) and clip_norm > 0):
            raise UsageError(f"clip_norm takes a number above 0, not {clip_norm!r}.")
        if regularizer is not None and not callable(regularizer):
            raise UsageError(f"regularizer takes a function of the model that returns a term, not {regularizer!r}.")
        if not isinstance(validate, str | bool | None):
            raise UsageError("validate takes a split's name or False. Put data in data={'train': ..., 'val': ...}.")
        self.optimizers: dict[str, Optimizer] = {}
        super().__init__(**keywords)
        self.optimizers = optimizers_from(self.build_optimizer() if optimizer is None else optimizer, learners(self))
        if not self.optimizers:
            raise UsageError("a Trainer needs an optimizer. Pass optimizer=, or override build_optimizer.")
        scheduler = self.build_scheduler() if scheduler is None else scheduler
        self.schedulers: dict[str, Any] = by_key("scheduler", scheduler, lambda each: hasattr(each, "state_dict"))
        self._regularizer = regularizer
        if regularizer is None:
            self._hooks.skip(Trainer.on_regularizer)
        self._modes: TrainingFlags = []

        state, data = self._loop_state, TrainingData(self._splits, validate)
        fp16 = self.device.type if state.dtype == torch.float16 else None
        optimization = Optimization(list(self.optimizers.values()), int(accumulate), clip_norm, fp16)
        self._schedules = Schedules(self.schedulers, schedule)
        self._training = TrainingLoop(state, optimization, find_unused_parameters)
        self._fit = FitLoop(state, self._training, self._evaluation, data, self._schedules, limit, self._registry)
        self._tuner = FineTuner(self._training, self._splits)
        self._runs = Runs(self._fit, self._lifecycle, self._options, self._place)
        self._driver.found = find_state(self._options(), False, self._roots, {id(self): _NOT_CARRIED})
        self._place()

    def build_optimizer(self) -> Any:
        """For a subclass that is given no `optimizer`. The models are on their device by then."""
        return None

    def build_scheduler(self) -> Any:
        """For a subclass that is given no `scheduler`."""
        return None

    def on_regularizer(self) -> None:
        """Add to `loss`."""
        if self._regularizer and self.loss is not None:
            term = self._regularizer(self.model)
            self.loss = self.loss + term
            self.log(regularizer=term)

    def on_backward(self) -> None:
        if self.loss is None:
            raise UsageError("there is no loss. Pass loss=, or set self.loss in on_forward.")
        if self._training.optimization.is_plain:
            self.loss.backward()
        else:
            self._training.optimization.backward(self.loss, self.samples)

    def on_update(self) -> None:
        """Unscale, clip, and step every optimizer. Once a step, after its last batch."""
        if self._training.optimization.is_plain:
            for optimizer in self._training.optimization.optimizers:
                optimizer.step()
        else:
            self._training.optimization.update()

    @property
    def optimizer(self) -> Optimizer:
        """The only one. While fine-tuning, that mode's own."""
        if len(self._training.optimization.optimizers) > 1:
            raise UsageError("there are several optimizers: take one from `optimizers` by its key.")
        return self._training.optimization.optimizers[0]

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        """With fp16: for an `on_backward` or an `on_update` of your own."""
        return self._training.optimization.scaler

    def log(self, mapping: Mapping[str, Any] | None = None, /, **values: Any) -> None:
        if self.mode != "train":
            super().log(mapping, **values)
            return
        values = {**(mapping or {}), **values}
        for _, metric in self._schedules.on_metrics:
            if metric in values:
                value = values[metric]
                self._schedules.latest[metric] = value.detach() if isinstance(value, torch.Tensor) else value
        if self._runs.recorder:
            self._runs.recorder.log(values)

    def run(
        self,
        max_epochs: int | None = None,
        *,
        max_steps: int | None = None,
        steps: int | None = None,
        data: Any = None,
        restart: bool = False,
    ) -> dict[str, float]:
        """Train until the run ends or is interrupted. Returns the last epoch's metrics; `outcome` says if it ended.

        Args:
            max_epochs: End after this many epochs in all. Repeating a number that was reached counts from 0 again.
            max_steps: End at this step.
            steps: Hold, and return, after this many more steps.
            data: A split's name, or data of any kind, to train on from now on.
            restart: Count from 0 again, and keep the checkpoints so far aside. The weights stay as they are.
        """
        given = limit_of(max_epochs, max_steps)
        if steps is not None:
            check_count("steps", steps, least=0)
        with self._driver.driving():
            if self.outcome == "terminated" and not restart:
                say(f"this run was terminated ({self.reason}), so it trains no further. restart=True starts another.")
                return self.metrics
            self._runs.prepare(given, steps, data, restart)
            with progress_bar(self._shows_progress, self._loop_state):
                self._driver.advance()
        return self.metrics

    def fine_tune(
        self, max_epochs: int | None = None, *, steps: int | None = None, data: Any = "train", optimizer: Any = None
    ) -> dict[str, float]:
        """Train briefly with that mode's own hooks and optimizer, outside the run's counts and schedules.

        `optimizer` is one, a function that makes one from the parameters, or a dict of settings such as `lr` for a
        fresh copy of the run's. With no limit, it makes one epoch. Returns the last epoch's loss and metrics.
        """
        limit = limit_of(max_epochs, steps, "steps") or RunLimit(epochs=1)

        def tune() -> dict[str, float]:
            self._place()
            own = self._training.optimization.with_optimizers(optimizer, self.optimizers.values(), learners(self))
            return self._tuner.run(limit, data, own)

        return self._driver.call(tune)

    def checkpoint(self) -> None:
        """Make a restore point at the next safe point: a checkpoint or, with no directory, a copy in memory."""

        def make() -> None:
            if self._lifecycle.is_attached:
                self._driver.asked.command = "checkpoint"
            elif self.outcome:
                raise BusrunError("this run has ended, and has its last checkpoint. save_model keeps later changes.")

        self._driver.request(make)

    def declare_samples(self, count: int) -> None:
        """From a hook of a site: add to the samples of this round, in place of its loader's count."""
        check_count("declare_samples()", count, least=0)
        if self.mode == "train" and (session := TrainingSession.of(self._driver)):
            session.declare_samples(int(count))

    @property
    def best(self) -> Best | None:
        """With early stopping: the best score so far, its step, and where its weights are."""
        return self._runs.best.score

    def load_best(self) -> None:
        """Put the weights that had the best score into the models."""

        def load() -> None:
            for key, weights in self._runs.best.modules().items():
                merge_weights(self._registry().modules[key], weights, None, strict=True)

        self._driver.call(load)

    # What a Runner leaves to its role

    def _place(self, device: torch.device | None = None) -> None:
        super()._place(device)
        place_state(self.optimizers.values())

    def _capture(self) -> dict[str, Any]:
        return self._runs.capture()

    def _roots(self) -> dict[str, Any]:
        """Where the search for found state begins."""
        hooks = {id(hook): hook for events in self._hooks.table.values() for each in events.values() for hook in each}
        roots: dict[str, Any] = {
            "self": self,
            **{f"data[{name!r}]": each for name, each in self._splits.sources().items()},
        }
        for hook in hooks.values():
            name = getattr(hook, "__name__", type(hook).__name__)
            roots[name + "'" * sum(each.rstrip("'") == name for each in roots)] = hook
        return roots

    def _carry(self, content: Content | None) -> None:
        self._runs.load(content)

    def _release(self) -> None:
        super()._release()
        self._fit.data.drop()
        self._training.replicas = None
        if self._driver.found:
            self._driver.found.let_go()
        for optimizer in self.optimizers.values():
            optimizer.zero_grad()

    def _abort(self) -> None:
        super()._abort()
        if self.outcome and not self._lifecycle.is_attached:
            raise BusrunError(f"this run has ended as {self.outcome}, so there is nothing to abort.")

    @contextlib.contextmanager
    def _surroundings(self) -> Iterator[None]:
        # While it was parked, the script may have called `eval()` to look at the model.
        if self._lifecycle.is_attached:
            set_modes(self._modes)
        with torch.enable_grad():
            yield
        self._modes = modes_of(self.models.values())

    def _scorer(self, split: str, steps: int) -> Callable[[], object]:
        return make_scorer(self, self._driver, self._tuner, split, steps)

    def _pieces(self) -> dict[str, Any]:
        pieces: dict[str, Any] = dict(self.models)
        has_weights = isinstance(self.loss_function, nn.Module) and list(self.loss_function.parameters())
        state = _TrainerState(self._loop_state, self._schedules, self._runs, self._tuner)
        own = {"loss": self.loss_function if has_weights else None, "scaler": self.scaler, "trainer": state}
        for suffix, group in (("optimizer", self.optimizers), ("scheduler", self.schedulers), ("state", own)):
            pieces |= {
                f"{key}_{suffix}" if key in pieces else key: each for key, each in group.items() if each is not None
            }
        return pieces


@dataclass
class _TrainerState:
    """What a Trainer's parts must remember. The keys are those of stored checkpoints."""

    state: LoopState
    schedules: Schedules
    runs: Runs
    tuner: FineTuner

    def state_dict(self) -> dict[str, Any]:
        return {
            "tally": self.state.epoch_metrics.state_dict(),
            "metrics": self.state.runner.metrics,
            "steering": {key: float(value) for key, value in self.schedules.latest.items()},
            "finished": self.runs.finished,
            "fine_tunings": self.tuner.count,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.state.epoch_metrics.load_state_dict(saved["tally"])
        self.state.runner.metrics, self.schedules.latest = saved["metrics"], saved["steering"]
        self.runs.finished_before, self.tuner.count = saved["finished"], saved["fine_tunings"]
