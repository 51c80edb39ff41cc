"""Who follows whom, and what is kept for each trainer and evaluator."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from busrun.coordinator.effects import Route
from busrun.coordinator.roster import Member
from busrun.protocol.lifecycle import State
from busrun.protocol.messages import Score, Weights
from busrun.protocol.model import Model
from busrun.protocol.records import Mark, lies_within
from busrun.protocol.snapshot import Follower


class Source(Model):
    """What is kept for a trainer."""

    branch: str | None = None
    ancestors: list[Mark] = []
    final: Weights | None = None

    def includes(self, mark: Mark | None) -> bool:
        return lies_within(mark, self.branch, self.ancestors)


class Backlog(Model):
    """What is kept for an evaluator."""

    trainer: str | None = None
    waiting: Weights | None = None
    scoring: Weights | None = None
    scored: Weights | None = None
    queue: list[Weights] = []
    """Weights that must all be scored, in step order."""
    scores: list[Score] = []
    """Of weights from the queue, until the trainer has stored them."""

    def has_queued(self, basis: Mark | None) -> bool:
        return any(each.basis == basis for each in self.queue)

    def with_queued(self, weights: Weights, oldest: int) -> Self:
        if self.has_queued(weights.basis) or any(each.basis == weights.basis for each in self.scores):
            return self
        queue = sorted([*self.queue, weights], key=lambda each: each.step)
        scores = [each for each in self.scores if each.step >= oldest]
        return self.replace(queue=queue, scores=scores, waiting=None, scoring=None)

    def with_score(self, score: Score) -> Self:
        queue = [each for each in self.queue if each.basis != score.basis]
        return self.replace(queue=queue, scores=[*self.scores, score])

    def within(self, source: Source) -> Self:
        queue = [each for each in self.queue if source.includes(each.basis)]
        scores = [each for each in self.scores if source.includes(each.basis)]
        return self.replace(queue=queue, scores=scores)


def restrict(weights: Weights, follower: Follower) -> Weights:
    modules = {key: blob for key, blob in weights.modules.items() if follower.wants(key)}
    return weights.replace(modules=modules)


def have_same_content(one: Weights, other: Weights) -> bool:
    def content(weights: Weights) -> tuple[int, dict[str, int]]:
        return weights.step, {key: blob.crc32 for key, blob in weights.modules.items()}

    return content(one) == content(other)


class _Presence(NamedTuple):
    follows: str | None
    route: Route | None
    state: State
    """Always "running" for any live one."""


class Following:
    """Notices the few changes of a member that concern a trainer, among its many reports."""

    def __init__(self, members: Mapping[str, Member]) -> None:
        self._presences: dict[str, _Presence] = {}
        self.update(members)

    def update(self, members: Mapping[str, Member | None]) -> list[str]:
        """The trainers that have something new to hear."""
        trainers = set()
        for name, member in members.items():
            before, now = self._presences.pop(name, None), None
            if member:
                snapshot = member.snapshot
                now = _Presence(snapshot.follows, member.route, "running" if member.live else snapshot.state)
                self._presences[name] = now
            if before != now:
                trainers |= {each.follows or name for each in (before, now) if each}
        return sorted(trainers)

    def of(self, trainer: str, state: State) -> list[str]:
        return [name for name, each in self._presences.items() if (each.follows, each.state) == (trainer, state)]
