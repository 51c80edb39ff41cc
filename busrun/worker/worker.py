"""A worker as the bus sees it: its snapshot and its acknowledgements, and the parts that all features share."""

import collections
import os
import socket
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import psutil

from busrun.distributed.group import form_ranks
from busrun.found.state import FoundState
from busrun.gate import NEVER, Gate
from busrun.protocol.lifecycle import LIVE, Fate, State
from busrun.protocol.messages import (
    Ack,
    Bye,
    Followers,
    Message,
    Outcome,
    Report,
    Scores,
    Weights,
)
from busrun.protocol.model import JsonValue, clip
from busrun.protocol.records import Mark
from busrun.protocol.snapshot import Best, Follower, Mirrored, Parent, Snapshot
from busrun.state.accelerators import gpu_memory
from busrun.state.modules import has_flat_shards, has_shards, names_kept_back, weights_of
from busrun.state.progress import SHOWN, Progress, read_shown
from busrun.state.registry import Registry
from busrun.state.shards import made_whole
from busrun.worker.commands import CommandQueue
from busrun.worker.disk_thread import DiskThread
from busrun.worker.link.connection import Link
from busrun.worker.link.recorder import Recorder
from busrun.worker.link.transfers import WeightTransfers
from busrun.worker.options import Options
from busrun.worker.rate import Look, Rate
from busrun.worker.tuning import Tuning

MOST_REASON_LENGTH = 4000
MOST_TRACEBACK_LENGTH = 16_000
_MEMORY_SECONDS = 1.0
# By its silence the coordinator knows a worker whose every thread is stuck.
_HEARTBEAT_SECONDS = 5.0


class Overdue(NamedTuple):
    place: str
    stalled_seconds: float | None


class Worker:
    """Alone, it has no link and no transfers, and nothing is sent."""

    def __init__(self, options: Options, registry: Registry, found: FoundState | None, params: dict[str, Any]) -> None:
        self.options = options
        self.registry, self.found = registry, found
        self.devices = registry.devices()
        """Where the script has put its model, also while that is offloaded."""
        self.progress = Progress()
        self.gate = Gate()
        self.ranks = ranks = form_ranks(self.gate, self.progress, options.is_guest, self.whole_weights)
        self.queue = CommandQueue()
        self.link = Link(options, ranks.rank) if options.bus else None
        self.has_mail: Sequence[int] = self.link.has_mail if self.link else (0,)
        self.transfers = WeightTransfers(options.bus) if options.bus else None
        self.recorder = Recorder(
            self.progress,
            self.gate,
            self.link.outbox.add if self.link else None,
            branches=options.role == "trainer" and ranks.leads,
        )
        self.tuning = Tuning(params, registry, self.recorder.log, self.follow_variables)
        self.standing: tuple[State, str | None] = "starting", None
        """The state and its reason. Always a live one: the end is told by `leave` alone."""
        self.checkpoint: str | None = None
        self.followers: list[Follower] = []
        self.best: Best | None = None
        self.mirror: Mirrored | None = None
        self.parent: Parent | None = None
        self.rate = Rate()
        self.overdue: Overdue | None = None
        self.is_frozen = False
        self.disk_thread = DiskThread()
        self.round: int | None = None
        self.private: Sequence[str] = options.launch.private
        """The filter for weights that never leave this worker."""
        self.news: collections.deque[tuple[Followers | Scores, float, set[Mark | None]]] = collections.deque()
        """Of a trainer's evaluators, each with when it came, and the offers that were unanswered then."""
        # Held from making a snapshot until it is queued, so that an older one never overtakes a newer.
        self._telling = threading.RLock()
        self._last_told: Snapshot | None = None
        self._reported_at = 0.0
        self._timing = threading.Lock()
        self._memory: dict[str, int | None] = {}
        self._memory_expires = 0.0
        self._process = psutil.Process()
        self._host = socket.gethostname()

    @property
    def can_be_resumed(self) -> bool:
        """Whether someone can be counted on to end a hold that nobody has asked for."""
        return self.link is not None and not self.options.is_hosting

    @property
    def is_inherited(self) -> bool:
        """In a forked child, which has none of the worker's threads and must not speak for it."""
        return os.getpid() != self._process.pid

    def snapshot(self, wait_for_values: bool = True, **changes: Any) -> Snapshot:
        """Also sends the records of the steps that it counts, so that they are in the journal before it is seen."""
        state, reason = self.standing
        counters = dict(zip(SHOWN, read_shown(self.progress), strict=True))
        if self.options.role == "trainer":
            self.recorder.flush(counters["step"], wait_for_values)
        if time.monotonic() > self._memory_expires:
            self.measure_memory()
        fields = {
            "worker": self.options.name,
            "role": self.options.role,
            "rank": self.ranks.rank,
            "world_size": self.ranks.size,
            "collectives": self.ranks.collectives() if state == "running" else None,
            "state": state,
            "reason": reason or self.ranks.waiting_for,
            "metrics": self.recorder.latest,
            "params": self.tuning.shown(),
            "checkpoint": self.checkpoint,
            "best": self.best,
            "mirror": self.mirror,
            "parent": self.parent,
            "not_finite": self.recorder.not_finite() if self.options.role == "trainer" else None,
            "round": self.round,
            "follows": self.options.settings.follows,
            "dropped_records": self.link.outbox.dropped_records if self.link else 0,
            "host": self._host,
            "pid": os.getpid(),
            **counters,
            **self._memory,
            **self._times(changes.get("state", state), counters),
            **changes,
        }
        for key, most in (("reason", MOST_REASON_LENGTH), ("checkpoint", 4096), ("traceback", MOST_TRACEBACK_LENGTH)):
            if fields.get(key):
                fields[key] = clip(fields[key], most)
        return Snapshot(**fields)

    def note_rate(self) -> None:
        """For any thread."""
        with self._timing:
            look = Look(time.monotonic(), self.progress.step, self.progress.epoch)
            # It is muted from before the counters are set back until the loop stands at its checkpoint.
            if self.recorder.muted:
                self.rate.lose_place()
            else:
                self.rate.note(look, self.standing[0] == "running")

    def leave_out_of_rate(self) -> None:
        """The time since the last step."""
        with self._timing:
            self.rate.lose_place()

    def _times(self, state: State, counters: dict[str, Any]) -> dict[str, Any]:
        self.note_rate()
        overdue = self.overdue if state == "running" else None
        if state not in LIVE or (overdue and overdue.stalled_seconds):
            return overdue._asdict() if overdue else {}
        if self.options.role == "evaluator":
            is_scoring = counters["epoch_length"] is not None and state != "waiting"
            left = self.rate.seconds_for(counters["epoch_length"] - counters["batch"]) if is_scoring else None
        else:
            epochs = counters["epoch"] + counters["batch"] / (counters["epoch_length"] or NEVER)
            left = self.rate.seconds_until(counters["total_steps"], counters["step"], epochs)
        return {"steps_per_second": self.rate.per_second, "seconds_left": left, "place": overdue and overdue.place}

    def follow_variables(self) -> None:
        """The script may have put another module or optimizer in the place of a registered one."""
        if self.found:
            self.found.follow()

    def whole_weights(self, keys: list[str]) -> dict[str, dict[str, Any]]:
        """For rank 0, inside a decision. The others help if the weights are sharded."""
        self.follow_variables()
        if self.found:
            self.found.note_trained_base()
        modules = {key: self.registry.modules[key] for key in keys}
        if not any(has_shards(each) or has_flat_shards(each) for each in modules.values()):
            return {key: weights_of(module) for key, module in modules.items()}
        if self.ranks.leads:
            self.ranks.request_weights(keys)
        return {key: made_whole(weights_of(module), keep=self.ranks.leads) for key, module in modules.items()}

    def outgoing_weights(self, keys: list[str]) -> dict[str, dict[str, Any]]:
        """As `whole_weights`, for the bus."""
        modules = self.whole_weights(keys)
        for key, weights in modules.items():
            for name in names_kept_back(self.registry.modules[key], self.private):
                weights.pop(name, None)
        return modules

    def measure_memory(self) -> None:
        self._memory = {"memory": self._process.memory_info().rss, "gpu_memory": gpu_memory()}
        self._memory_expires = time.monotonic() + _MEMORY_SECONDS

    def become(self, state: State, reason: str | None = None) -> None:
        if self.standing != (state, reason):
            self.standing = state, reason
            self.report(only_if_changed=False)

    def deliver(self, message: Message) -> None:
        if self.link:
            self.link.deliver(message)

    def answer(
        self,
        command_id: str,
        fate: Fate = "applied",
        message: str | None = None,
        applied_at: Snapshot | None = None,
        weights: Weights | None = None,
        result: JsonValue = None,
        wait: bool = True,
    ) -> None:
        """For any thread. `applied_at` is for work that was finished in the background."""
        with self._telling:
            latest = self._last_told = self.snapshot(wait_for_values=wait and fate == "applied" and applied_at is None)
            text = message and clip(message, MOST_REASON_LENGTH)
            outcome = Outcome(fate=fate, snapshot=applied_at or latest, message=text, weights=weights, result=result)
            if fate != "pending":
                self.queue.finish(command_id, outcome)
            self._post(Ack(id=command_id, outcome=outcome, latest=latest if applied_at else None))

    def leave(self, snapshot: Snapshot, outcomes: dict[str, Outcome], patience: float) -> None:
        for command_id, outcome in outcomes.items():
            self.queue.finish(command_id, outcome)
        if self.link:
            self.link.say_goodbye(Bye(snapshot=snapshot, outcomes=outcomes), patience)

    def close(self) -> None:
        if self.transfers:
            self.transfers.stop()
        if self.link:
            self.link.stop()
        self.tuning.close()

    def report(self, only_if_changed: bool) -> None:
        if self.link:
            with self._telling:
                snapshot = self.snapshot(wait_for_values=False)
                now = time.monotonic()
                is_due = snapshot.state == "running" and now - self._reported_at > _HEARTBEAT_SECONDS
                if is_due or not (only_if_changed and snapshot == self._last_told):
                    self._last_told, self._reported_at = snapshot, now
                    self._post(Report(snapshot=snapshot))

    def _post(self, message: Message) -> None:
        if self.link and not self.link.outbox.is_closed:
            self.link.post(message)

    def answer_again(self, command_id: str) -> bool:
        with self._telling:
            if outcome := self.queue.outcome_of(command_id):
                self._post(Ack(id=command_id, outcome=outcome, latest=self.snapshot(wait_for_values=False)))
            return outcome is not None
