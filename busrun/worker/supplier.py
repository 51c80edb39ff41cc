"""A trainer's weights on their way to its evaluators. The loop pays for a copy, and for nothing else."""

import threading
from dataclasses import dataclass

from busrun.notices import say
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Follower, Offer
from busrun.protocol.records import Mark
from busrun.state.modules import is_unbuilt
from busrun.state.weights import pack_weights
from busrun.transport.channel import Channel
from busrun.worker.courier import Parcel, upload_weights
from busrun.worker.gate import NEVER
from busrun.worker.member import Member
from busrun.worker.waitlist import Waitlist


@dataclass
class Shipment:
    step: int
    basis: Mark
    parcel: Parcel
    followers: set[str]
    final: bool = False


class Supplier:
    def __init__(self, member: Member, waitlist: Waitlist | None) -> None:
        self._member = member
        self._waitlist = waitlist
        self._lock = threading.Lock()
        self._waiting: list[Shipment] = []
        self._last_step = 0
        self._epoch_has_ended = False
        self._last_queued: dict[str, int] = {}
        self._complaint: str | None = None

    def continue_from(self, step: int) -> None:
        self._last_step, self._last_queued, self._epoch_has_ended = step, {}, False
        with self._lock:
            self._waiting.clear()

    def next_due(self) -> int:
        intervals = (each.every for each in self._followers() if each.every)
        return min(((self._member.progress.step // every + 1) * every for every in intervals), default=NEVER)

    def offer_if_due(self) -> None:
        step = self._member.progress.step
        is_new, self._last_step = step != self._last_step, step
        epoch_has_ended, self._epoch_has_ended = self._epoch_has_ended, False
        self._offer(
            [
                each
                for each in self._followers()
                if (is_new and step % each.every == 0 if each.every else epoch_has_ended)
            ]
        )

    def note_epoch_end(self) -> None:
        self._epoch_has_ended = True

    def offer_last_to(self, name: str) -> None:
        if self._last_queued.get(name) != self._member.progress.step:
            self._offer([each for each in self._followers() if each.name == name])

    def offer_final(self, basis: Mark) -> bool:
        """All modules, whoever follows: an evaluator may still be starting.

        Waits while the coordinator is there. True if it has then stored these weights and all that went before.
        """
        member = self._member
        if not (member.link and member.courier and member.link.is_expected_back()):
            if self._followers():
                say(
                    "the coordinator is away, so the final weights were not handed over. "
                    "Start this worker again to do so."
                )
            return False
        done = threading.Event()
        self.continue_from(member.progress.step)
        self._ship(Shipment(member.progress.step, basis, {}, set(), final=True), None)
        member.courier.send(lambda _: done.set(), lambda _: done.set())
        while not done.wait(0.1):
            if not member.link.is_expected_back():
                say(
                    "the coordinator went away before it had the final weights. "
                    "Start this worker again to hand them over."
                )
                return False
        return bool(self._waitlist and self._waitlist.followers) and member.link.drain()

    def _followers(self) -> list[Follower]:
        thorough = self._waitlist.followers if self._waitlist else {}
        return [*thorough.values(), *(each for each in self._member.followers if each.name not in thorough)]

    def _offer(self, followers: list[Follower]) -> None:
        member, step = self._member, self._member.progress.step
        thorough = [each for each in followers if self._waitlist and each.name in self._waitlist.followers]
        if self._waitlist and thorough:
            names = [each.name for each in thorough]
            self._last_queued |= dict.fromkeys(names, step)
            self._waitlist.add(step, member.recorder.mark(), lambda: self._pack(thorough, copy=True), names)
        if others := [each for each in followers if each not in thorough]:
            self._ship(Shipment(step, member.recorder.mark(), {}, {each.name for each in others}), others)

    def _pack(self, followers: list[Follower] | None, copy: bool) -> Parcel:
        keys = [
            key
            for key, module in self._member.registry.modules.items()
            if (followers is None or any(each.wants(key) for each in followers)) and not is_unbuilt(module)
        ]
        return {key: pack_weights(weights, copy) for key, weights in self._member.outgoing_weights(keys).items()}

    def _ship(self, shipment: Shipment, followers: list[Follower] | None) -> None:
        try:
            # The final weights need no copy, since the loop waits for them.
            shipment.parcel = self._pack(followers, copy=not shipment.final)
        except BusrunError as error:
            self._complain(error)
            return
        with self._lock:
            # Each evaluator has at most one copy waiting here, the newest, however slow the network is.
            for older in self._waiting:
                older.followers -= shipment.followers
            kept = [each for each in self._waiting if each.followers]
            has_errand = len(kept) < len(self._waiting)
            self._waiting = [*kept, shipment]
        if not has_errand:
            self._send_next()

    def _send_next(self) -> None:
        member = self._member
        taken: list[Shipment] = []

        def take() -> list[Shipment]:
            with self._lock:
                if self._waiting and not taken:
                    taken.append(self._waiting.pop(0))
            return taken

        def upload(channel: Channel) -> None:
            for shipment in take():
                weights = upload_weights(
                    channel, shipment.parcel, shipment.step, shipment.basis, member.registry.modules
                )
                member.deliver(Offer(weights=weights, followers=sorted(shipment.followers), final=shipment.final))

        def give_up(error: BusrunError) -> None:
            # One that stayed waiting would pass for having an errand, and so would each that replaced it.
            take()
            self._complain(error)

        assert member.courier
        member.courier.send(upload, give_up)

    def _complain(self, error: BusrunError) -> None:
        if str(error) != self._complaint:
            self._complaint = str(error)
            say(f"weights were not handed to the evaluators: {error}")
