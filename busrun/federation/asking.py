"""Giving sites one command each, and gathering their answers until the rules say that it is enough."""

import functools
import time
from collections.abc import Callable, Collection
from typing import NamedTuple, TypeVar

from busrun.client.pipeline import Answer, Pipeline
from busrun.federation.quorum import Quorum, Rules, Sites, Verdict
from busrun.federation.roster import Roster
from busrun.protocol.arguments import Arguments, Enlist, Round
from busrun.protocol.errors import BusrunError, NoCoordinator, WrongKey, WrongVersion
from busrun.protocol.lifecycle import LIVE, describe_ending
from busrun.protocol.messages import Outcome
from busrun.protocol.names import listing
from busrun.protocol.rounds import ABORTED

_QUIET_SECONDS = 10.0


class Missing(NamedTuple):
    cause: str
    is_late: bool = False


Result = TypeVar("Result")

Take = Callable[[str, Outcome], bool]
"""Gets rank 0's outcome, and says whether the site counts. Raises a BusrunError to have it left out."""


class Asking:
    def __init__(
        self,
        pipeline: Pipeline,
        roster: Roster,
        show: Callable[[str | None], None],
        tell: Callable[[str], None],
        late: Callable[[Answer], None],
        pause: Callable[[], None],
    ) -> None:
        """`show` has the status say what is waited for, and `late` gets the answers that nobody waits for.

        `pause` is called several times a second.
        """
        self._pause = pause
        self.terms: Enlist | None = None
        """While set, each site that comes is enlisted."""
        self.pipeline, self.roster = pipeline, roster
        self._show, self._tell, self._late = show, tell, late
        self._enlisted: dict[str, tuple[str, int]] = {}
        self._refusals: dict[str, str] = {}
        self._is_cut_off = False

    def sites(self) -> Sites:
        """As they are now."""
        self.pipeline.look_again()
        for answer in self._listen():
            self._set_aside(answer)
        return self.roster.sites()

    def gather(
        self,
        what: str,
        quorum: Quorum,
        order_for: Callable[[str], Arguments],
        take: Take,
        view: Callable[[Sites], Sites] = lambda sites: sites,
        number: int | None = None,
    ) -> Verdict:
        """`view` may narrow the sites down. `number` is for a round, whose updates an abort takes back."""
        pipeline, roster, began = self.pipeline, self.roster, self.roster.seconds
        asked: dict[str, Arguments] = {}
        next_notice = began + _QUIET_SECONDS
        while True:
            sites, seconds = view(roster.sites()), roster.seconds - began
            self._enlist_newcomers(sites)
            for site in quorum.to_ask(sites, seconds):
                asked[site] = self.persist(functools.partial(order_for, site))
                pipeline.give(site, asked[site])
            verdict = quorum.verdict(sites, seconds)
            if verdict.kind != "wait":
                break
            self._show(text := self._describe(what, verdict))
            if roster.seconds > next_notice and self._is_held_up(verdict):
                next_notice = roster.seconds + 6 * _QUIET_SECONDS
                self._tell(text)
            answers = self._listen()
            for answer in answers:
                if asked.get(answer.worker) is answer.command:
                    self._judge(answer, quorum, take)
                else:
                    self._set_aside(answer)
            for site in sorted(quorum.counted) if number else ():
                snapshot = roster.snapshots.get(site)
                if snapshot and snapshot.state in LIVE - {"starting"} and snapshot.round != number:
                    quorum.leave_out(site, "it was aborted", is_aborted=True)
        pipeline.withdraw_all()
        self._show(None)
        return verdict

    def gather_from(
        self,
        what: str,
        names: Collection[str],
        deadline: float | None,
        order_for: Callable[[str], Arguments],
        take: Take,
    ) -> dict[str, Missing]:
        """From all of these that are at hand. Returns why the others are missing, but for those that have left."""

        def view(sites: Sites) -> Sites:
            # A preempted one may be away for long, and is not needed for this.
            away = {name for name, each in self.roster.snapshots.items() if each.state == "preempted"}
            return {name: "gone" if name in away else each for name, each in sites.items() if name in names}

        quorum = Quorum(Rules(minimum=0, deadline=deadline), 0, view(self.roster.sites()))
        self.gather(what, quorum, order_for, take, view)
        missing = [name for name, each in view(self.roster.sites()).items() if each != "left"]
        return {name: self.why_missing(name, quorum) for name in missing if name not in quorum.counted}

    def why_missing(self, site: str, quorum: Quorum) -> Missing:
        snapshot = self.roster.snapshots.get(site)
        if site in quorum.out:
            return Missing(quorum.out[site])
        if snapshot is None:
            return Missing("it has not joined the bus")
        if snapshot.state in LIVE:
            return Missing(f"it missed the deadline ({snapshot.state} at step {snapshot.step})", is_late=True)
        return Missing(f"it {describe_ending(snapshot.state, snapshot.step, snapshot.reason)}")

    def persist(self, work: Callable[[], Result]) -> Result:
        while True:
            try:
                return work()
            except NoCoordinator:
                self._pause()

    def _listen(self) -> list[Answer]:
        while True:
            self._pause()
            began = time.monotonic()
            try:
                news = self.pipeline.listen()
            except NoCoordinator as error:
                if not self._is_cut_off:
                    self._tell(f"{error} The rounds go on when it is back.")
                self._is_cut_off = True
                continue
            self.roster.seconds += time.monotonic() - began
            if news:
                snapshots, answers = news
                self.roster.note(snapshots)
                self._is_cut_off = False
                # A signal that has preempted the sites may be this process's too.
                self._pause()
                return answers

    def _enlist_newcomers(self, sites: Sites) -> None:
        for name, snapshot in self.roster.snapshots.items():
            if sites.get(name) != "here":
                self._enlisted.pop(name, None)
            elif self.terms and self._enlisted.get(name) != (snapshot.host, snapshot.pid):
                self._enlisted[name] = snapshot.host, snapshot.pid
                self.pipeline.give(name, self.terms)

    def _judge(self, answer: Answer, quorum: Quorum, take: Take) -> None:
        site, failure = answer.worker, answer.failure
        if answer.outcomes and failure is None:
            try:
                if take(site, answer.outcomes[0]):
                    quorum.count(site)
            except NoCoordinator:
                quorum.ask_again(site)
            except (WrongKey, WrongVersion):
                # They are the federation's own, and no round may close without the site for that.
                raise
            except BusrunError as error:
                quorum.leave_out(site, str(error).rstrip("."))
            return
        self._enlisted.pop(site, None)
        if failure is None or failure.fate != "refused" or failure.snapshot.state not in LIVE:
            quorum.ask_again(site)
        elif failure.result == ABORTED:
            quorum.leave_out(site, "it was aborted", is_aborted=True)
        else:
            cause = self._refusals.pop(site, None) if isinstance(answer.command, Round) else None
            quorum.refused(site, (cause or failure.message or "it refused").rstrip("."))

    def _set_aside(self, answer: Answer) -> None:
        failure = answer.failure
        if not isinstance(answer.command, Enlist):
            self._late(answer)
        elif failure and failure.fate == "refused" and failure.snapshot.state in LIVE:
            self._refusals[answer.worker] = failure.message or ""
        elif failure or not answer.outcomes:
            self._enlisted.pop(answer.worker, None)

    def _is_held_up(self, verdict: Verdict) -> bool:
        snapshots = self.roster.snapshots
        return bool(verdict.shortfall) or any(
            name not in snapshots or snapshots[name].state != "running" for name in verdict.awaited
        )

    def _describe(self, what: str, verdict: Verdict) -> str:
        def label(name: str) -> str:
            state = self.roster.snapshots[name].state if name in self.roster.snapshots else "not on the bus"
            return name if state in ("running", "waiting") else f"{name} ({state})"

        if verdict.shortfall:
            return f"{what} cannot close: {verdict.shortfall}"
        return f"{what} waits for {listing(map(label, verdict.awaited), most=8)}"
