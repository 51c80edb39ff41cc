"""A trainer's weights for the evaluators that must score every due step. They wait on its disk until then."""

import functools
import math
import time
from collections.abc import Callable, Collection, Iterable

from msgspec import Struct, field

from busrun.checkpoint.bests import Modules
from busrun.checkpoint.waiting import Label, WaitingWeights
from busrun.notices import say
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Followers, Offer, Score
from busrun.protocol.names import listing
from busrun.protocol.records import Mark
from busrun.protocol.snapshot import Follower
from busrun.state.weights import unpack_weights
from busrun.transport.channel import Channel
from busrun.worker.link.transfers import Parcel, upload_weights
from busrun.worker.worker import Worker

# However small they are: the coordinator goes through its whole list for each change.
MOST_WAITING = 1000
_RETRY_SECONDS = 5.0


class Item(Struct):
    label: Label
    owed: set[str]
    """The evaluators whose scores have yet to be counted."""
    parcel: Parcel | None = None
    """Until it is on disk."""
    scores: dict[str, Score] = field(default_factory=dict)
    is_sent: bool = False
    is_on_its_way: bool = False
    offered_at: float = -math.inf
    disk_error: OSError | None = None


class ScoringQueue:
    def __init__(self, worker: Worker, waiting_weights: WaitingWeights, judge: str | None) -> None:
        """`judge` is the evaluator that early stopping goes by."""
        self.followers: dict[str, Follower] = {}
        self.expected: list[str] = []
        self._worker = worker
        self._waiting_weights = waiting_weights
        self._disk_thread = worker.disk_thread
        self._judge = judge
        self._retry_at = 0.0
        self._items: list[Item] = []

    def open(self) -> None:
        self._items = [Item(label, set(label.evaluators)) for label in self._waiting_weights.labels()]
        self._recognize([*self._waiting_weights.evaluators(), *self._worker.options.launch.followers], ended=())

    def keep_only(self, is_current: Callable[[Mark], bool]) -> None:
        for item in self._items:
            if not is_current(item.label.basis):
                item.owed.clear()
        self._drop_settled()

    def add(self, step: int, basis: Mark, pack: Callable[[], Parcel], evaluators: list[str]) -> None:
        if done := [item for item in self._items if item.label.step == step]:
            evaluators = [name for name in evaluators if not any(name in item.owed for item in done)]
        if not evaluators:
            return
        # One copy in memory at a time.
        self._disk_thread.wait()
        parcel = pack()
        sizes = {key: sum(map(len, pieces)) for key, pieces in parcel.items()}
        item = Item(Label(step=step, basis=basis, sizes=sizes, evaluators=evaluators), set(evaluators), parcel)
        self._items = [*self._items, item]
        self._disk_thread.do(lambda: self._write(item))
        self._send(item)

    def take_news(self) -> None:
        while self._worker.news:
            message, heard_at, unanswered = self._worker.news.popleft()
            by_basis = {item.label.basis: item for item in self._items}
            for score in message.scores:
                if score.basis in by_basis:
                    by_basis[score.basis].scores[score.evaluator] = score
            if isinstance(message, Followers):
                self.expected = message.expected
                # One that the config has is about to start again, for a run that was given more epochs.
                planned = {each.name for each in self._worker.options.launch.followers}
                self._recognize(message.followers, {*message.terminated, *(set(message.completed) - planned)})
                queues = {name: set(marks) for name, marks in message.queues.items()}
                for basis, item in by_basis.items():
                    if basis not in unanswered and item.offered_at < heard_at:
                        # If it was sent just after all, the coordinator knows the repeat by its mark.
                        item.is_sent = all(basis in queues.get(name, ()) for name in item.owed - item.scores.keys())

    def count_scores(self, judge: Callable[[Score, Callable[[], Modules]], None]) -> None:
        """The judge's come in step order."""
        if not self._items:
            return
        is_next = True
        for item in self._items:
            if self._judge in item.owed and (is_next := is_next and self._judge in item.scores):
                self._count(item, judge)
            item.owed -= item.scores.keys() - {self._judge}
        self._drop_settled()

    def send_what_is_unsent(self, is_last_chance: bool = False) -> None:
        if is_last_chance or time.monotonic() >= self._retry_at:
            for item in self._items:
                if not (item.is_sent or item.is_on_its_way):
                    self._send(item)

    def write_what_is_unwritten(self) -> Callable[[], None]:
        """No restart from a later checkpoint would make these again. Returns a check for when the disk is done."""
        items = [item for item in self._items if item.parcel is not None]
        for item in items:
            self._disk_thread.do(functools.partial(self._write, item))

        def check() -> None:
            if error := next((item.disk_error for item in items if item.owed and item.disk_error), None):
                raise error

        return check

    def is_all_sent(self) -> bool:
        return all(item.is_sent for item in self._items)

    def let_go(self, but_for: str | None) -> None:
        """At the end of the run, once the coordinator has its own copies."""
        for item in self._items:
            item.owed &= {but_for}
        self._drop_settled()

    def steps_owed_to(self, evaluator: str) -> list[int]:
        return [item.label.step for item in self._items if evaluator in item.owed]

    def obstacle(self) -> str | None:
        """Why no further step may be made."""
        if not self._items:
            return None
        most, size = self._worker.options.settings.max_backlog, sum(sum(i.label.sizes.values()) for i in self._items)
        cause = next(
            (f"cannot be written ({item.disk_error.strerror})" for item in self._items if item.disk_error), None
        )
        if size > most:
            from rich import filesize

            cause = f"have passed max_backlog, which is {filesize.decimal(most)}"
        elif len(self._items) >= MOST_WAITING:
            cause = f"have reached {MOST_WAITING} steps"
        if cause is None:
            return None
        owed = self._items[0].owed
        absent = owed - set(self.expected)
        way_out = f". Start {listing(absent)}, and terminate it if it is no longer wanted" if absent else ""
        if not (self._worker.link and self._worker.link.joined):
            way_out = ". Start the coordinator"
        folder = self._waiting_weights.path
        return f"it waits for {listing(owed)} to catch up: the unscored weights in {folder} {cause}{way_out}"

    def _recognize(self, followers: Iterable[Follower], ended: Collection[str]) -> None:
        known = self.followers | {each.name: each for each in followers}
        kept = {
            name: each for name, each in known.items() if (each.scores_all or name == self._judge) and name not in ended
        }
        if kept != self.followers:
            self.followers = kept
            self._disk_thread.do(lambda: self._waiting_weights.write_evaluators(list(kept.values())))
        for item in self._items:
            # One that has scored and then ended still has its say.
            item.owed &= kept.keys() | item.scores.keys()

    def _count(self, item: Item, judge: Callable[[Score, Callable[[], Modules]], None]) -> None:
        assert self._judge
        score, follower = item.scores[self._judge], self.followers.get(self._judge)

        def weights() -> Modules:
            return {
                key: unpack_weights(memoryview(bytearray().join(pieces)))
                for key, pieces in self._parcel(item).items()
                if follower is None or follower.wants(key)
            }

        judge(score, weights)
        self._disk_thread.do(lambda: self._waiting_weights.add_score(score))
        item.owed.remove(self._judge)

    def _drop_settled(self) -> None:
        for item in self._items:
            if not item.owed:
                self._disk_thread.do(lambda label=item.label: self._waiting_weights.remove(label))  # type: ignore[misc]
        self._items = [item for item in self._items if item.owed]

    def _parcel(self, item: Item) -> Parcel:
        parcel = item.parcel
        return self._waiting_weights.read(item.label) if parcel is None else parcel

    def _write(self, item: Item) -> None:
        try:
            if item.parcel is not None:
                self._waiting_weights.write(item.label, item.parcel)
            item.parcel = item.disk_error = None
        except OSError as error:
            # Not the error itself, whose traceback would keep the weights alive.
            item.disk_error = OSError(error.errno, error.strerror)
            self._worker.gate.knock()

    def _send(self, item: Item) -> None:
        worker, label = self._worker, item.label
        item.is_on_its_way = True
        # Its scores may go only when no restart can miss them.
        oldest, stored = self._items[0].label.step, self._disk_thread.bookmark()

        def upload(channel: Channel) -> None:
            stored.wait()
            if any(each.owed and not each.is_sent and each.label.step < label.step for each in self._items):
                # It must not overtake one whose upload has failed, and is tried again with that.
                item.is_on_its_way = False
                return
            if item.owed and not item.is_sent:
                weights = upload_weights(channel, self._parcel(item), label.step, label.basis, worker.registry.modules)
                worker.deliver(Offer(weights=weights, queued=sorted(item.owed), oldest=oldest))
                item.offered_at = time.monotonic()
            item.is_sent, item.is_on_its_way = True, False

        def try_later(error: BusrunError) -> None:
            if item.owed and time.monotonic() >= self._retry_at:
                say(f"the weights of step {label.step} stay here for now: {error}")
            self._retry_at, item.is_on_its_way = time.monotonic() + _RETRY_SECONDS, False

        assert worker.transfers
        worker.transfers.send(upload, try_later)
