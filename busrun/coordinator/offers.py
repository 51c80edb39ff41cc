"""Which weights each evaluator gets next, and what their trainer hears of them."""

from collections.abc import Mapping

from busrun.coordinator.effects import DropBlobs, Remember, Route, Turn
from busrun.coordinator.following import Backlog, Following, Source, have_same_content, restrict
from busrun.coordinator.roster import Member, Roster
from busrun.coordinator.rows import published
from busrun.protocol.errors import BusrunError
from busrun.protocol.lifecycle import FINISHED, State
from busrun.protocol.messages import Branch, Followers, Offer, Reply, Score, Scored, Scores, Weights
from busrun.protocol.model import JsonValue

_STANDINGS: tuple[State, ...] = "running", "completed", "terminated"


class Offers:
    def __init__(self, roster: Roster, sources: Mapping[str, Source], backlogs: Mapping[str, Backlog]) -> None:
        self._roster = roster
        self._sources = dict(sources)
        self._backlogs = dict(backlogs)
        self._takers: dict[str, tuple[Route, str]] = {}
        self._following = Following(roster.members)
        self._briefed: set[str] = set()
        self._lent: set[str] = set()
        """Blobs that commands have named. A worker that offered one could have it deleted for the others."""
        self._followers: dict[str, Member] = {}

    def blobs_in_use(self) -> frozenset[str]:
        kept: list[Source | Backlog] = [*self._sources.values(), *self._backlogs.values()]
        return frozenset(blob for each in kept for blob in _blobs_of(each))

    def final_of(self, trainer: Member) -> Weights | None:
        final = self._sources.get(trainer.name, Source()).final
        return final if final and trainer.snapshot.state in FINISHED and final.step == trainer.snapshot.step else None

    def joined(self, turn: Turn, member: Member, start_over: bool) -> None:
        self._followers.pop(member.name, None)
        if member.follower:
            self._followers[member.name] = member
            backlog, trainer = self._backlogs.get(member.name, Backlog()), member.snapshot.follows
            if backlog.trainer != trainer or member.name not in self._backlogs:
                self._keep(turn, member.name, Backlog(trainer=trainer))
            elif start_over:
                # The queue is the trainer's, which may have started over a moment sooner.
                self._keep(turn, member.name, Backlog(trainer=trainer, queue=backlog.queue, scores=backlog.scores))

    def branched(self, turn: Turn, trainer: Member, message: Branch) -> None:
        source = self._sources.get(trainer.name, Source())
        if source.branch != message.branch:
            lineage = {"branch": message.branch, "ancestors": message.ancestors}
            turn.do(published(message, trainer.name, 0, turn.wall_time))
            self._keep(turn, trainer.name, source := source.replace(**lineage))
            for name, backlog in list(self._backlogs.items()):
                if backlog.trainer == trainer.name and (backlog.queue or backlog.scores):
                    self._keep(turn, name, backlog.within(source))

    def offered(self, turn: Turn, trainer: Member, offer: Offer) -> None:
        if any(blob.id in self._lent for blob in offer.weights.modules.values()):
            raise BusrunError("a worker offers only weights that it has stored itself.")
        source = self._sources.get(trainer.name, Source())
        if offer.final:
            self._keep(turn, trainer.name, source.replace(final=offer.weights))
        for name in offer.followers:
            member = self._followers.get(name)
            if member and member.follower and member.snapshot.follows == trainer.name:
                # The newest replaces what waited: an evaluator that has fallen behind skips ahead.
                waiting = restrict(offer.weights, member.follower)
                self._keep(turn, name, self._backlogs[name].replace(waiting=waiting))
                self._serve(turn, name)
        for name in offer.queued:
            # Also for one that has not joined yet.
            backlog = self._backlogs.get(name)
            if backlog is None or (
                backlog.trainer != trainer.name and name not in self._followers and not backlog.queue
            ):
                backlog = Backlog(trainer=trainer.name)
            if (
                backlog.trainer == trainer.name
                and source.includes(offer.weights.basis)
                and not self._was_terminated(name)
            ):
                self._keep(turn, name, backlog.with_queued(offer.weights, offer.oldest))
                self._serve(turn, name)
        self.release(turn, {blob.id for blob in offer.weights.modules.values()})

    def take(self, turn: Turn, evaluator: Member, route: Route, request_id: str) -> None:
        self._takers[evaluator.name] = route, request_id
        self._serve(turn, evaluator.name)

    def scored(self, turn: Turn, evaluator: Member, message: Scored) -> None:
        if backlog := self._backlogs.get(evaluator.name):
            scoring = None if backlog.scoring == message.weights else backlog.scoring
            scored = backlog.scored if message.aborted else message.weights
            backlog = backlog.replace(scoring=scoring, scored=scored)
            weights, trainer = message.weights, self._roster.members.get(backlog.trainer or "")
            if weights.basis and backlog.has_queued(weights.basis) and not message.aborted:
                score = Score(evaluator=evaluator.name, step=weights.step, basis=weights.basis, values=message.values)
                backlog = backlog.with_score(score)
                if trainer and trainer.route:
                    turn.send(trainer.route, Scores(scores=[score]))
            self._keep(turn, evaluator.name, backlog)

    def note_lent(self, blob: JsonValue) -> None:
        if isinstance(blob, dict) and isinstance(blob_id := blob.get("id"), str):
            self._lent.add(blob_id)

    def give_back(self, turn: Turn, blobs: set[str]) -> None:
        self._lent -= blobs
        self.release(turn, blobs)

    def release(self, turn: Turn, blobs: set[str] | frozenset[str]) -> None:
        if unused := frozenset(blobs) - self.blobs_in_use():
            turn.do(DropBlobs(unused))

    def members_changed(self, turn: Turn, names: set[str]) -> None:
        for name, follower in self._followers.items():
            if name in names or follower.snapshot.follows in names:
                self._serve(turn, name)
        for name in names & self._backlogs.keys():
            if self._backlogs[name].queue and self._was_terminated(name):
                self._keep(turn, name, self._backlogs[name].replace(queue=[]))
        for trainer in self._following.update({name: self._roster.members.get(name) for name in names}):
            self._brief(turn, trainer)

    def _was_terminated(self, name: str) -> bool:
        member = self._roster.members.get(name)
        return member is not None and member.snapshot.state == "terminated"

    def _brief(self, turn: Turn, name: str) -> None:
        """Tell a trainer who follows it, and what has become of the weights that it has queued."""
        trainer = self._roster.members.get(name)
        if trainer is None or trainer.route is None:
            return
        live = [each for each in self._followers.values() if each.live and each.snapshot.follows == name]
        backlogs = {key: each for key, each in self._backlogs.items() if each.trainer == name}
        expected, completed, terminated = (self._following.of(name, state) for state in _STANDINGS)
        if backlogs or expected or completed or terminated or name in self._briefed:
            self._briefed.add(name)
            briefing = Followers(
                followers=[each.follower for each in live if each.follower],
                expected=expected,
                completed=completed,
                terminated=terminated,
                queues={key: [w.basis for w in each.queue if w.basis] for key, each in backlogs.items()},
                scores=[score for each in backlogs.values() for score in each.scores],
            )
            turn.send(trainer.route, briefing)

    def _serve(self, turn: Turn, name: str) -> None:
        evaluator = self._followers.get(name)
        # An interrupted evaluator gets nothing, so that it gets the newest weights when it is resumed.
        if name not in self._takers or not evaluator or not evaluator.follower or evaluator.snapshot.state != "waiting":
            return
        route, request_id = self._takers[name]
        if route != evaluator.route:
            return
        backlog = self._backlogs[name]
        if backlog.queue:
            # They stay in the queue until they are scored, whatever happens to the evaluator.
            del self._takers[name]
            turn.send(route, Reply(id=request_id, weights=restrict(backlog.queue[0], evaluator.follower)))
            return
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
            self._keep(turn, name, backlog.replace(waiting=None, scoring=weights))
            turn.send(route, Reply(id=request_id, weights=weights))

    def _keep(self, turn: Turn, name: str, value: Source | Backlog) -> None:
        before: Source | Backlog | None
        if isinstance(value, Source):
            before, self._sources[name] = self._sources.get(name), value
        else:
            before, self._backlogs[name] = self._backlogs.get(name), value
        turn.do(Remember("source" if isinstance(value, Source) else "backlog", name, value))
        # Only then is it worth a look at all that is kept for others.
        if before and (let_go := _blobs_of(before) - _blobs_of(value)):
            self.release(turn, let_go)


def _blobs_of(kept: Source | Backlog) -> set[str]:
    held = [kept.final] if isinstance(kept, Source) else [kept.waiting, kept.scoring, *kept.queue]
    return {blob.id for weights in held if weights for blob in weights.modules.values()}
