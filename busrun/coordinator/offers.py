"""Weights that wait to be scored, and which of them each evaluator gets next."""

from collections.abc import Mapping

from busrun.coordinator.effects import DropBlobs, Publish, Remember, Route, Turn
from busrun.coordinator.roster import Member, Roster
from busrun.protocol.events import BranchEvent
from busrun.protocol.lifecycle import FINISHED
from busrun.protocol.messages import Branch, Follower, Followers, Offer, Reply, Scored, Weights
from busrun.protocol.model import Model
from busrun.protocol.records import Mark


class Source(Model):
    """What is kept for a trainer."""

    branch: str | None = None
    ancestors: list[Mark] = []
    final: Weights | None = None

    def includes(self, mark: Mark | None) -> bool:
        if mark is None:
            return False
        return mark.branch == self.branch or mark.number <= dict(self.ancestors).get(mark.branch, -1)


class Backlog(Model):
    """What is kept for an evaluator."""

    trainer: str | None = None
    waiting: Weights | None = None
    scoring: Weights | None = None
    scored: Weights | None = None


def restrict(weights: Weights, follower: Follower) -> Weights:
    modules = {key: blob for key, blob in weights.modules.items() if key in follower.modules}
    return weights.model_copy(update={"modules": modules})


def have_same_content(one: Weights, other: Weights) -> bool:
    def content(weights: Weights) -> tuple[int, dict[str, int]]:
        return weights.step, {key: blob.crc32 for key, blob in weights.modules.items()}

    return content(one) == content(other)


class Offers:
    def __init__(self, roster: Roster, sources: Mapping[str, Source], backlogs: Mapping[str, Backlog]) -> None:
        self._roster = roster
        self._sources = dict(sources)
        self._backlogs = dict(backlogs)
        self._takers: dict[str, tuple[Route, str]] = {}
        self._announced: dict[str, tuple[Route, list[Follower]]] = {}
        self._followers: dict[str, Member] = {}

    def blobs_in_use(self) -> frozenset[str]:
        kept = [source.final for source in self._sources.values()]
        kept += [weights for backlog in self._backlogs.values() for weights in (backlog.waiting, backlog.scoring)]
        return frozenset(blob.id for weights in kept if weights for blob in weights.modules.values())

    def final_of(self, trainer: Member) -> Weights | None:
        final = self._sources.get(trainer.name, Source()).final
        return final if final and trainer.snapshot.state in FINISHED and final.step == trainer.snapshot.step else None

    def joined(self, turn: Turn, member: Member, start_over: bool) -> None:
        self._followers.pop(member.name, None)
        if member.follower:
            self._followers[member.name] = member
            if start_over or self._backlogs.get(member.name, Backlog()).trainer != member.snapshot.follows:
                self._keep(turn, member.name, Backlog(trainer=member.snapshot.follows))

    def branched(self, turn: Turn, trainer: Member, message: Branch) -> None:
        source = self._sources.get(trainer.name, Source())
        if source.branch != message.branch:
            lineage = {"branch": message.branch, "ancestors": message.ancestors}
            event = BranchEvent(
                time=turn.wall_time, worker=trainer.name, branch=message.branch, ancestors=message.ancestors
            )
            turn.do(Publish(event, once=message.branch))
            self._keep(turn, trainer.name, source.model_copy(update=lineage))

    def offered(self, turn: Turn, trainer: Member, offer: Offer) -> None:
        if offer.final:
            source = self._sources.get(trainer.name, Source())
            self._keep(turn, trainer.name, source.model_copy(update={"final": offer.weights}))
        for name in offer.followers:
            member = self._followers.get(name)
            if member and member.follower and member.snapshot.follows == trainer.name:
                # The newest replaces what waited: an evaluator that has fallen behind skips ahead.
                waiting = restrict(offer.weights, member.follower)
                self._keep(turn, name, self._backlogs[name].model_copy(update={"waiting": waiting}))
                self._serve(turn, name)
        self.release(turn, {blob.id for blob in offer.weights.modules.values()})

    def take(self, turn: Turn, evaluator: Member, route: Route, request_id: str) -> None:
        self._takers[evaluator.name] = route, request_id
        self._serve(turn, evaluator.name)

    def scored(self, turn: Turn, evaluator: Member, message: Scored) -> None:
        if backlog := self._backlogs.get(evaluator.name):
            scoring = None if backlog.scoring == message.weights else backlog.scoring
            scored = backlog.scored if message.aborted else message.weights
            self._keep(turn, evaluator.name, backlog.model_copy(update={"scoring": scoring, "scored": scored}))

    def release(self, turn: Turn, blobs: set[str] | frozenset[str]) -> None:
        if unused := frozenset(blobs) - self.blobs_in_use():
            turn.do(DropBlobs(unused))

    def members_changed(self, turn: Turn, names: set[str]) -> None:
        trainers = set()
        for name, follower in self._followers.items():
            if follower.snapshot.follows and (name in names or follower.snapshot.follows in names):
                trainers.add(follower.snapshot.follows)
                self._serve(turn, name)
        for trainer in sorted(trainers):
            self._announce_followers(turn, trainer)

    def _announce_followers(self, turn: Turn, name: str) -> None:
        trainer = self._roster.members.get(name)
        if trainer is None or trainer.route is None:
            return
        followers = [
            each.follower
            for each in self._followers.values()
            if each.follower and each.live and each.snapshot.follows == name
        ]
        if self._announced.get(name) != (trainer.route, followers):
            self._announced[name] = trainer.route, followers
            turn.send(trainer.route, Followers(followers=followers))

    def _serve(self, turn: Turn, name: str) -> None:
        evaluator = self._followers.get(name)
        # An interrupted evaluator gets nothing, so that it gets the newest weights when it is resumed.
        if name not in self._takers or not evaluator or not evaluator.follower or evaluator.snapshot.state != "waiting":
            return
        route, request_id = self._takers[name]
        if route != evaluator.route:
            return
        backlog = self._backlogs[name]
        trainer = self._roster.members.get(backlog.trainer or "")
        weights = backlog.waiting or backlog.scoring
        if trainer and (final := self.final_of(trainer)):
            weights = restrict(final, evaluator.follower)
        if weights and backlog.scored and have_same_content(weights, backlog.scored):
            # The same weights at the same step need no second score, unless a restart has abandoned the first.
            source = self._sources.get(backlog.trainer or "", Source())
            weights = None if source.includes(backlog.scored.basis) else weights
        if weights or (trainer and trainer.snapshot.state in FINISHED):
            del self._takers[name]
            self._keep(turn, name, backlog.model_copy(update={"waiting": None, "scoring": weights}))
            turn.send(route, Reply(id=request_id, weights=weights))

    def _keep(self, turn: Turn, name: str, value: Source | Backlog) -> None:
        before = self.blobs_in_use()
        if isinstance(value, Source):
            self._sources[name] = value
        else:
            self._backlogs[name] = value
        turn.do(Remember("source" if isinstance(value, Source) else "backlog", name, value))
        self.release(turn, before)
