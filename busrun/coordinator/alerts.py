"""Which events someone is told of, and in what words. Each is told once for a worker, whatever its ranks."""

import math
from collections.abc import Mapping

from busrun.coordinator.effects import Alert, Remember, Turn
from busrun.coordinator.roster import Roster
from busrun.protocol.lifecycle import LIVE
from busrun.protocol.messages import Recovered
from busrun.protocol.model import Model
from busrun.protocol.ranks import describe_stall, summary
from busrun.protocol.snapshot import Snapshot

# A broken connection may heal, and the rank that is to blame may be the last to say so.
_SETTLING_SECONDS = {"lost": 10.0, "failed": 2.0, "stalled": 2.0}
_TROUBLES = ("stalled", "lost", "failed")
_REMEMBERED_RECOVERIES = 16

# For each: what has happened, and what to type.
_WORDS = {
    "completed": ("has completed", "busrun show {bus}"),
    "terminated": ("was terminated", "busrun show {bus}"),
    "preempted": ("was preempted", "the command that started it, which is in: busrun show {bus}"),
    "failed": ("has failed", "busrun status {worker} --bus {bus}"),
    "lost": ("is lost", "busrun status {worker} --bus {bus}"),
    "stalled": ("has stalled", "busrun stack {worker} --bus {bus}"),
    "well": ("has recovered", "busrun monitor --bus {bus}"),
    "held": ("could not recover, and holds", "busrun rollback {worker} --to STEP --bus {bus}"),
}


class Told(Model):
    """The last that was said of a worker."""

    incarnation: str = ""
    condition: str = "well"
    step: int = 0
    recoveries: list[str] = []


class Alerts:
    def __init__(self, roster: Roster, told: Mapping[str, Told], bus: str) -> None:
        """`bus` is quoted for a shell."""
        self._roster, self._told, self._bus = roster, dict(told), bus
        self._due: dict[str, tuple[str, float]] = {}
        self._lowest_steps: dict[str, tuple[str, int]] = {}
        for name, member in roster.members.items():
            # What had ended before anyone listened is no news.
            if not member.live:
                ended = Told(incarnation=member.incarnation or "", condition=_condition_of(self._standing(name)))
                self._told[name] = ended

    def members_changed(self, turn: Turn, names: set[str]) -> None:
        for name in sorted(names & self._roster.members.keys()):
            snapshot, told = self._standing(name), self._told.get(name, Told())
            condition, is_same_process = _condition_of(snapshot), told.incarnation == self._incarnation_of(name)
            if condition == "well":
                is_healed = told.condition == "lost" and is_same_process
                is_news = told.condition in _TROUBLES and (is_healed or self._has_stepped(name, snapshot, told))
            else:
                # Its launcher may add to the reason, or another rank come to be the one to blame.
                is_repeat = condition == told.condition or {condition, told.condition} == {"lost", "failed"}
                is_news = not (is_repeat and is_same_process) and _is_worth_telling(snapshot, condition)
            if not is_news:
                self._due.pop(name, None)
            elif self._due.get(name, ("", 0))[0] != condition:
                self._due[name] = condition, turn.now + _SETTLING_SECONDS.get(condition, 0)
        self.tick(turn)

    def before_replacing(self, turn: Turn, name: str, incarnation: str | None) -> None:
        """A process that is started again at once has failed all the same."""
        if name in self._due and incarnation != self._incarnation_of(name):
            self._tell_due(turn, name)

    def recovered(self, turn: Turn, name: str, recovered: Recovered) -> None:
        told = self._told.get(name, Told())
        if recovered.id not in told.recoveries:
            recoveries = [*told.recoveries, recovered.id][-_REMEMBERED_RECOVERIES:]
            self._remember(turn, name, told.replace(recoveries=recoveries))
            turn.do(self._alert(recovered.snapshot, "held" if recovered.action == "hold" else "well", recovered.text))

    def tick(self, turn: Turn, is_last: bool = False) -> None:
        for name, (_, when) in list(self._due.items()):
            if when <= (math.inf if is_last else turn.now):
                self._tell_due(turn, name)

    def _has_stepped(self, name: str, snapshot: Snapshot, told: Told) -> bool:
        """Since its trouble. A restart or a rollback moves its step too."""
        if snapshot.state == "starting":
            return False
        incarnation = self._incarnation_of(name)
        known, lowest = self._lowest_steps.get(name, (told.incarnation, told.step))
        lowest = min(lowest, snapshot.step) if known == incarnation else snapshot.step
        self._lowest_steps[name] = incarnation, lowest
        return snapshot.step > lowest

    def _tell_due(self, turn: Turn, name: str) -> None:
        condition, _ = self._due.pop(name)
        self._lowest_steps.pop(name, None)
        if name not in self._roster.members:
            return
        snapshot, told = self._standing(name), self._told.get(name, Told())
        if condition == "well":
            reason = f"it makes steps again, after it had {'been lost' if told.condition == 'lost' else told.condition}"
        else:
            reason = describe_stall(snapshot) or snapshot.reason or "its loops have come to their end"
        turn.do(self._alert(snapshot, condition, reason))
        news = {"incarnation": self._incarnation_of(name), "condition": condition, "step": snapshot.step}
        self._remember(turn, name, told.replace(**news))

    def _alert(self, snapshot: Snapshot, condition: str, reason: str) -> Alert:
        happened, command = _WORDS[condition]
        lines = [
            f"{snapshot.worker} {happened}, at step {snapshot.step} on {snapshot.host}: {reason.strip().rstrip('.')}.",
            f"Next: {command.format(worker=snapshot.worker, bus=self._bus)}",
        ]
        return Alert(f"busrun: {snapshot.worker} {happened}", lines, is_trouble=condition in (*_TROUBLES, "held"))

    def _remember(self, turn: Turn, name: str, told: Told) -> None:
        self._told[name] = told
        turn.do(Remember("alert", name, told))

    def _standing(self, name: str) -> Snapshot:
        return summary(self._roster.shown(self._roster.ranks_of(name), math.inf))

    def _incarnation_of(self, name: str) -> str:
        return self._roster.members[name].incarnation or ""


def _condition_of(snapshot: Snapshot) -> str:
    return snapshot.state if snapshot.state not in LIVE else "stalled" if snapshot.stalled_seconds else "well"


def _is_worth_telling(snapshot: Snapshot, condition: str) -> bool:
    """Evaluators and sites end with their trainer or their federation."""
    return condition in _TROUBLES or (snapshot.role == "trainer" and snapshot.round is None)
