"""What a worker does with the coordinator's messages. All of it runs on the link's thread.

That thread may queue a command, answer one, and knock at the gate. It needs no safe point for `stack`, a forced end, a
withdrawal, and an interrupt of a parked loop. It never touches the script's state, and the machine's only while the
loop is parked.
"""

import threading
import time
from collections.abc import Sequence

from busrun.protocol import arguments as commands
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Followers, Hello, Message, Offer, Order, Scores, Weights, Withdraw
from busrun.protocol.names import new_id
from busrun.protocol.snapshot import Follower
from busrun.transport.channel import Channel
from busrun.worker.commands import QueuedCommand
from busrun.worker.control import Control
from busrun.worker.features.base import Feature, overriding
from busrun.worker.link.stuck import describe_stacks, end_by_force
from busrun.worker.link.transfers import download_modules
from busrun.worker.states import Parked
from busrun.worker.worker import Worker


class Inbox:
    def __init__(
        self,
        worker: Worker,
        control: Control,
        features: Sequence[Feature],
        offered: list[str],
        departing: threading.Lock,
    ) -> None:
        """Whoever takes `departing` first says the worker's goodbye."""
        self._worker, self._control, self._features = worker, control, features
        self._hearing = overriding(features, "hear")
        self._offered, self._departing = offered, departing
        self._incarnation = worker.ranks.decide("the start", new_id)
        self._began = time.monotonic()
        self._training_thread = threading.get_ident()

    def hello(self) -> Hello:
        worker = self._worker
        options, settings = worker.options, worker.options.settings
        modules = list(worker.registry.modules)
        follower = Follower(
            name=options.name, every=settings.every, modules=modules, scores_all=settings.score == "all"
        )
        return Hello(
            incarnation=self._incarnation,
            snapshot=worker.snapshot(wait_for_values=False),
            commands=self._offered,
            token=options.launch.token,
            follower=follower if settings.follows and worker.ranks.leads else None,
            age=time.monotonic() - self._began,
            recent=worker.queue.recent(),
            rescore=options.resume == "never" and worker.progress.weights_step is None,
        )

    def tick(self) -> None:
        for feature in self._features:
            feature.tick()

    def report(self, only_if_changed: bool) -> None:
        self._worker.report(only_if_changed)

    def cut_off(self) -> None:
        self._worker.queue.forget_queued()

    def heard(self, message: Message) -> None:
        worker = self._worker
        if worker.ranks.leads and any([feature.hear(message) for feature in self._hearing]):  # noqa: C419
            return
        match message:
            case Order():
                self._receive(message)
            case Withdraw() if not worker.ranks.leads:
                worker.answer_again(message.id)
            case Withdraw():
                if worker.queue.take_back(message.id):
                    worker.answer(message.id, "withdrawn", "it had not come to a point where it could begin")
                elif not worker.answer_again(message.id):
                    worker.answer(message.id, "pending", "it is under way")
            case Followers() | Scores():
                if isinstance(message, Followers):
                    worker.followers = message.followers
                assert worker.link
                now = time.monotonic()
                offers = {each.weights.basis for each in worker.link.outbox.pending() if isinstance(each, Offer)}
                worker.news.append((message, now, offers))
                worker.gate.knock()

    def _receive(self, order: Order) -> None:
        worker = self._worker
        if worker.answer_again(order.id):
            return
        worker.queue.note(order)
        try:
            command = QueuedCommand(order.id, commands.parse_arguments(order.name, order.args), order.by)
        except BusrunError as error:
            worker.answer(order.id, "refused", str(error))
            return
        if isinstance(command.arguments, commands.Stack):
            # The loader's workers may be slow to answer.
            threading.Thread(target=self._give_stacks, args=(order.id,), name="busrun-stacks", daemon=True).start()
        elif isinstance(command.arguments, commands.Terminate) and command.arguments.force:
            if self._departing.acquire(blocking=False):
                end_by_force(worker, command, self._note_forced_end)
        elif worker.ranks.leads and not self._interrupt_parked(command):
            # The other ranks get it from this one, in one order with all else.
            self._enqueue(command)

    def _give_stacks(self, command: str) -> None:
        report = describe_stacks(self._training_thread) + self._control.trace.report()
        self._worker.answer(command, result=report, wait=False)

    def _note_forced_end(self, reason: str) -> None:
        for feature in self._features:
            feature.note_forced_end(reason)

    def _interrupt_parked(self, command: QueuedCommand) -> bool:
        """It is the one command that touches nothing of the script's."""
        worker = self._worker
        is_simple = command.arguments == commands.Interrupt() and worker.ranks.size == 1 and worker.queue.is_empty()
        with self._control.parking:
            if is_answered := isinstance(self._control.state.loop, Parked) and is_simple:
                self._control.hold(f"it was interrupted by {command.by}", "interrupt")
                worker.answer(command.id)
        return is_answered

    def _enqueue(self, command: QueuedCommand) -> None:
        worker, blob = self._worker, getattr(command.arguments, "blob", None)
        weights = Weights(step=0, modules={"model": blob}) if blob else getattr(command.arguments, "weights", None)
        command.ready = weights is None

        def fetch(channel: Channel) -> None:
            assert weights
            command.modules, command.ready = download_modules(channel, weights), True
            worker.gate.knock()

        def refuse(error: BusrunError) -> None:
            if worker.queue.take_back(command.id):
                worker.answer(command.id, "refused", str(error))

        if not worker.queue.add(command):
            return
        if worker.transfers and weights:
            worker.transfers.send(fetch, refuse)
        else:
            worker.gate.knock()
