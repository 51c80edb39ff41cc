"""`busrun run`: start the workers, watch them until they end, and pass signals on."""

import collections
import contextlib
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from busrun.coordinator.alert_url import sender_for
from busrun.launch.exits import Exit, exit_code_of_run, judge_exit
from busrun.launch.hosting import Hosting
from busrun.launch.plan import WorkerPlan
from busrun.launch.processes import WorkerProcess, describe_exit, end_descendants
from busrun.notices import PREFIX
from busrun.process_setup import adopt_orphans, allow_many_descriptors
from busrun.protocol.errors import UsageError
from busrun.protocol.lifecycle import FINISHED, LIVE
from busrun.protocol.names import has_later_stage, listing, unknown_worker
from busrun.protocol.ranks import by_worker, summary
from busrun.protocol.settings import DEFAULT_SIGNALS, DUPLICATE_SECONDS, Resume
from busrun.protocol.snapshot import Snapshot
from busrun.transport.directory import BusDirectory, BusLocation

_POLL_SECONDS = 0.1
_TAIL_LINES = 30
_IMPATIENT_SECONDS = 1.0


class View(Protocol):
    def started(self) -> None: ...
    def show(self, snapshots: Sequence[Snapshot]) -> None: ...
    def output(self, worker: str, line: str) -> None: ...
    def tell(self, text: str) -> None: ...
    def close(self) -> None: ...


class Watched:
    def __init__(self, process: WorkerProcess, restarts: int = 0) -> None:
        self.restarts = restarts
        self.process = process
        self.name = process.plan.name
        self.snapshot: Snapshot | None = None
        self.code: int | None = None
        self.dismissed = False
        self.was_stranded = False
        """It followed a trainer that never came."""
        self.in_notice = False
        self.unshown: collections.deque[str] = collections.deque(maxlen=_TAIL_LINES)

    @property
    def has_attached(self) -> bool:
        return self.snapshot is not None and self.snapshot.has_attached

    def follow(self, stages: Sequence[Snapshot]) -> None:
        """Of a script's stages, the one that is at work, or was last. It may have gone on after one that failed."""
        names = [each.worker for each in stages]
        stages = [each for each in stages if each.state != "failed" or not has_later_stage(each.worker, names)]
        self.snapshot = min(stages, key=lambda x: (x.state in FINISHED, x.worker != self.name), default=self.snapshot)

    @property
    def exit(self) -> Exit | None:
        if self.code is None:
            return None
        found = judge_exit(self.code, self.snapshot, self.process.signals_sent)
        if self.was_stranded:
            return Exit("failed", 1)
        return Exit("ended", 0) if self.dismissed and found.kind == "preempted" else found

    @property
    def failed(self) -> bool:
        return self.exit is not None and self.exit.kind == "failed" and not self.was_stranded


class Supervisor:
    _view: View

    def __init__(self, bus: BusLocation, logs: BusDirectory, shows_all_output: bool) -> None:
        self._bus, self._logs = bus, logs
        self._shows_all_output = shows_all_output
        self._watched: list[Watched] = []
        self._signal: int | None = None
        self._resume: Resume | None = None
        self._signalled_at = 0.0
        self._kill_at: float | None = None

    def run(
        self,
        plans: Sequence[WorkerPlan],
        open_view: Callable[[], View],
        bind: str | None,
        resume: Resume | None,
        alert: str | None = None,
    ) -> int:
        """Returns the exit code."""
        alerts, self._resume = sender_for(alert), resume
        # The workers inherit that.
        allow_many_descriptors()
        names = [plan.name for plan in plans if plan.script is None]

        def host() -> Hosting:
            hosting = Hosting(self._bus, bind, alerts)
            hosted.callback(lambda: hosting.close(work_is_over=self._signal is None))
            hosting.check_names_are_free(names)
            return hosting

        with (
            contextlib.ExitStack() as shown,
            self._passing_signals_on([name for plan in plans for name in plan.signals]),
            contextlib.ExitStack() as hosted,
        ):
            try:
                # Nothing starts while a name, a port or a far bus may yet be refused. Otherwise the bus is set up while
                # the script imports torch.
                hosting = host() if names or bind or not self._bus.directory else None
                for plan in plans:
                    self._watched.append(Watched(self._start(plan, resume)))
                    if self._signal is not None:
                        # One to the whole job may have ended it already.
                        self._watched[-1].process.signals_sent.add(self._signal)
                        self._watched[-1].process.send_signal(self._signal)
                adopt_orphans()
                hosting = hosting or host()
                hosting.start([each.process.announcement() for each in self._watched])
                self._view = shown.enter_context(contextlib.closing(open_view()))
                self._view.started()
                self._watch(hosting)
            finally:
                end_descendants()
        return exit_code_of_run([each.exit for each in self._watched if each.exit], self._signal)

    def _start(self, plan: WorkerPlan, resume: Resume | None) -> WorkerProcess:
        return WorkerProcess(plan, str(self._bus), resume, self._logs)

    def _watch(self, hosting: Hosting) -> None:
        while True:
            exited = [each for each in self._watched if each.code is None and each.process.exit_code() is not None]
            for each in exited:
                each.code = each.process.exit_code()
                hosting.announce(each.process.announcement(each.code))
            snapshots = hosting.status()
            is_fork = any(each.process.plan.note.fork for each in self._watched)
            if snapshots is None and not (is_fork and hosting.take_over()):
                self._view.tell(
                    "the coordinator is away. The workers go on; "
                    f"`busrun coordinator --bus {self._bus}` brings it back."
                )
            workers = by_worker(snapshots or ())
            snapshots = [summary(ranks) for ranks in workers]
            for each in self._watched:
                each.process.look_for_ranks()
                own = [
                    whole
                    for whole, ranks in zip(snapshots, workers, strict=True)
                    if any(map(each.process.is_behind, ranks))
                ]
                each.follow(own)
                if each.code is not None and each.snapshot and each.snapshot.state in LIVE:
                    each.snapshot = None
                each.name = each.snapshot.worker if each.snapshot else each.name
                self._relay_output(each)
            self._view.show([each.snapshot for each in self._watched if each.snapshot])
            for each in exited:
                self._report_exit(each)
                self._restart_if_allowed(each, hosting)
            self._dismiss_stranded(snapshots)
            self._dismiss_around_federation()
            if all(each.code is not None for each in self._watched) and not self._is_still_needed(hosting, snapshots):
                return
            if self._kill_at is not None and time.monotonic() > self._kill_at:
                for each in self._watched:
                    each.process.send_signal(signal.SIGKILL)
            time.sleep(_POLL_SECONDS)

    def _relay_output(self, watched: Watched) -> None:
        for line in watched.process.new_lines():
            # A notice goes on over indented lines, and over the line that follows those.
            is_notice = line.startswith(PREFIX) or watched.in_notice
            watched.in_notice = is_notice and (line.endswith(":") or line.startswith("  "))
            if is_notice or self._shows_all_output:
                self._view.output(watched.name, line)
            else:
                watched.unshown.append(line)

    def _report_exit(self, watched: Watched) -> None:
        assert watched.code is not None and watched.exit
        if watched.failed:
            for line in watched.unshown:
                self._view.output(watched.name, line)
            snapshot = watched.snapshot
            has_culprit = snapshot and snapshot.world_size > 1 and snapshot.state in ("lost", "failed")
            cause = (
                (snapshot.reason or "").removesuffix(watched.process.log_hint).partition("\n")[0]
                if snapshot and has_culprit
                else f"it {describe_exit(watched.code)}"
            )
            again = f" after {watched.restarts} restart(s)" if watched.restarts else ""
            self._view.tell(f"{watched.name} failed{again}: {cause}. Its log is {watched.process.log}")
        elif (
            watched.exit.kind == "preempted"
            and self._signal is None
            and (followers := self._followers_of({watched.name}))
        ):
            self._view.tell(
                f"{watched.name} was preempted, and {followers[0].name} goes on waiting for it. "
                "Start it again with `busrun worker`, or stop with Ctrl-C."
            )

    def _restart_if_allowed(self, watched: Watched, hosting: Hosting) -> None:
        plan = watched.process.plan
        # One that never got going would fail in the same way again, and may not have put an old run aside yet.
        snapshot = watched.snapshot
        has_begun = snapshot and watched.has_attached and (snapshot.checkpoint or snapshot.role == "evaluator")
        # A run that has ended would train nothing.
        has_begun = has_begun and snapshot and snapshot.state not in FINISHED
        if not (watched.failed and has_begun and watched.restarts < plan.restarts) or self._signal or watched.dismissed:
            return
        resume: Resume = "always" if self._resume == "always" else "auto"
        again = Watched(self._start(plan, resume), watched.restarts + 1)
        self._watched[self._watched.index(watched)] = again
        hosting.announce(again.process.announcement())
        self._view.tell(
            f"starting {watched.name} again from its last checkpoint: restart {again.restarts} of {plan.restarts}."
        )

    def _followers_of(self, trainers: set[str]) -> list[Watched]:
        return [
            each for each in self._watched if each.code is None and each.snapshot and each.snapshot.follows in trainers
        ]

    def _dismiss_stranded(self, snapshots: Sequence[Snapshot]) -> None:
        """Send away whoever would wait for ever. A failed evaluator does not stop training, but a bad config does."""
        states = {each.worker: each.state for each in snapshots}
        failed = {each.name for each in self._watched if each.failed and states.get(each.name) not in FINISHED}
        bad_config = any(each.code == UsageError.exit_code and not each.has_attached for each in self._watched)
        for watched in self._watched:
            follows = watched.snapshot and watched.snapshot.follows
            if watched.code is not None or watched.dismissed:
                continue
            if bad_config or follows in failed:
                self._dismiss(watched, "the config has a mistake." if bad_config else "its trainer has failed.")
            elif follows and states and follows not in states:
                others = [each for each in self._watched if each is not watched]
                if not (others and all(each.has_attached for each in others)):
                    continue
                problem = f"{watched.name} follows {follows!r}, but {unknown_worker(follows, states)}"
                if all(each.code is not None or (each.snapshot and each.snapshot.follows) for each in others):
                    watched.was_stranded = True
                    self._dismiss(watched, problem)
                else:
                    self._view.tell(f"{problem} A script's own name= overrides the config's.")

    def _dismiss_around_federation(self) -> None:
        """Sites wait for their federation and it for them, which is in vain once either side has ended for good."""
        sites = [each for each in self._watched if each.process.plan.note.federation]
        name = sites[0].process.plan.note.federation if sites else None
        federation = next((each for each in self._watched if each.process.plan.name == name), None)
        if federation is None or self._signal is not None:
            return
        if federation.code is None:
            is_in_vain = all(each.failed for each in sites)
            if is_in_vain and not federation.dismissed:
                self._dismiss(federation, "all its sites have failed.")
        elif federation.snapshot and federation.snapshot.state == "preempted" and not federation.dismissed:
            self._view.tell(f"{name} was preempted, and its sites wait. Start it again with `busrun worker`.")
        else:
            has_broken_off = federation.failed and not (federation.snapshot and federation.snapshot.state in FINISHED)
            for site in sites:
                # One that it has terminated is on its way out.
                is_waiting = site.snapshot and site.snapshot.state in ("waiting", "interrupted")
                if site.code is None and not site.dismissed and (is_waiting or has_broken_off):
                    self._dismiss(site, f"{name} has {'failed' if has_broken_off else 'ended'}.")

    def _dismiss(self, watched: Watched, cause: str) -> None:
        watched.dismissed = True
        watched.process.send_signal(signal.SIGTERM)
        self._view.tell(f"stopping {watched.name}: {cause}")

    def _is_still_needed(self, hosting: Hosting, snapshots: Sequence[Snapshot]) -> bool:
        """Whether workers that someone else started are on the bus that this process hosts."""
        others = [each.worker for each in snapshots if each.state in LIVE]
        needed = bool(others) and hosting.is_embedded and self._signal is None
        if needed:
            self._view.tell(
                f"hosting the bus until the end of {listing(others)}, started elsewhere. Ctrl-C leaves them running."
            )
        return needed

    @contextlib.contextmanager
    def _passing_signals_on(self, configured: list[str]) -> Iterator[None]:
        numbers = {signal.Signals[name] for name in (*DEFAULT_SIGNALS, *configured)}
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
            numbers.remove(signal.SIGHUP)
        previous = {number: signal.signal(number, self._pass_on) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _pass_on(self, number: int, _frame: object) -> None:
        now = time.monotonic()
        if self._signal is None:
            self._signal, self._signalled_at = number, now
        elif number == signal.SIGINT and now - self._signalled_at > DUPLICATE_SECONDS:
            self._kill_at = self._kill_at or now + _IMPATIENT_SECONDS
        for each in self._watched:
            each.process.send_signal(number)
