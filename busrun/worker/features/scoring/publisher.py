"""A trainer's weights on their way to its evaluators. The loop pays for a copy, and for nothing else."""

import threading

from msgspec import Struct

from busrun.gate import NEVER
from busrun.notices import say
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Offer
from busrun.protocol.records import Mark
from busrun.protocol.snapshot import Follower
from busrun.state.modules import is_unbuilt
from busrun.state.weights import pack_weights
from busrun.transport.channel import Channel
from busrun.worker.features.scoring.queue import ScoringQueue
from busrun.worker.link.transfers import Parcel, upload_weights
from busrun.worker.worker import Worker


class Shipment(Struct):
    step: int
    basis: Mark
    parcel: Parcel
    followers: set[str]
    final: bool = False


class WeightPublisher:
    def __init__(self, worker: Worker, scoring_queue: ScoringQueue | None) -> None:
        self._worker = worker
        self._scoring_queue = scoring_queue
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
        return min(((self._worker.progress.step // every + 1) * every for every in intervals), default=NEVER)

    def offer_if_due(self) -> None:
        step = self._worker.progress.step
        is_new, self._last_step = step != self._last_step, step
        epoch_has_ended, self._epoch_has_ended = self._epoch_has_ended, False
        if is_new or epoch_has_ended:
            followers = self._followers()
            self._offer([x for x in followers if (is_new and step % x.every == 0 if x.every else epoch_has_ended)])

    def note_epoch_end(self) -> None:
        self._epoch_has_ended = True

    def offer_last_to(self, name: str) -> None:
        if self._last_queued.get(name) != self._worker.progress.step:
            self._offer([each for each in self._followers() if each.name == name])

    def pack_final(self, basis: Mark, copy: bool) -> Shipment | None:
        """All modules, whoever follows: an evaluator may still be starting. But a script's own bus ends with it."""
        worker = self._worker
        if not worker.link or (worker.options.is_hosting and not self._followers()):
            return None
        return self._packed(Shipment(worker.progress.step, basis, {}, set(), final=True), None, copy)

    def offer_final(self, shipment: Shipment | None) -> bool:
        """Waits while the coordinator is there. True if it has then stored these weights and all that went before."""
        if shipment is None:
            return False
        worker = self._worker
        if not (worker.link and worker.transfers and worker.link.is_expected_back()):
            if self._followers():
                say(
                    "the coordinator is away, so the final weights were not handed over. "
                    "Start this worker again to do so."
                )
            return False
        done = threading.Event()
        self.continue_from(worker.progress.step)
        self._ship(shipment)
        worker.transfers.send(lambda _: done.set(), lambda _: done.set())
        while not done.wait(0.1):
            if not worker.link.is_expected_back():
                say(
                    "the coordinator went away before it had the final weights. "
                    "Start this worker again to hand them over."
                )
                return False
        return bool(self._scoring_queue and self._scoring_queue.followers) and worker.link.drain()

    def _followers(self) -> list[Follower]:
        thorough = self._scoring_queue.followers if self._scoring_queue else {}
        return [*thorough.values(), *(each for each in self._worker.followers if each.name not in thorough)]

    def _offer(self, followers: list[Follower]) -> None:
        worker, step = self._worker, self._worker.progress.step
        thorough = [each for each in followers if self._scoring_queue and each.name in self._scoring_queue.followers]
        if self._scoring_queue and thorough:
            names = [each.name for each in thorough]
            self._last_queued |= dict.fromkeys(names, step)
            self._scoring_queue.add(step, worker.recorder.mark(), lambda: self._pack(thorough, copy=True), names)
        if others := [each for each in followers if each not in thorough]:
            shipment = Shipment(step, worker.recorder.mark(), {}, {each.name for each in others})
            if self._packed(shipment, others, copy=True):
                self._ship(shipment)

    def _pack(self, followers: list[Follower] | None, copy: bool) -> Parcel:
        keys = [
            key
            for key, module in self._worker.registry.modules.items()
            if (followers is None or any(each.wants(key) for each in followers)) and not is_unbuilt(module)
        ]
        return {key: pack_weights(weights, copy) for key, weights in self._worker.outgoing_weights(keys).items()}

    def _packed(self, shipment: Shipment, followers: list[Follower] | None, copy: bool) -> Shipment | None:
        try:
            shipment.parcel = self._pack(followers, copy)
        except BusrunError as error:
            self._complain(error)
            return None
        return shipment

    def _ship(self, shipment: Shipment) -> None:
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
        worker = self._worker
        taken: list[Shipment] = []

        def take() -> list[Shipment]:
            with self._lock:
                if self._waiting and not taken:
                    taken.append(self._waiting.pop(0))
            return taken

        def upload(channel: Channel) -> None:
            for shipment in take():
                weights = upload_weights(
                    channel, shipment.parcel, shipment.step, shipment.basis, worker.registry.modules
                )
                worker.deliver(Offer(weights=weights, followers=sorted(shipment.followers), final=shipment.final))

        def give_up(error: BusrunError) -> None:
            # One that stayed waiting would pass for having an errand, and so would each that replaced it.
            take()
            self._complain(error)

        assert worker.transfers
        worker.transfers.send(upload, give_up)

    def _complain(self, error: BusrunError) -> None:
        if str(error) != self._complaint:
            self._complaint = str(error)
            say(f"weights were not handed to the evaluators: {error}")
