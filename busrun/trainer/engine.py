"""What a Trainer and an Evaluator share as workers: control from their own process, state and weights."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import nn

from busrun.files import user_path
from busrun.protocol.errors import UsageError
from busrun.protocol.lifecycle import Finish, Role
from busrun.protocol.names import unknown
from busrun.state.devices import free_cache
from busrun.state.exports import read_round, read_safetensors, write_safetensors
from busrun.state.registry import Registry
from busrun.state.staging import Staging
from busrun.trainer import stored
from busrun.trainer.driver import Driver, Loop
from busrun.trainer.hooks import exposed_names
from busrun.trainer.models import NameFilter, copy_weights, merge_weights
from busrun.trainer.stage import Stage
from busrun.worker.attach import KEYWORDS, options_from
from busrun.worker.attachment import Attachment
from busrun.worker.options import Options
from busrun.worker.safe_point import Leave
from busrun.worker.stepper import check_count

Result = TypeVar("Result")


class Engine(Stage):
    _ROLE: ClassVar[Role]

    def __init__(self, *, state: Mapping[str, Any] | None = None, **keywords: Any) -> None:
        if strangers := keywords.keys() - self._keywords():
            raise UsageError(f"{type(self).__name__}: {unknown('keyword', min(strangers), self._keywords())}")
        self._worker = {key: keywords.pop(key) for key in KEYWORDS & keywords.keys()}
        self._extra_state = dict(state or {})
        self.params: dict[str, Any] = dict(options_from(self._ROLE, **self._worker_keywords()).params)
        self._driver = Driver(self._fire_main, self._surroundings)
        self._driver.on_safe_point = self._at_safe_point
        super().__init__(**keywords)
        self.outcome: Finish | None = None
        self.reason: str | None = None
        self._is_terminating = False

    # Control

    def interrupt(self) -> None:
        """Make `run()` return at its next safe point. The next `run()` takes the next batch."""
        self._driver.interrupt()

    def terminate(self, reason: str = "the script asked for it") -> None:
        """End the run for good at its next safe point, and let go of its data and its GPU memory."""
        self._is_terminating = True
        self._driver.request(functools.partial(self._terminate, str(reason)))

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
        return self._driver.call(lambda: self._evaluate(split, steps))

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
        if self._driver.attachment:
            self._driver.command = "abort"

    def _pieces(self) -> dict[str, Any]:
        return dict(self.models)

    def _capture(self) -> dict[str, Any]:
        return stored.as_state(self._registry().capture(Staging()), None)

    def _carry(self, content: stored.Content | None) -> None:
        """Take note of where a run has left off."""

    def _at_safe_point(self) -> None:
        self._last_made = 0
        if self._timers:
            self._timers.lap(None)

    def _before_leaving(self, attachment: Attachment) -> None:
        """The run has ended in good order."""

    # The worker

    @classmethod
    def _keywords(cls) -> set[str]:
        own = (getattr(vars(base).get("__init__"), "__kwdefaults__", None) or () for base in cls.__mro__)
        return {*KEYWORDS, *itertools.chain.from_iterable(own)}

    def _worker_keywords(self) -> dict[str, Any]:
        return self._worker

    def _options(self) -> Options:
        exposed = {name: getattr(self, name) for name in exposed_names(type(self))}
        options = options_from(self._ROLE, **self._worker_keywords())
        functions = {name: self._called_aside(each) for name, each in {**exposed, **options.functions}.items()}
        return dataclasses.replace(options, functions=functions, params=dict(self.params))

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

    def _attached(self, options: Options, body: Callable[[Attachment], Loop]) -> Loop:
        """The `with` block of a plain loop."""
        driver = self._driver
        driver.make_room(options)
        attachment = driver.attachment = Attachment(options, self._registry(), driver)
        self._progress, self.params = attachment.member.progress, attachment.member.tuning.params
        self.outcome, self.reason, self._last_made = None, None, 0
        try:
            with contextlib.suppress(Leave):
                yield from body(attachment)
                attachment.loops.finish()
            ending = attachment.point.ending
            assert ending
            if ending.state == "completed" or ending.state == "terminated":
                self.outcome, self.reason = ending.state, ending.reason
            self._before_leaving(attachment)
        except BaseException as error:
            attachment.leave(error)
            raise
        finally:
            self.batch = self.output = self.loss = None
            self._last_made = 0
        attachment.leave(Leave())

    def _framed(self, attachment: Attachment, loop: Loop) -> Loop:
        """With the hooks at a run's two ends."""
        try:
            self._fire("fit_start")
            yield from loop
        except Leave:
            ending = attachment.point.ending
            assert ending
            if ending.state == "preempted":
                attachment.point.tell_owner(holds=True)
                raise
            self.outcome, self.reason = "terminated", ending.reason
            with self._driver.aside():
                self._fire("terminate")
                self._fire("fit_end")
            if self._is_terminating or ending.applied:
                self._let_go()
            raise
        self._fire("fit_end")

    def _terminate(self, reason: str) -> None:
        if attachment := self._driver.attachment:
            attachment.point.request_end(reason)
            return
        if self.outcome is None:
            self.outcome, self.reason = "terminated", reason
            self._fire("terminate")
        self.outcome, self.reason = "terminated", self.reason or reason
        self._let_go()

    def _let_go(self) -> None:
        self.batch = self.output = self.loss = None
        self._is_terminating = False
        self._splits.drop()
        self._tally.reset()
        self._place(torch.device("cpu"))
        free_cache()

    def _place(self, device: torch.device | None = None) -> None:
        attachment = self._driver.attachment
        # An operator who has lent the GPU to someone else is the one to take it back.
        if device or not (attachment and attachment.point.is_offloaded):
            super()._place(device)

    def _other_modules(self) -> list[nn.Module]:
        return [
            *super()._other_modules(),
            *(each for each in self._extra_state.values() if isinstance(each, nn.Module)),
        ]

    def _model_at(self, key: str | None) -> nn.Module:
        if key is not None and key not in self.models:
            raise UsageError(unknown("model", key, self.models))
        return self.model if key is None else self.models[key]
