"""A worker whose loop is a framework's, and which is told of its steps."""

import numbers
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from busrun.notices import warn
from busrun.protocol.errors import UsageError
from busrun.protocol.lifecycle import Finish, Role
from busrun.state.registry import Registry
from busrun.worker.attach import options_from
from busrun.worker.loop.driver import Answer, Leave, LoopDriver
from busrun.worker.loop.interface import Loop
from busrun.worker.loop.limits import Unit
from busrun.worker.options import Options
from busrun.worker.own_bus import with_own_bus
from busrun.worker.session import Session
from busrun.worker.signals import is_worker_running

_used_directories: set[Path] = set()


class Hosted:
    def __init__(self, options: Options, registry: Registry, driver: LoopDriver) -> None:
        self.session = Session(with_own_bus(options, registry, None), registry, driver)
        self.worker = self.session.worker
        self.progress = self.worker.progress
        self.has_left = False
        self.outcome: Finish | None = None
        self._seen: dict[str, object] = {}

    @property
    def loop(self) -> Loop:
        return self.session.loop

    def begin(self, unit: Unit, limit: int) -> bool:
        """False if the run had ended, and the worker has left again."""
        try:
            self._warn_of_second_call()
            if self.loop.begin(unit, limit):
                return True
        except Leave as end:
            self.leave(end)
        except BaseException as error:
            self.leave(error)
            raise
        self.leave(None)
        return False

    def _warn_of_second_call(self) -> None:
        """Without busrun, a script's next fold or stage would train the weights that it has in memory."""
        if directory := self.worker.options.checkpoint_directory():
            if directory in _used_directories and self.loop.state.returning_to and self.worker.ranks.leads:
                warn(
                    "this process has trained this run before, and a second call goes on from its checkpoint, whose "
                    "weights replace those in memory. For another fold or stage, give the adapter another name= "
                    "(and another checkpoint_dir=, if it has one)."
                )
            _used_directories.add(directory)

    def doubt(self, cause: str) -> None:
        if self.worker.options.checkpoint_directory() and self.worker.ranks.leads:
            warn(f"a resume may not be exact: {cause}")

    def pass_safe_point(self, is_sync: bool = False) -> bool:
        """Whether the next step may be made. At an ending the worker leaves, which raises if a signal was the cause."""
        worker = self.worker
        if is_sync:
            worker.ranks.schedule()
        elif not (worker.gate.attention or worker.has_mail[0] or self.progress.step >= worker.gate.next_stop):
            return True
        try:
            return self.session.point.reach() is Answer.GO_ON
        except Leave as end:
            self.leave(end)
            return False

    def barrier(self, after: int) -> bool:
        """As a safe point that lasts until all ranks have come this far."""
        try:
            # A framework never parks, so it never yields.
            next(self.session.point.barrier(after))
        except StopIteration as end:
            return bool(end.value)
        except Leave as end:
            self.leave(end)
        return False

    def leave(self, error: BaseException | None) -> None:
        if not self.has_left:
            self.has_left = True
            state = self.session.leave(error)
            self.outcome = state if state == "completed" or state == "terminated" else None

    def log_numbers(self, values: Mapping[Any, Any]) -> None:
        """Frameworks keep images and text beside their metrics, which is no cause for a warning."""
        if scalars := {key: value for key, value in values.items() if _is_number(value)}:
            self.worker.recorder.log(scalars)

    def log_news(self, latest: Mapping[str, Any]) -> None:
        """From a table that keeps each metric's last value."""
        seen = self._seen
        news = {}
        for key, value in latest.items():
            if seen.get(key) is not value:
                seen[key] = value
                if _is_number(value):
                    news[key] = value
        if news:
            self.worker.recorder.log(news)


class Adapter:
    """What the script holds, before, during and after the framework's run."""

    def __init__(self, role: Role, keywords: Mapping[str, Any]) -> None:
        if keywords.get("order", "seeded") != "seeded":
            raise UsageError("order= is for a loop of your own or a Trainer. A framework's job loads in its own order.")
        self._role, self._keywords = role, keywords
        self._hosted: Hosted | None = None
        self._params = dict(self._options().params)
        self._outcome: Finish | None = None

    @property
    def params(self) -> dict[str, Any]:
        """The live values of the script's own params."""
        return self._params

    @property
    def outcome(self) -> Finish | None:
        """After the framework's call: how the run ended."""
        return self._hosted.outcome if self._hosted else self._outcome

    def _options(self) -> Options:
        # An evaluator that a trainer's handler runs must not take that trainer's name, bus or signals.
        is_guest = self._role == "evaluator" and is_worker_running()
        return options_from(self._role, **{**({"is_guest": True, "signals": ()} if is_guest else {}), **self._keywords})

    def _host(self, hosted: Hosted) -> Hosted:
        self._hosted, self._params = hosted, hosted.worker.tuning.params
        return hosted

    def _let_go(self, error: BaseException | None) -> None:
        """So that an adapter which outlives its run holds no tensor."""
        if hosted := self._hosted:
            try:
                hosted.leave(error)
            finally:
                self._hosted, self._outcome = None, hosted.outcome


def _is_number(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return value.size == 1 if isinstance(value, np.ndarray) else isinstance(value, numbers.Real)
