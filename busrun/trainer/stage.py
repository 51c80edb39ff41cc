"""What hooks see and do: the models, the batch at hand, and a pass over data that only scores."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Literal

import torch
from torch import nn

from busrun.notices import warn
from busrun.protocol.errors import BusrunError, UsageError
from busrun.protocol.names import model_key, unknown
from busrun.state.exchange import ALONE, Exchange
from busrun.trainer.batches import PAIRS, count_samples, inputs_and_targets, to_device
from busrun.trainer.hooks import Hook, Hooks, Mode, Modes
from busrun.trainer.measures import Timers, count_flops, size_of
from busrun.trainer.metrics import EpochMetrics, name_metrics
from busrun.trainer.models import by_key, choose_device, evaluating, is_spread
from busrun.trainer.ranks import join_ranks
from busrun.trainer.splits import Loading, Share, Splits
from busrun.worker.owner import PARKED
from busrun.worker.progress import Progress
from busrun.worker.stepper import check_count

_PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_AT_HAND = ("mode", "batch", "batch_index", "samples", "output", "loss", "metrics", "_hooks_now", "_tally")


class Stage:
    _MAIN: ClassVar[Mode]

    def __init__(
        self,
        *,
        model: nn.Module | Mapping[str, nn.Module] | None = None,
        loss: Callable[[Any, Any], torch.Tensor] | None = None,
        data: Any = None,
        metrics: Any = None,
        batch_size: int = 32,
        shuffle: bool = True,
        num_workers: int = 0,
        device: str | torch.device | None = None,
        precision: Literal["fp32", "bf16", "fp16"] = "fp32",
        progress: bool | None = None,
        timers: bool = False,
        measure: bool = False,
    ) -> None:
        if precision not in _PRECISIONS:
            raise UsageError(unknown("precision", str(precision), _PRECISIONS))
        check_count("batch_size", batch_size, least=1)
        join_ranks(device)
        self._hooks = Hooks(type(self), self._MAIN)
        self._hooks.skip(Stage.on_batch_start, Stage.on_batch_end)
        self.models: dict[str, nn.Module] = by_key(
            "model", self.build_model() if model is None else model, lambda each: isinstance(each, nn.Module)
        )
        if not self.models:
            raise UsageError(f"a {type(self).__name__} needs a model. Pass model=, or override build_model.")
        self.device = choose_device(self.models.values(), device)
        self._is_on_cpu = self.device.type == "cpu"
        self.loss_function = loss
        self._place()
        self.metrics: dict[str, float] = {}
        """Of the last epoch or evaluation."""
        self.measures: dict[str, float] = {}
        self._metrics = name_metrics(metrics)
        self._data_builder = data if callable(data) and not hasattr(data, "__iter__") else None
        default_split = "train" if self._MAIN == "train" else "val"
        self._splits = Splits(
            None if self._data_builder else data, default_split, Loading(batch_size, shuffle, num_workers)
        )
        self._dtype = _PRECISIONS[precision]
        self._shows_progress, self._measures_wanted = progress, measure
        self._timers = Timers(self.device) if timers else None
        self._unusable: set[str] = set()
        self._progress = Progress()
        self._last_made = 0
        """The loop counts a step when the next is asked for, but its hooks see it done sooner."""

        self.mode: Mode = self._MAIN
        self.batch: Any = None
        self.batch_index = 0
        self.samples = 0
        self.output: Any = None
        self.loss: torch.Tensor | None = None
        self._hooks_now = self._hooks.busy[self._MAIN]
        self._tally = EpochMetrics(self._metrics, self.device)

    # To override

    def build_model(self) -> nn.Module | Mapping[str, nn.Module] | None:
        """For a subclass that is given no `model`."""
        return None

    def build_data(self) -> Any:
        """For a subclass that is given no `data`. It runs when the data is first needed, in one process at a time."""
        return self._data_builder() if self._data_builder else None

    def split_batch(self, batch: Any) -> tuple[Any, Any]:
        """The model's input, and the targets."""
        return batch if type(batch) in PAIRS and len(batch) == 2 else inputs_and_targets(batch)

    def on_forward(self) -> None:
        """Set `output` and `loss` from `batch`."""
        inputs, targets = self.split_batch(self.batch)
        self.output = self.model(inputs)
        if self.loss_function:
            self.loss = self.loss_function(self.output, targets)

    def on_fit_start(self) -> None: ...
    def on_epoch_start(self) -> None: ...
    def on_batch_start(self) -> None: ...
    def on_batch_end(self) -> None: ...
    def on_epoch_end(self) -> None: ...
    def on_fit_end(self) -> None: ...
    def on_interrupt(self) -> None: ...
    def on_resume(self) -> None: ...
    def on_terminate(self) -> None: ...

    # Hooks

    def add_hook(self, event: str, hook: Hook, mode: Modes = None) -> None:
        """Have `hook(self)` called after the event's other hooks: by default in the main mode only."""
        self._hooks.add(event, hook, mode)

    def replace_hook(self, event: str, hook: Hook, old: Hook | None = None, mode: Modes = None) -> None:
        """Put `hook` in the place of `old`, or of the class's own method: by default wherever that is."""
        self._hooks.replace(event, old, hook, mode)

    def remove_hook(self, event: str, hook: Hook | None = None, mode: Modes = None) -> None:
        """Take out `hook`, or the class's own method: by default wherever it is."""
        self._hooks.replace(event, hook, None, mode)

    # What hooks read

    @functools.cached_property
    def model(self) -> nn.Module:
        """The one under the key "model", or the only one."""
        return self.models[model_key(list(self.models))]

    @property
    def step(self) -> int:
        """Steps completed."""
        return max(self._progress.step, self._last_made)

    @property
    def epoch(self) -> int:
        """The epoch in progress, from 0."""
        return self._progress.epoch

    @property
    def seconds(self) -> dict[str, float]:
        """With `timers=True`: the time spent so far in each phase."""
        return dict(self._timers.totals) if self._timers else {}

    def log(self, mapping: Mapping[str, Any] | None = None, /, **values: Any) -> None:
        """Record numbers. While evaluating or fine-tuning, they join the result, weighted by the batch's samples."""
        for name, value in {**(mapping or {}), **values}.items():
            try:
                self._tally.add(name, value, self.samples or 1)
            except (TypeError, ValueError):
                # As in training, whose `on_forward` serves here too.
                if name not in self._unusable:
                    self._unusable.add(name)
                    warn(f"cannot log {name!r}: it is not one number. Such values are left out of the result.")

    # A batch

    def _fire(self, event: str) -> None:
        for hook in self._hooks_now[event]:
            hook(self)

    def _fire_main(self, event: str) -> None:
        for hook in self._hooks.busy[self._MAIN][event]:
            hook(self)

    def _place(self, device: torch.device | None = None) -> None:
        for module in (*self.models.values(), *self._other_modules()):
            if device or not is_spread(module):
                module.to(device or self.device)

    def _other_modules(self) -> list[nn.Module]:
        return [self.loss_function] if isinstance(self.loss_function, nn.Module) else []

    def _take(self, batch: Any, index: int) -> None:
        self.batch = batch if self._is_on_cpu else to_device(batch, self.device)
        self.batch_index, self.samples = index, count_samples(batch) or 1
        self.output = self.loss = None

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self._dtype) if self._dtype else contextlib.nullcontext()

    def _count(self, loss: Any) -> None:
        if loss is not None:
            self._tally.add("loss", loss, self.samples)
        if self._tally.has_metrics:
            self._tally.score(self.output, self.split_batch(self.batch)[1], self.samples)

    def _measure(self) -> None:
        self._measures_wanted, models = False, list(self.models.values())
        flops = count_flops(models, lambda: self.model(self.split_batch(self.batch)[0]), self.samples)
        self.measures = size_of(models) | flops

    # Evaluation

    def _loader(self, split: Any, trains: bool, share: Share = (0, 1)) -> Any:
        if isinstance(split, str):
            self._splits.build(self.build_data)
        return self._splits.loader(split, trains, share)

    def _default_split(self) -> str:
        self._splits.build(self.build_data)
        names = self._splits.names()
        return names[0] if len(names) == 1 else "test" if "test" in names and "val" not in names else "val"

    @contextlib.contextmanager
    def _in_mode(self, mode: Mode) -> Iterator[None]:
        """A hook may evaluate or fine-tune, and finds its own batch again afterwards."""
        before = {name: getattr(self, name) for name in _AT_HAND}
        self.mode, self._hooks_now, self._tally = mode, self._hooks.busy[mode], EpochMetrics(self._metrics, self.device)
        try:
            yield
        finally:
            vars(self).update(before)

    def _evaluate(self, split: Any, steps: int | None, ranks: Exchange = ALONE) -> dict[str, float]:
        self._place()
        with evaluating(self.models.values()), self._in_mode("evaluate"):
            loader = self._loader(self._default_split() if split is None else split, False, (ranks.rank, ranks.size))
            self._fire("fit_start")
            for _ in self._score(itertools.islice(loader, steps), lambda: False, ranks):
                pass
            self._fire("fit_end")
            return self._tally.results(ranks)

    def _score(
        self, batches: Iterable[Any], is_aborted: Callable[[], bool], ranks: Exchange
    ) -> Generator[None, None, None]:
        """One pass over a split. Its results are in `metrics`."""
        is_main = self._MAIN == "evaluate"
        timers, index = self._timers if is_main else None, 0
        self._tally.reset()
        self.samples = 0
        self._fire("epoch_start")
        if timers:
            timers.lap(None)
        for batch in batches:
            if batch is PARKED:
                yield
                continue
            self._take(batch, index)
            if timers:
                timers.lap("data")
            self._fire("batch_start")
            with self._autocast():
                self._fire("forward")
            if timers:
                timers.lap("forward")
            self._count(self.loss)
            if self._measures_wanted and is_main:
                self._measure()
            if is_main:
                self._last_made = self._progress.step + 1
            self._fire("batch_end")
            if timers:
                timers.lap(None)
            index, batch = index + 1, None
            self.batch = self.output = self.loss = None
        self.samples = 0
        if not is_aborted():
            if not any(ranks.gather("the end of a split", index)):
                raise BusrunError("the data to score gave no batch. An iterator is used up after one pass.")
            self.metrics = self._tally.results(ranks)
            self._fire("epoch_end")
            self.metrics = self._tally.results(ranks)
