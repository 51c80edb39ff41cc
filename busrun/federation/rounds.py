"""A federation from its first weights to its last average."""

import collections
import re
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, cast

from busrun.checkpoint.exports import write_safetensors
from busrun.client.pipeline import Answer, Pipeline
from busrun.federation.accounts import read_account, samples_of, training_samples
from busrun.federation.asking import Asking, Missing
from busrun.federation.averaging import Update
from busrun.federation.quorum import Quorum, Rules, Sites, Verdict
from busrun.federation.roster import Roster
from busrun.federation.round_loop import RoundLoop
from busrun.federation.state import FederationState
from busrun.federation.stored import StoredWeights, read_places
from busrun.federation.update_store import UpdateStore
from busrun.protocol.arguments import Dismiss, Enlist, Round, ScoreGlobal, Terminate, parse_arguments
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Blob, Outcome
from busrun.protocol.names import listing
from busrun.protocol.rounds import UNSAVED, Plan
from busrun.protocol.scores import Scores, samples_scored, weighted_scores

_RAN_OUT = "found too few sites left"


class Rounds:
    def __init__(
        self,
        plan: Plan,
        state: FederationState,
        loop: RoundLoop,
        pipeline: Pipeline,
        roster: Roster,
        store: UpdateStore,
        tell: Callable[[str], None],
        pause: Callable[[], None],
    ) -> None:
        self.asking = Asking(pipeline, roster, self._show, tell, self._release_late, pause)
        self.shortfall: str | None = None
        """Why the rounds have ended early, if that is because sites have left."""
        self.left_out: collections.deque[str] = collections.deque(maxlen=5)
        self.dismissed: list[str] = []
        self._plan, self._state, self._loop, self._store, self._tell = plan, state, loop, store, tell
        self._progress = loop.worker.progress
        self._rules = Rules(plan.share, plan.min_sites or 1, plan.deadline, plan.seed)
        terms: dict[str, Any] = {"federation": plan.name, "run": state.run, "proximal": float(state.strategy.proximal)}
        terms |= {"private": plan.private, "evaluate": plan.evaluate, "fine_tune": plan.fine_tune}
        self._terms = cast(Enlist, parse_arguments("enlist", {**terms, "checkpoints": plan.site_checkpoints}))

    def start(self) -> None:
        """Enlist the sites, and take the first one's weights. If one refuses, all are let go again."""
        rules = Rules(minimum=self._rules.minimum, deadline=self._plan.deadline)
        quorum = Quorum(rules, 0, self.asking.sites())
        verdict = self.asking.gather("the start", quorum, lambda _: self._terms, lambda *_: True)
        causes = quorum.out
        if verdict.kind == "close" and not causes:
            order = self._terms.replace(send_weights=True)
            for site in sorted(quorum.counted):
                missing = self.asking.gather_from("the start", [site], None, lambda _: order, self._adopt)
                causes = {name: each.cause for name, each in missing.items()}
                if self._state.model.weights or self.asking.roster.sites().get(site) == "here":
                    break
        if not self._state.model.weights:
            self._dismiss(quorum.counted, None)
            raise BusrunError(f"the federation cannot start: {_explain(verdict, causes)}.")

    def run(self, last_round: int) -> None:
        self._progress.total_steps = last_round
        self.asking.terms = self._terms
        self._tell_of_unknown_sites()
        self._count_round()
        self._commit()
        while self._progress.step < last_round:
            if leaving := self._state.leaving:
                self.asking.terms = None
                self._dismiss(leaving, self._store.global_blob)
                self.asking.terms = self._terms
            if not self._make_round(self._progress.step + 1):
                return
            self._count_round()
            self._commit()

    def end(self, out: Path, ends_sites: bool) -> None:
        """Leave the last average in a file, and with every site."""
        self._count_round(with_scores=False)
        self.asking.terms = None
        self.asking.pipeline.withdraw_all()
        weights = self._state.model.weights
        if weights:
            write_safetensors(weights, out, {"round": str(self._progress.step)})
        sites = set(self.asking.sites())
        if self._state.has_only_first_weights:
            # With no average to give, a site that has begun no round must not lose its own weights to the first site's.
            untouched = {name for name, each in self.asking.roster.snapshots.items() if each.round is None}
            self._dismiss(untouched, None)
            sites -= untouched
        self._dismiss(sites, self._store.global_blob if weights else None)
        if ends_sites:
            self.asking.gather_from("the end", self.dismissed, None, lambda _: Terminate(), lambda *_: True)

    def _tell_of_unknown_sites(self) -> None:
        """A misspelt name can match a glob. It is not refused, since a site of that name may yet join."""
        if isinstance(declared := self._plan.samples_per_step, dict):
            sites = self.asking.sites()
            if unknown := declared.keys() - sites.keys():
                self._tell(f"samples_per_step has {listing(unknown)}, but the sites so far are {listing(sites)}.")

    def _commit(self) -> None:
        # No site may begin the next round before this one is safe, or a restart could not ask for its update again.
        self._loop.commit(meanwhile=lambda: self.asking.persist(self._store.global_blob))

    def _adopt(self, site: str, outcome: Outcome) -> bool:
        path = self._store.fetch(_blob_in(outcome))
        tree = read_places(path)
        names = tree.get("parameters")
        if not (isinstance(names, list) and all(isinstance(each, str) for each in names)):
            raise BusrunError("it has not said which of its weights are parameters")
        model = self._state.model
        model.adopt(StoredWeights(path, tree.get("weights")), names)
        self._store.clear()
        if name := model.non_finite_parameter():
            model.forget()
            raise BusrunError(f"its weights are the first global ones, and its {name} has NaN or an infinity")
        self._state.has_only_first_weights = True
        return True

    def _make_round(self, number: int) -> bool:
        """False if too few sites are left."""
        plan, state, began = self._plan, self._state, time.monotonic()
        updates: dict[str, Update] = {}
        leaving: set[str] = set()
        moved = 0

        def view(sites: Sites) -> Sites:
            return {name: "left" if name in leaving or name in state.leaving else each for name, each in sites.items()}

        def order_for(_site: str) -> Round:
            nonlocal moved
            blob = self._store.global_blob()
            moved += blob.size
            length = {"steps": plan.steps, "epochs": plan.epochs}
            return Round(run=state.run, number=number, blob=blob, reset_optimizer=plan.reset_optimizer, **length)

        def take(site: str, outcome: Outcome) -> bool:
            nonlocal moved
            path = self._store.fetch(_blob_in(outcome)) if outcome.weights else None
            account = read_account(outcome.result, number, plan)
            if account.is_last:
                leaving.add(site)
            if path is None and account.is_last:
                return False
            if path is None:
                raise BusrunError("it has made no step" if account.steps == 0 else "it has sent no weights")
            moved += path.stat().st_size
            samples, weights = samples_of(site, account, plan), StoredWeights(path, read_places(path))
            if problem := state.model.misfit(weights):
                raise BusrunError(problem)
            updates[site] = Update(site, samples, weights)
            return True

        quorum = Quorum(self._rules, number, view(self.asking.sites()))
        verdict = self.asking.gather(f"round {number}", quorum, order_for, take, view, number)
        absent = quorum.chosen - quorum.counted - (leaving - quorum.out.keys())
        for site in sorted(absent):
            self.left_out.append(f"round {number} left out {site}: {self.asking.why_missing(site, quorum).cause}")
            self._tell(f"{self.left_out[-1]}.")
        if verdict.kind == "fail" and quorum.out:
            raise BusrunError(
                f"round {number} cannot close: {_explain(verdict, quorum.out)}. The sites wait, and the same "
                "command continues from here. `busrun abort SITE` has a site make its round anew. If it takes no "
                "abort, end the federation with --rounds 0, and begin another from its last average."
            )
        if verdict.kind == "fail":
            self.shortfall = f"round {number} {_RAN_OUT}: {verdict.shortfall}"
            return False
        counted = [updates[site] for site in sorted(quorum.counted)]
        self._loop.wait_for_writer()
        state.model.aggregate(state.strategy, counted)
        self._store.withdraw_global()
        self._store.clear()
        state.leaving, state.has_only_first_weights = sorted(leaving), False
        values = {
            "sites": len(counted),
            "left_out": len(absent),
            "samples": sum(each.samples for each in counted),
            "bytes": moved,
            "seconds": time.monotonic() - began,
        }
        trained_on = {each.site: each.samples for each in counted}
        state.uncounted = {"sites": sorted(quorum.counted), "samples": trained_on, "values": values}
        return True

    def _count_round(self, with_scores: bool = True) -> None:
        if uncounted := self._state.uncounted:
            scores = self._local_scores(uncounted) if self._plan.evaluate and with_scores else {}
            self._loop.count_round({**uncounted["values"], **scores})
            self._state.uncounted = None

    def _local_scores(self, uncounted: Mapping[str, Any]) -> dict[str, float]:
        parts: dict[str, tuple[Scores, float]] = {}

        def take(site: str, outcome: Outcome) -> bool:
            result = outcome.result
            if not (isinstance(result, dict) and all(type(each) is float for each in result.values())):
                raise BusrunError("its scores are not numbers by name")
            scores = {key: each for key, each in result.items() if type(each) is float}
            samples = samples_scored(scores)
            parts[site] = scores, training_samples(uncounted, site) if samples is None else samples
            return True

        what = f"the evaluation of round {self._progress.step + 1}"
        missing = self.asking.gather_from(
            what, uncounted["sites"], self._plan.deadline, lambda _: ScoreGlobal(blob=self._store.global_blob()), take
        )
        for site, (cause, _) in missing.items():
            self._tell(f"{what} is without {site}: {cause}.")
        means = weighted_scores(parts[site] for site in sorted(parts))
        return {f"{self._plan.evaluate}_{key}": each for key, each in means.items()}

    def _dismiss(self, sites: Collection[str], blob: Callable[[], Blob] | None) -> None:
        def dismiss(names: Collection[str], blob: Callable[[], Blob] | None) -> dict[str, Missing]:
            def order_for(_site: str) -> Dismiss:
                return Dismiss(federation=self._plan.name, run=self._state.run, blob=blob() if blob else None)

            def take(site: str, _outcome: Outcome) -> bool:
                self.dismissed.append(site)
                return True

            return self.asking.gather_from("the end", names, self._plan.deadline, order_for, take)

        missing = dismiss(sites, blob)
        # A straggler, or one whose disk is full, stays a site, so that it can still be given the average.
        sites_now = self.asking.roster.sites()
        can_wait = {site for site, each in missing.items() if each.is_late or each.cause.startswith(UNSAVED)}
        refusing = [site for site in missing if sites_now.get(site) == "here" and site not in can_wait]
        if blob and refusing:
            dismiss(refusing, None)
        for site, (cause, _) in missing.items():
            command = f"`busrun federate {site} --name {self._plan.name} --rounds 0`"
            # Without checkpoints it may come back as no site at all.
            has_way_out = self._plan.site_checkpoints and site not in refusing
            if blob:
                way_out = f" Once it answers, {command} gives it that." if has_way_out else ""
                self._tell(f"{site} has not got the last average: {cause}.{way_out}")
            elif cause.startswith(UNSAVED):
                self._tell(f"{site} has not been let go: {cause}. Make room, then use {command}.")

    def _release_late(self, answer: Answer) -> None:
        weights = answer.outcomes[0].weights if answer.outcomes else None
        if weights and isinstance(answer.command, Round):
            self._store.release(weights.modules.get("model"))
            self._tell(
                f"{answer.worker}'s update is left out: it is for round {answer.command.number}, which has closed."
            )

    def _show(self, text: str | None) -> None:
        self._loop.worker.ranks.waiting_for = text


def shortfall_in(reason: str | None) -> str | None:
    """For a checkpoint that has no field for it, but only the reason with which the federation ended."""
    found = re.match(rf"round \d+ {_RAN_OUT}.*", reason or "")
    return found[0] if found else None


def _blob_in(outcome: Outcome) -> Blob:
    if not (outcome.weights and "model" in outcome.weights.modules):
        raise BusrunError("it has sent no weights")
    return outcome.weights.modules["model"]


def _explain(verdict: Verdict, causes: dict[str, str]) -> str:
    sites: dict[str, list[str]] = {}
    for site, cause in causes.items():
        sites.setdefault(cause, []).append(site)
    lines = [f"On {listing(names)}: {cause}" for cause, names in sites.items()]
    return ". ".join([verdict.shortfall or "not every site can take part", *lines])
