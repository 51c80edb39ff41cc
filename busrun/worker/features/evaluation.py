"""An evaluator's jobs: waiting for weights, and dropping an evaluation."""

from dataclasses import dataclass

from busrun.notices import say
from busrun.protocol import arguments as orders
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Message, Reply, Take, Weights
from busrun.transport.channel import Channel
from busrun.worker.control import Control
from busrun.worker.courier import download_modules
from busrun.worker.features.base import Feature, Handlers
from busrun.worker.member import Member
from busrun.worker.orders import Task
from busrun.worker.states import Applied, Deferred, Drop, Settled
from busrun.worker.wishes import Wishes

_MOST_FAILED_DOWNLOADS = 3


@dataclass
class Job:
    weights: Weights | None
    """None for the weights that the evaluator holds already."""
    modules: dict[str, memoryview]
    task: Task | None = None
    """The `evaluate` that asked for it."""


class Evaluation(Feature):
    def __init__(self, member: Member, control: Control) -> None:
        self.job: Job | None = None
        self.is_idle = False
        """Whether the loop waits for something to score."""
        self._member, self._crew, self._control = member, member.crew, control
        self._follows = member.options.settings.follows
        self._asked = self._no_more = False
        self._aborted_by = ""
        self._offered: Job | None = None
        self._failures: list[BusrunError] = []

    def take_late_abort(self) -> None:
        """For a lone rank: one may have come after the last safe point, and must still keep the scores back."""
        is_open = self.job and not self._control.is_aborting
        if is_open and (task := self._member.orders.begin_next(lambda arguments: arguments == orders.Abort())):
            self._drop(task)

    def conclude(self) -> None:
        """Answer the commands that were waiting for the end of the evaluation."""
        control, task = self._control, self.job and self.job.task
        self.job, self.is_idle = None, True
        if task and control.is_aborting:
            control.refuse(task.id, f"the evaluation was aborted by {self._aborted_by}")
        elif task:
            control.acknowledge(task.id)
        if control.is_aborting:
            control.send(Settled())
        self.is_idle = False

    def take_offer(self) -> Job | None:
        crew, job = self._crew, self._offered
        fields = crew.decide("an evaluation", lambda: job and job.weights and job.weights.model_dump())
        if not fields:
            return None
        self._offered, self._asked = None, False
        weights = Weights.model_validate(fields)
        return Job(weights, {key: crew.spread("weights", job.modules[key] if job else None) for key in weights.modules})

    def handlers(self) -> Handlers:
        return {orders.Evaluate: self._evaluate, orders.Abort: self._abort}

    def can_begin(self, arguments: orders.Arguments) -> bool:
        return not isinstance(arguments, orders.Evaluate) or (self.is_idle and not (self.job or self._control.held))

    def act(self, news: None, wishes: Wishes) -> Wishes:
        if len(self._failures) >= _MOST_FAILED_DOWNLOADS:
            raise self._failures[-1]
        if self.is_idle and self._follows and self._crew.leads and not self._asked:
            self._asked = True
            self._member.deliver(Take())
        return wishes

    def obstacle(self) -> str | None:
        if not self.is_idle or self.job is not None or self._offered is not None or self._no_more:
            return None
        follows = self._follows
        return f"it waits for weights from {follows}" if follows else "it follows no trainer, and waits for `evaluate`"

    def hear(self, message: Message) -> None:
        if isinstance(message, Reply):
            self._fetch(message.weights)

    def _evaluate(self, task: Task, evaluate: orders.Evaluate) -> Deferred:
        self.job = Job(evaluate.weights, task.modules, task)
        return Deferred()

    def _abort(self, task: Task, abort: orders.Abort) -> Applied | Deferred:
        if abort.to is not None:
            raise BusrunError("an evaluator has no checkpoint to go back to: leave out --to")
        if self.is_idle and self.job is None:
            return Applied()
        self._control.stop_stepping("abort")
        self._drop(task)
        self._member.gate.attention = True
        return Deferred()

    def _drop(self, abort: Task) -> None:
        self._aborted_by = abort.by
        self._control.send(Drop(abort.id))

    def _fetch(self, weights: Weights | None) -> None:
        member = self._member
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
