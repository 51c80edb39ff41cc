"""What a Trainer and an Evaluator offer alike: hooks, control from their own process, state and weights."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Self, TypeVar

import torch
from msgspec import structs
from torch import nn

from busrun.checkpoint.content import Content
from busrun.checkpoint.exports import read_round, read_safetensors, write_safetensors
from busrun.files import user_path
from busrun.protocol.errors import UsageError
from busrun.protocol.lifecycle import Finish, Role
from busrun.protocol.names import model_key, unknown
from busrun.state.accelerators import free_cache
from busrun.state.registry import Registry
from busrun.state.staging import Staging
from busrun.trainer import stored
from busrun.trainer.attached import Lifecycle
from busrun.trainer.batches import PAIRS, inputs_and_targets
from busrun.trainer.driver import Driver
from busrun.trainer.evaluation_loop import EvaluationLoop
from busrun.trainer.hooks import Hook, Hooks, Mode, Modes, exposed_names
from busrun.trainer.loop_state import LoopState
from busrun.trainer.metrics import name_metrics
from busrun.trainer.models import NameFilter, by_key, choose_device, copy_weights, is_spread, merge_weights
from busrun.trainer.ranks import join_ranks
from busrun.trainer.splits import Loading, Splits
from busrun.worker.attach import KEYWORDS, options_from
from busrun.worker.loop.stepper import check_count
from busrun.worker.options import Options

Result = TypeVar("Result")
_PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Runner:
    _ROLE: ClassVar[Role]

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
        state: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        if strangers := keywords.keys() - KEYWORDS:
            raise UsageError(f"{type(self).__name__}: {unknown('keyword', min(strangers), self._keywords())}")
        self._given_keywords, self._extra_state, self._shows_progress = keywords, dict(state or {}), progress
        self.params: dict[str, Any] = dict(options_from(self._ROLE, **self._worker_keywords()).params)
        if precision not in _PRECISIONS:
            raise UsageError(unknown("precision", str(precision), _PRECISIONS))
        check_count("batch_size", batch_size, least=1)
        join_ranks(device)
        trains = self._ROLE == "trainer"
        self.mode: Mode = "train" if trains else "evaluate"
        self._hooks = Hooks(type(self), self.mode)
        self._hooks.skip(Runner.on_batch_start, Runner.on_batch_end)
        self.models: dict[str, nn.Module] = by_key(
            "model", self.build_model() if model is None else model, lambda each: isinstance(each, nn.Module)
        )
        if not self.models:
            raise UsageError(f"a {type(self).__name__} needs a model. Pass model=, or override build_model.")
        self.device = choose_device(self.models.values(), device)
        self.loss_function = loss
        self.metrics: dict[str, float] = {}
        """Of the last epoch or evaluation."""
        self.measures: dict[str, float] = {}
        self.batch: Any = None
        self.batch_index = self.samples = 0
        self.output: Any = None
        self.loss: torch.Tensor | None = None
        self.outcome: Finish | None = None
        self.reason: str | None = None

        self._data_builder = data if callable(data) and not hasattr(data, "__iter__") else None
        data, loading = None if self._data_builder else data, Loading(batch_size, shuffle, num_workers)
        self._splits = Splits(data, lambda: self.build_data(), "train" if trains else "val", loading)
        self._loop_state = LoopState(self, self._hooks, name_metrics(metrics), _PRECISIONS[precision], timers, measure)
        self._evaluation = EvaluationLoop(self._loop_state, self._splits, self._place)
        self._driver = Driver(
            self._loop_state.fire_main, self._surroundings, self._loop_state.at_safe_point, self._scorer
        )
        self._lifecycle = Lifecycle(self._loop_state, self._driver, self._release)
        self._place()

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
        return max(self._loop_state.progress.step, self._loop_state.last_step)

    @property
    def epoch(self) -> int:
        """The epoch in progress, from 0."""
        return self._loop_state.progress.epoch

    @property
    def seconds(self) -> dict[str, float]:
        """With `timers=True`: the time spent so far in each phase."""
        return dict(self._loop_state.timers.totals) if self._loop_state.timers else {}

    def log(self, mapping: Mapping[str, Any] | None = None, /, **values: Any) -> None:
        """Record numbers. While evaluating or fine-tuning, they join the result, weighted by the batch's samples."""
        self._loop_state.log({**(mapping or {}), **values})

    # Control

    def interrupt(self) -> None:
        """Make `run()` return at its next safe point. The next `run()` takes the next batch."""
        self._driver.interrupt()

    def terminate(self, reason: str = "the script asked for it") -> None:
        """End the run for good at its next safe point, and let go of its data and its GPU memory."""
        self._lifecycle.terminate(str(reason))

    def abort(self) -> None:
        """Discard a trainer's updates since its restore point, or an evaluator's partial metrics. `run()` returns."""
        self._driver.request(self._abort, is_abort=True)

    def apply(self, function: Callable[[Self], Result]) -> Result | None:
        """Run `function(self)` at a safe point and return its result. From a hook, it is only queued."""
        if self._driver.is_on_this_thread and self._driver.loop and not self._driver.is_at_safe_point:
            self._driver.request(lambda: function(self))
            return None
        return self._driver.call(lambda: function(self))

    def evaluate(self, split: Any = None, steps: int | None = None) -> dict[str, float]:
        """Score the present weights on a named split or on given data, and leave the run as it is."""
        if steps is not None:
            check_count("steps", steps, least=1)
        return self._driver.call(lambda: self._evaluation.evaluate(split, steps))

    # State and weights

    def state_dict(self) -> dict[str, Any]:
        """A copy, on the CPU, of all that it takes to continue."""
        return self._driver.call(self._capture)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned, onto this one's device. The next `run()` continues from there."""
        registry = self._registry()
        stored.check_state(state, registry)
        with self._driver.driving():
            self._driver.leave("its script loaded another state")
            self._place()
            registry.restore(state["state"])
            self._carry(state["run"])
            self.outcome = self.reason = None

    def state_bytes(self) -> bytes:
        if self._registry().is_sharded():
            raise UsageError("a sharded state has no bytes of its own. Use a checkpoint to move it.")
        return stored.to_bytes(self.state_dict())

    def load_state_bytes(self, content: bytes) -> None:
        self.load_state_dict(stored.from_bytes(content))

    def weights(self, only: NameFilter = None, *, key: str | None = None) -> dict[str, Any]:
        """A copy, on the CPU, of the model's weights whose names pass `only`: globs, prefixes or a function."""
        return self._driver.call(lambda: copy_weights(self._model_at(key), only))

    def update_weights(
        self, weights: Mapping[str, Any], only: NameFilter = None, strict: bool = True, *, key: str | None = None
    ) -> list[str]:
        """Merge in the weights that pass `only`, and return their names. `strict` wants all those, and no others."""
        return self._driver.call(lambda: merge_weights(self._model_at(key), weights, only, strict))

    def save_model(self, path: str | os.PathLike[str], round: int = 0, *, key: str | None = None) -> None:
        """Write the model's weights as safetensors, with the number of a round."""
        check_count("round", round, least=0)
        write_safetensors(self.weights(key=key), user_path(path), {"round": str(int(round))})

    def load_model(self, path: str | os.PathLike[str], *, key: str | None = None) -> int:
        """Load a safetensors file into the model. Returns its round, or 0 if it has none."""
        weights, round_number = read_safetensors(user_path(path)), read_round(user_path(path))
        self.update_weights(weights, key=key)
        return round_number

    # What each role decides

    def _surroundings(self) -> contextlib.AbstractContextManager[None]:
        raise NotImplementedError

    def _abort(self) -> None:
        if self._lifecycle.is_attached:
            self._driver.asked.command = "abort"

    def _scorer(self, split: str, steps: int) -> Callable[[], object] | None:
        return None

    def _pieces(self) -> dict[str, Any]:
        return dict(self.models)

    def _capture(self) -> dict[str, Any]:
        return stored.as_state(self._registry().capture(Staging()), None)

    def _carry(self, content: Content | None) -> None:
        """Take note of where a run has left off."""

    @classmethod
    def _keywords(cls) -> set[str]:
        own = (getattr(vars(base).get("__init__"), "__kwdefaults__", None) or () for base in cls.__mro__)
        return {*KEYWORDS, *itertools.chain.from_iterable(own)}

    def _worker_keywords(self) -> dict[str, Any]:
        return self._given_keywords

    # What the parts are given

    def _options(self) -> Options:
        exposed = {name: getattr(self, name) for name in exposed_names(type(self))}
        options = options_from(self._ROLE, **self._worker_keywords())
        functions = {name: self._called_aside(each) for name, each in {**exposed, **options.functions}.items()}
        return structs.replace(options, functions=functions, params=dict(self.params))

    def _called_aside(self, function: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(function)
        def called(**arguments: Any) -> object:
            with self._driver.aside():
                return function(**arguments)

        return called

    def _registry(self) -> Registry:
        pieces = self._pieces()
        if taken := pieces.keys() & self._extra_state.keys():
            raise UsageError(f"state= has the key {min(taken)!r}, which {type(self).__name__} uses itself.")
        return Registry(pieces | self._extra_state)

    def _place(self, device: torch.device | None = None) -> None:
        # An operator who has lent the GPU to someone else is the one to take it back.
        if device or not self._lifecycle.is_offloaded:
            for each in (*self.models.values(), self.loss_function, *self._extra_state.values()):
                if isinstance(each, nn.Module) and (device or not is_spread(each)):
                    each.to(device or self.device)

    def _release(self) -> None:
        self.batch = self.output = self.loss = None
        self._splits.drop()
        self._loop_state.epoch_metrics.reset()
        self._place(torch.device("cpu"))
        free_cache()

    def _model_at(self, key: str | None) -> nn.Module:
        if key is not None and key not in self.models:
            raise UsageError(unknown("model", key, self.models))
        return self.model if key is None else self.models[key]
