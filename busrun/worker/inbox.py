"""What a worker does with the coordinator's messages. All of it runs on the link's thread.

That thread may queue a command, answer one, and knock at the gate. It needs no safe point for `stack`, a forced end, a
withdrawal, and an interrupt of a parked loop. It never touches the script's state, and the machine's only while the
loop is parked.
"""

import threading
import time
from collections.abc import Sequence

from busrun.protocol import arguments as orders
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import (
    Follower,
    Followers,
    Hello,
    Message,
    Offer,
    Order,
    Scores,
    Weights,
    Withdraw,
    new_id,
)
from busrun.transport.channel import Channel
from busrun.worker.control import Control
from busrun.worker.courier import download_modules
from busrun.worker.driver import LoopDriver
from busrun.worker.features.base import Feature
from busrun.worker.member import Member
from busrun.worker.orders import Task
from busrun.worker.stuck import describe_stacks, end_by_force


class Inbox:
    def __init__(
        self,
        member: Member,
        control: Control,
        driver: LoopDriver,
        features: Sequence[Feature],
        commands: list[str],
        departing: threading.Lock,
    ) -> None:
        """Whoever takes `departing` first says the worker's goodbye."""
        self._member, self._control, self._driver, self._features = member, control, driver, features
        self._commands, self._departing = commands, departing
        self._incarnation = member.crew.decide("the start", new_id)
        self._began = time.monotonic()
        self._training_thread = threading.get_ident()

    def hello(self) -> Hello:
        member = self._member
        options, settings = member.options, member.options.settings
        modules = list(member.registry.modules)
        follower = Follower(
            name=options.name, every=settings.every, modules=modules, scores_all=settings.score == "all"
        )
        return Hello(
            incarnation=self._incarnation,
            snapshot=member.snapshot(wait_for_values=False),
            commands=self._commands,
            token=options.launch.token,
            follower=follower if settings.follows and member.crew.leads else None,
            age=time.monotonic() - self._began,
            recent=member.orders.recent(),
            rescore=options.resume == "never" and member.progress.weights_step is None,
        )

    def report(self, only_if_changed: bool) -> None:
        self._member.report(only_if_changed)

    def cut_off(self) -> None:
        self._member.orders.forget_queued()

    def heard(self, message: Message) -> None:
        member = self._member
        for feature in self._features if member.crew.leads else ():
            feature.hear(message)
        match message:
            case Order():
                self._receive(message)
            case Withdraw() if not member.crew.leads:
                member.answer_again(message.id)
            case Withdraw():
                if member.orders.take_back(message.id):
                    member.answer(message.id, "withdrawn", "it had not come to a point where it could begin")
                elif not member.answer_again(message.id):
                    member.answer(message.id, "pending", "it is under way")
            case Followers() | Scores():
                if isinstance(message, Followers):
                    member.followers = message.followers
                assert member.link
                now = time.monotonic()
                offers = {each.weights.basis for each in member.link.outbox.pending() if isinstance(each, Offer)}
                member.news.append((message, now, offers))
                member.gate.knock()

    def _receive(self, order: Order) -> None:
        member = self._member
        if member.answer_again(order.id):
            return
        member.orders.note(order)
        try:
            task = Task(order.id, orders.parse_arguments(order.name, order.args), order.by)
        except BusrunError as error:
            member.answer(order.id, "refused", str(error))
            return
        if isinstance(task.arguments, orders.Stack):
            report = describe_stacks(self._training_thread) + self._control.trace.report()
            member.answer(order.id, result=report, wait=False)
        elif isinstance(task.arguments, orders.Terminate) and task.arguments.force:
            if self._departing.acquire(blocking=False):
                end_by_force(member, task, self._note_forced_end)
        elif member.crew.leads and not self._interrupt_parked(task):
            # The other ranks get it from this one, in one order with all else.
            self._enqueue(task)

    def _note_forced_end(self, reason: str) -> None:
        for feature in self._features:
            feature.note_forced_end(reason)

    def _interrupt_parked(self, task: Task) -> bool:
        """It is the one command that touches nothing of the script's."""
        member = self._member
        is_simple = task.arguments == orders.Interrupt() and member.crew.size == 1 and member.orders.is_empty()
        with self._driver.parking:
            if is_answered := self._driver.is_parked and is_simple:
                self._control.hold(f"it was interrupted by {task.by}", "interrupt")
                member.answer(task.id)
        return is_answered

    def _enqueue(self, task: Task) -> None:
        member, blob = self._member, getattr(task.arguments, "blob", None)
        weights = Weights(step=0, modules={"model": blob}) if blob else getattr(task.arguments, "weights", None)
        task.ready = weights is None

        def fetch(channel: Channel) -> None:
            assert weights
            task.modules, task.ready = download_modules(channel, weights), True
            member.gate.knock()

        def refuse(error: BusrunError) -> None:
            if member.orders.take_back(task.id):
                member.answer(task.id, "refused", str(error))

        if not member.orders.add(task):
            return
        if member.courier and weights:
            member.courier.send(fetch, refuse)
        else:
            member.gate.knock()
