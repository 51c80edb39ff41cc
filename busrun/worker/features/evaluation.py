"""An evaluator's jobs: waiting for weights, and dropping an evaluation."""

from msgspec import Struct

from busrun.notices import say
from busrun.protocol import arguments as commands
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Message, Reply, Take, Weights
from busrun.transport.channel import Channel
from busrun.worker.commands import QueuedCommand
from busrun.worker.control import Control
from busrun.worker.features.base import Feature, Handlers
from busrun.worker.link.transfers import download_modules
from busrun.worker.requests import RankRequests
from busrun.worker.states import Applied, Deferred, Drop, Settled
from busrun.worker.worker import Worker

_MOST_FAILED_DOWNLOADS = 3


class Job(Struct):
    weights: Weights | None
    """None for the weights that the evaluator holds already."""
    modules: dict[str, memoryview]
    command: QueuedCommand | None = None
    """The `evaluate` that asked for it."""


class Evaluation(Feature):
    def __init__(self, worker: Worker, control: Control) -> None:
        self.job: Job | None = None
        self.is_idle = False
        """Whether the loop waits for something to score."""
        self._worker, self._ranks, self._control = worker, worker.ranks, control
        self._follows = worker.options.settings.follows
        self._asked = self._no_more = False
        self._aborted_by = ""
        self._offered: Job | None = None
        self._failures: list[BusrunError] = []

    def take_late_abort(self) -> None:
        """For a lone rank: one may have come after the last safe point, and must still keep the scores back."""
        is_open = self.job and not self._control.is_aborting
        if is_open and (command := self._worker.queue.begin_next(lambda arguments: arguments == commands.Abort())):
            self._drop(command)

    def conclude(self) -> None:
        """Answer the commands that were waiting for the end of the evaluation."""
        control, command = self._control, self.job and self.job.command
        self.job, self.is_idle = None, True
        if command and control.is_aborting:
            control.refuse(command.id, f"the evaluation was aborted by {self._aborted_by}")
        elif command:
            control.acknowledge(command.id)
        if control.is_aborting:
            control.send(Settled())
        self.is_idle = False

    def take_offer(self) -> Job | None:
        ranks, job = self._ranks, self._offered
        fields = ranks.decide("an evaluation", lambda: job and job.weights and job.weights.as_dict())
        if not fields:
            return None
        self._offered, self._asked = None, False
        weights = Weights.parse(fields)
        return Job(
            weights, {key: ranks.spread("weights", job.modules[key] if job else None) for key in weights.modules}
        )

    def handlers(self) -> Handlers:
        return {commands.Evaluate: self._evaluate, commands.Abort: self._abort}

    def can_begin(self, arguments: commands.Arguments) -> bool:
        return not isinstance(arguments, commands.Evaluate) or (self.is_idle and not (self.job or self._control.held))

    def act(self, news: None, requests: RankRequests) -> RankRequests:
        if len(self._failures) >= _MOST_FAILED_DOWNLOADS:
            raise self._failures[-1]
        if self.is_idle and self._follows and self._ranks.leads and not self._asked:
            self._asked = True
            self._worker.deliver(Take())
        return requests

    def obstacle(self) -> str | None:
        if not self.is_idle or self.job is not None or self._offered is not None or self._no_more:
            return None
        follows = self._follows
        return f"it waits for weights from {follows}" if follows else "it follows no trainer, and waits for `evaluate`"

    def hear(self, message: Message) -> None:
        if isinstance(message, Reply):
            self._fetch(message.weights)

    def _evaluate(self, command: QueuedCommand, evaluate: commands.Evaluate) -> Deferred:
        self.job = Job(evaluate.weights, command.modules, command)
        return Deferred()

    def _abort(self, command: QueuedCommand, abort: commands.Abort) -> Applied | Deferred:
        if abort.to is not None:
            raise BusrunError("an evaluator has no checkpoint to go back to: leave out --to")
        if self.is_idle and self.job is None:
            return Applied()
        self._control.stop_stepping("abort")
        self._drop(command)
        self._worker.gate.attention = True
        return Deferred()

    def _drop(self, abort: QueuedCommand) -> None:
        self._aborted_by = abort.by
        self._control.send(Drop(abort.id))

    def _fetch(self, weights: Weights | None) -> None:
        worker = self._worker
        if weights is None:
            self._no_more = True
            worker.gate.knock()
            return

        def download(channel: Channel) -> None:
            self._offered = Job(weights, download_modules(channel, weights))
            self._failures.clear()
            worker.gate.knock()

        def try_again(error: BusrunError) -> None:
            say(f"cannot fetch the weights of step {weights.step}: {error}")
            self._failures.append(error)
            self._asked = False
            worker.gate.knock()

        assert worker.transfers
        worker.transfers.send(download, try_again)
