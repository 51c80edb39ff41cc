"""What an evaluator adds to the safe point: waiting for weights, and dropping an evaluation."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from busrun.notices import say
from busrun.protocol import arguments as orders
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Take, Weights
from busrun.transport.channel import Channel
from busrun.worker.courier import download_modules
from busrun.worker.evaluator_changes import EvaluatorChanges
from busrun.worker.member import Member
from busrun.worker.obeying import Ending
from busrun.worker.orders import Task
from busrun.worker.owner import Owner
from busrun.worker.safe_point import AFTER_EVALUATION, SafePoint
from busrun.worker.signals import Signals
from busrun.worker.tuning import Rate

_MOST_FAILED_DOWNLOADS = 3


@dataclass
class Job:
    weights: Weights | None
    """None for the weights that the evaluator holds already."""
    modules: dict[str, memoryview]
    task: Task | None = None
    """The `evaluate` that asked for it."""


class EvaluatorPoint(SafePoint):
    def __init__(self, member: Member, signals: Signals, owner: Owner | None) -> None:
        super().__init__(member, signals, owner)
        self.job: Job | None = None
        self.aborting: Task | None = None
        self._idle = False
        self._asked = False
        self._offered: Job | None = None
        self._no_more = False
        self._failures: list[BusrunError] = []
        self._changes = EvaluatorChanges(member)
        member.on_weights = self._fetch

    def open(self) -> None:
        if self.member.link:
            is_fresh = self.member.options.resume == "never"
            self._crew.together("the start", self._changes.forget if is_fresh else self._changes.restore)

    def next_job(self) -> Generator[Any, None, Job | None]:
        """Wait at the safe point for something to score. None means that the trainer's final weights are done."""
        self.job, self._idle = None, True
        try:
            yield from self.pass_through(is_meeting=True)
        finally:
            self._idle = False
        if self.job is None:
            self.job = self._take_offer()
        return self.job

    def take_late_abort(self) -> None:
        """One may have come after the evaluation's last safe point, and must still keep its scores back."""
        if self._crew.size > 1:
            self.wait_for_all(AFTER_EVALUATION)
        elif self.job and not self.aborting:
            self.aborting = self.member.orders.begin_next(lambda arguments: arguments == orders.Abort())

    def conclude(self) -> None:
        """Answer the orders that were waiting for the end of the evaluation."""
        job, abort = self.job, self.aborting
        self.job = self.aborting = None
        self._idle = True
        if job and job.task and abort:
            self.member.answer(job.task.id, "refused", f"the evaluation was aborted by {abort.by}")
        elif job and job.task:
            self._acknowledge(job.task)
        if abort:
            self._acknowledge(abort)
        self._idle = False

    def _take_offer(self) -> Job | None:
        crew, job = self._crew, self._offered
        fields = crew.decide("an evaluation", lambda: job and job.weights and job.weights.model_dump())
        if not fields:
            return None
        self._offered, self._asked = None, False
        weights = Weights.model_validate(fields)
        return Job(weights, {key: crew.spread("weights", job.modules[key] if job else None) for key in weights.modules})

    def _keep_set(self, params: dict[str, Any], rates: dict[str, Rate]) -> None:
        self._crew.together("set", lambda: self._changes.keep((), self.member.tuning.converted(params)))

    def _keep_state(self, keys: list[str], params: list[str]) -> None:
        if self.member.registry.is_sharded():
            raise BusrunError("an evaluator cannot keep changes to a sharded model")
        values = {key: each for key, each in self.member.tuning.params.items() if key in params}
        self._crew.together("a change", lambda: self._changes.keep(keys, values))

    def _save_ending(self, ending: Ending, checkpoint: bool) -> None:
        if self.member.link and ending.state != "preempted":
            self._changes.forget()

    def _do_what_is_due(self) -> None:
        if len(self._failures) >= _MOST_FAILED_DOWNLOADS:
            raise self._failures[-1]
        if self._idle and self._settings.follows and self._crew.leads and not self._asked:
            self._asked = True
            self.member.deliver(Take())

    def _find_obstacle(self) -> str | None:
        if not self._idle or self.job is not None or self._offered is not None or self._no_more:
            return None
        follows = self._settings.follows
        return f"it waits for weights from {follows}" if follows else "it follows no trainer, and waits for `evaluate`"

    def _must_return(self) -> bool:
        return self.aborting is not None

    def _can_begin(self, arguments: orders.Arguments) -> bool:
        if isinstance(arguments, orders.Evaluate):
            return self._idle and self.job is None and self._hold is None
        return super()._can_begin(arguments)

    def _obey_own(self, task: Task) -> None:
        if isinstance(task.arguments, orders.Evaluate):
            self.job = Job(task.arguments.weights, task.modules, task)
        elif isinstance(task.arguments, orders.Abort) and task.arguments.to is not None:
            raise BusrunError("an evaluator has no checkpoint to go back to: leave out --to")
        elif self._idle and self.job is None:
            self._acknowledge(task)
        else:
            self._cut_stepping_short("abort")
            self.aborting = task
            self.member.gate.attention = True

    def _fetch(self, weights: Weights | None) -> None:
        """On the link's thread."""
        member = self.member
        if weights is None:
            self._no_more = True
            member.gate.knock()
            return

        def download(channel: Channel) -> None:
            self._offered = Job(weights, download_modules(channel, weights))
            self._failures.clear()
            member.gate.knock()

        def try_again(error: BusrunError) -> None:
            say(f"cannot fetch the weights of step {weights.step}: {error}")
            self._failures.append(error)
            self._asked = False
            member.gate.knock()

        assert member.courier
        member.courier.send(download, try_again)
