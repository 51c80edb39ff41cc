"""Running a federation in this process: joining the bus, continuing or beginning, and ending."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from busrun.client.pipeline import Pipeline
from busrun.client.session import Deadline, Session
from busrun.federation.roster import Roster
from busrun.federation.round_loop import RoundLoop
from busrun.federation.rounds import Rounds, shortfall_in
from busrun.federation.state import FederationState
from busrun.federation.strategies import Strategy
from busrun.federation.update_store import CannotKeep, UpdateStore
from busrun.files import user_path
from busrun.notices import printable, say
from busrun.protocol.errors import START_OVER, BusrunError, TimedOut, UsageError
from busrun.protocol.names import is_glob, listing, matches
from busrun.protocol.rounds import Plan
from busrun.protocol.settings import Resume
from busrun.state.weights import pack_weights
from busrun.transport.credentials import ConnectionFile
from busrun.worker.identity import differences
from busrun.worker.loop.driver import Leave
from busrun.worker.options import resolve_options
from busrun.worker.session import Session as Worker
from busrun.worker.states import Ending


@dataclasses.dataclass
class Report:
    rounds: int
    sites: list[str]
    """Those that have the last average."""
    out: Path | None
    """None if it has no model, since a file of that name is then an earlier federation's."""
    reason: str | None
    """Why it has ended early."""
    shortfall: str | None

    def describe(self) -> str:
        cause = f" ({self.reason.splitlines()[0]})" if self.reason else f" ({self.shortfall})" if self.shortfall else ""
        place = f" The global model is in {self.out}." if self.out and self.out.exists() else ""
        return f"the federation has ended after {self.rounds} round(s){cause}.{place}"

    def check(self, plan: Plan) -> None:
        if self.shortfall:
            raise BusrunError(f"{plan.name} made {self.rounds} of the {plan.rounds} rounds: {self.shortfall}.")


class _Stopped(BaseException):
    """A signal or the time-out has come while the sites were being dismissed."""


class Federator:
    def __init__(
        self,
        session: Session,
        target: Sequence[str],
        plan: Plan,
        strategy: Strategy,
        resume: Resume | None,
        of_config: bool = False,
    ) -> None:
        """A config's federation is a run that ends for good, with its sites. Any other can be followed by another."""
        role = ConnectionFile.read(session.bus.connection_file).role
        if role != "owner":
            raise BusrunError(
                f"a federation both joins the bus and commands, which an invited {role} may not. "
                "Use the bus directory or its bus.json."
            )
        check_against_target(plan, target)
        self._session, self._target, self._plan, self._of_config = session, list(target), plan, of_config
        self._state = FederationState(strategy)
        self._is_new = self._is_over = self._is_ending = False
        self._options = resolve_options(
            "trainer",
            name=plan.name,
            bus=session.bus.connection_file,
            resume=resume,
            is_guest=not of_config,
            checkpoint_every=None,
            early_stopping=plan.early_stopping,
        )
        directory = self._options.checkpoint_directory()
        assert directory
        self._directory = directory
        self._out = user_path(plan.out).absolute() if plan.out else directory.parent.parent / f"{plan.name}.safetensors"
        if plan.out and (self._out.is_dir() or not self._out.parent.is_dir()):
            raise UsageError(f"the global model cannot be written to {self._out}. Name a file in a folder that exists.")

    def run(self, deadline: Deadline) -> Report:
        loop = RoundLoop(self._options, self._state.registry(), lambda ending: self._end(rounds, ending))
        session: Worker = loop.session
        with contextlib.ExitStack() as resources:
            try:
                rounds: Rounds = self._prepare(loop, resources, deadline)
                with contextlib.suppress(Leave):
                    self._drive(rounds, loop)
                    session.loops.finish()
            except BaseException as error:
                cause = BusrunError(str(error)) if isinstance(error, CannotKeep) else error
                session.leave(cause)
                raise cause from error.__cause__
            state = session.leave(Leave())
        made = loop.worker.progress.step - self._state.first_round
        if state == "preempted":
            raise TimedOut(
                f"federate timed out after {deadline.timeout:g} s, with {made} of {self._plan.rounds} rounds made. "
                "The sites wait, and the same command continues from there."
            )
        ending = session.control.ending
        assert ending
        reason = ending.reason if state == "terminated" else None
        saved = self._state.shortfall if self._state.knows_shortfall else shortfall_in(ending.reason)
        shortfall = saved if self._is_over else rounds.shortfall
        out = self._out if self._state.model.weights else None
        return Report(made, sorted(set(rounds.dismissed)), out, reason, shortfall)

    def _prepare(self, loop: RoundLoop, resources: contextlib.ExitStack, deadline: Deadline) -> Rounds:
        state, plan = self._state, self._plan
        essence = {"target": repr(self._target) if not self._of_config else "", **plan.essence()}
        has_made_none = loop.worker.progress.step == state.first_round
        is_edited = essence != state.essence and plan.rounds > 0
        has_ended = loop.session.loop.going_back.ended_before is not None
        self._is_over = has_ended and self._of_config
        # A checkpoint from before the first site's weights has no model.
        is_new = not state.model.weights or (has_ended and not self._of_config)
        self._is_new = is_new or (is_edited and has_made_none and not self._is_over)
        if self._is_new:
            state.begin_anew(loop.worker.progress.step, only_to_end=not plan.rounds)
        elif not self._is_over:
            if is_edited and essence["private"] != state.essence["private"]:
                way_out = START_OVER if self._of_config else "end it with --rounds 0 and then begin another"
                raise BusrunError(
                    f"{plan.name} was begun with private={state.essence['private']}, which decides what its global "
                    f"model consists of. Continue it with that, or {way_out}."
                )
            edits = differences({"plan": state.essence}, {"plan": essence}, "plan")
            if is_edited and self._options.resume == "auto":
                raise BusrunError(
                    f"{plan.name} is unfinished, and was begun with other options: {'; '.join(edits)}. Continue it "
                    f'with these by --resume (resume="always"), end it with --rounds 0, or {START_OVER}.'
                )
            state.continue_strategy()
            made = loop.worker.progress.step - state.first_round
            say(f"continuing {plan.name}, which has made {made} of its rounds.")
        # An attempt to end it may be stopped, and leaves it to be continued as it was.
        if plan.rounds or self._is_new:
            state.essence = essence
            state.forget_saved_strategy()
        pipeline = resources.enter_context(contextlib.closing(Pipeline(self._session.bus)))
        roster = Roster(self._target, plan.name)
        updates = UpdateStore(self._session, self._directory / "updates", lambda: pack_weights(state.model.weights))
        resources.callback(updates.clear)
        resources.callback(updates.withdraw_global)
        return Rounds(plan, state, loop, pipeline, roster, updates, _tell, lambda: self._pause(loop, deadline))

    def _drive(self, rounds: Rounds, loop: RoundLoop) -> None:
        state, plan = self._state, self._plan
        if self._is_over:
            say(
                f"{plan.name} ended after round {loop.worker.progress.step}, so it makes no more. "
                f"Continue it with more rounds and --resume, or {START_OVER}."
            )
            return
        loop.go_on(self._is_new)
        if not plan.rounds:
            return
        if self._is_new and state.model.weights:
            # On disk before any site is enlisted, or `--rounds 0` would give the new sites the old average.
            state.model.forget()
            loop.save()
        if self._is_new:
            rounds.start()
        rounds.run(state.first_round + plan.rounds)

    def _pause(self, loop: RoundLoop, deadline: Deadline) -> None:
        if self._is_ending:
            # It is inside a safe point already.
            if loop.session.signals.received or deadline.left() == 0:
                raise _Stopped
            return
        if deadline.left() == 0:
            loop.driver.asked.leave = "its time-out has passed"
            loop.worker.gate.attention = True
        loop.attend()

    def _end(self, rounds: Rounds, ending: Ending) -> Ending:
        self._is_ending = True
        try:
            rounds.end(self._out, ends_sites=self._of_config)
        except _Stopped:
            rounds.asking.pipeline.withdraw_before_leaving()
            return Ending("preempted", "it was stopped while it dismissed its sites")
        self._state.shortfall = rounds.shortfall
        notes = [rounds.shortfall, *rounds.left_out]
        return ending._replace(reason="\n".join(filter(None, [ending.reason, *notes])) or None)


def check_against_target(plan: Plan, target: Sequence[str]) -> None:
    names = set(target)
    if not any(map(is_glob, names)) and (plan.min_sites or 0) > len(names):
        raise UsageError(
            f"min_sites is {plan.min_sites}, and only {listing(names)} can be sites, so no round could ever close. "
            "Lower it, or name more sites."
        )
    for site in plan.samples_per_step if isinstance(plan.samples_per_step, dict) else ():
        # A misspelling would weight that site in another unit than the others.
        if is_glob(site) or not matches(site, target):
            raise UsageError(
                f"samples_per_step has {site!r}, which is not the name of one of the sites ({listing(names)})."
            )


def _tell(text: str) -> None:
    # It may quote a site.
    say(printable(text))
