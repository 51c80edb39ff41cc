"""A worker whose loop is a framework's, and which is told of its steps."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from busrun.protocol.errors import UsageError
from busrun.protocol.lifecycle import Finish, Role
from busrun.state.registry import Registry
from busrun.worker.attach import options_from
from busrun.worker.loop.stepper import check_count
from busrun.worker.options import Options
from busrun.worker.session import Session
from busrun.worker.signals import is_worker_running


class Hosted:
    def __init__(self, session: Session) -> None:
        self.session, self.worker, self.progress = session, session.worker, session.worker.progress
        self.has_left = False
        self.outcome: Finish | None = None
        self._seen: dict[str, object] = {}

    def leave(self, error: BaseException | None) -> None:
        """Raises if a signal was the cause."""
        if not self.has_left:
            self.has_left = True
            state = self.session.leave(error)
            self.outcome = state if state == "completed" or state == "terminated" else None

    def log_numbers(self, values: Mapping[Any, Any]) -> None:
        """Frameworks keep images and text beside their metrics, which is no cause for a warning."""
        if scalars := {key: value for key, value in values.items() if is_number(value)}:
            self.worker.recorder.log(scalars)

    def pass_over(self, values: Mapping[str, Any]) -> None:
        """They are no news."""
        self._seen |= values

    def log_news(self, latest: Mapping[str, Any]) -> None:
        """From a table that keeps each metric's last value."""
        seen = self._seen
        news = {}
        for key, value in latest.items():
            if seen.get(key) is not value:
                seen[key] = value
                if (type(value) is torch.Tensor and not value.ndim) or is_number(value):
                    news[key] = value
        if news:
            self.worker.recorder.log(news)


class Adapter:
    """What the script holds, before, during and after the framework's run."""

    def __init__(self, role: Role, state: Mapping[str, Any] | None, keywords: Mapping[str, Any]) -> None:
        if keywords.get("order") is not None:
            raise UsageError("order= is for a loop of your own or a Trainer. A framework's job loads in its own order.")
        Registry({} if state is None else state)
        self.role, self.named_state, self._keywords = role, state, keywords
        self.hosted: Hosted | None = None
        self.params = dict(self.options().params)
        """The live values of the script's own params."""
        self.outcome: Finish | None = None
        """After the framework's call: how the run ended."""
        self.stage_numbers: list[int] | None = None
        """If the parent of this process has counted the stage."""

    def declare_samples(self, count: int) -> None:
        """For a site: add to the samples that it has trained on in this round, in place of its loader's count."""
        check_count("declare_samples()", count, least=0)
        if self.hosted:
            self.hosted.session.declare_samples(int(count))

    def options(self) -> Options:
        # An evaluator that a trainer's handler runs must not take that trainer's name, bus or signals.
        is_guest = self.role == "evaluator" and is_worker_running()
        return options_from(self.role, **{**({"is_guest": True, "signals": ()} if is_guest else {}), **self._keywords})

    def asks_to_resume(self) -> bool:
        return self._keywords.get("resume") == "always"

    def host(self, session: Session) -> Hosted:
        self.hosted, self.params, self.outcome = Hosted(session), session.worker.tuning.params, None
        return self.hosted

    def let_go(self, error: BaseException | None) -> None:
        """So that an adapter which outlives its run holds no tensor."""
        if hosted := self.hosted:
            try:
                hosted.leave(error)
            finally:
                self.hosted, self.outcome = None, hosted.outcome


class TrainerAdapter(Adapter):
    def __init__(self, *, state: Mapping[str, Any] | None = None, role: str = "trainer", **keywords: Any) -> None:
        """It takes the keywords of `busrun.attach`."""
        if role != "trainer":
            raise UsageError(
                "this callback is for trainers. To score their weights, use busrun.attach(role='evaluator', ...) or "
                "busrun.Evaluator."
            )
        super().__init__("trainer", state, keywords)


def is_number(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return value.size == 1 if isinstance(value, np.ndarray) else isinstance(value, numbers.Real)
