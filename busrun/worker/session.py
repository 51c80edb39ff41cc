"""Building a worker from its features, opening it and closing it. Nothing else knows all of its parts."""

import copy
import math
import threading
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from busrun.checkpoint.claim import Claim
from busrun.data.loader_workers import shield_unforked_workers
from busrun.data.passes import Passes
from busrun.found.state import FoundState
from busrun.inspection.secrets import secrets_around
from busrun.loader_shield import shield_fork_server
from busrun.notices import warn
from busrun.protocol.arguments import BY_COMMAND, FOR_SITES, Stack
from busrun.protocol.errors import BusrunError, UsageError
from busrun.protocol.lifecycle import FINISHED, State
from busrun.protocol.masking import without
from busrun.state.registry import Registry
from busrun.worker import current
from busrun.worker.command_log import CommandLog
from busrun.worker.control import Control
from busrun.worker.features.base import Feature
from busrun.worker.features.changes.evaluator import EvaluatorChanges
from busrun.worker.features.changes.feature import Changes
from busrun.worker.features.checkpoints.feature import Checkpoints
from busrun.worker.features.evaluation import Evaluation
from busrun.worker.features.forking import Forking
from busrun.worker.features.going_back import GoingBack
from busrun.worker.features.inspecting import Inspecting
from busrun.worker.features.offload import Offloading
from busrun.worker.features.pacing import Pacing
from busrun.worker.features.pins import Pins
from busrun.worker.features.profiling.feature import Profiling
from busrun.worker.features.replay import CommandReplay
from busrun.worker.features.rollback import Rollback
from busrun.worker.features.scoring.feature import Scoring
from busrun.worker.features.scoring.stopping import BestSoFar
from busrun.worker.features.site.feature import Site
from busrun.worker.features.skipping import Skipping
from busrun.worker.features.stalls.feature import Stalls
from busrun.worker.features.weights import WeightRequests
from busrun.worker.link.inbox import Inbox
from busrun.worker.loop.driver import Leave, LoopDriver
from busrun.worker.loop.evaluating import Evaluating
from busrun.worker.loop.interface import Loop
from busrun.worker.loop.training import Training
from busrun.worker.options import Options
from busrun.worker.run_state import RunState
from busrun.worker.safe_point import SafePoint
from busrun.worker.signals import Signals
from busrun.worker.start_checks import check_alike, check_process
from busrun.worker.start_note import note_start
from busrun.worker.states import Ending, Exit, Reopen
from busrun.worker.worker import Worker

# Few runs have these, and importing them would delay the first step of all.
if TYPE_CHECKING:
    from busrun.worker.features.mirror import Mirror
    from busrun.worker.features.verify import Verify

_BLAME_SECONDS = 0.5
_GOODBYE_SECONDS = 5.0
# A scheduler's kill may follow soon, and the next start sends what the coordinator has not taken.
_PREEMPTED_GOODBYE_SECONDS = 1.5
_HASTY_GOODBYE_SECONDS = 0.3


class Session:
    loop: Loop
    """A trainer's, as are `checkpoints` and `scoring`."""
    checkpoints: Checkpoints
    scoring: Scoring | None = None
    verify: "Verify | None" = None
    pins: Pins | None = None

    def __init__(
        self,
        options: Options,
        registry: Registry,
        driver: LoopDriver | None = None,
        extras: Sequence[Feature] = (),
        found: FoundState | None = None,
        params: dict[str, Any] | None = None,
        passes: Passes | None = None,
    ) -> None:
        """`params` becomes the worker's live ones. `passes` are those of a framework, which loads by itself."""
        is_resumable = options.checkpoint_directory() or (driver and driver.makes_steps and not options.launch.probe)
        is_saved = options.role == "trainer" and is_resumable
        try:
            check_process(options)
            shield_fork_server()
            shield_unforked_workers()
            if options.launch.fork:
                from busrun.worker.fork_files import watch_tensor_files

                watch_tensor_files()
            self.worker = worker = Worker(
                options,
                registry,
                found if is_saved else None,
                copy.deepcopy(options.params) if params is None else params,
            )
        except BaseException:
            _give_up_bus(options)
            raise
        self.recorder = worker.recorder
        self.signals = Signals(options.settings.signals, worker.gate.knock)
        self._driver = driver = driver or LoopDriver()
        # The parts that ask all features get this list, which is whole before any of them is used.
        self._features = features = list(extras)
        self._departing = threading.Lock()
        try:
            check_alike(worker)
            self.control = Control(worker, driver, features)
            self.offloading = Offloading(worker, features)
            features += [Profiling(worker, self.control), Stalls(worker, self.control, self._loop_start)]
            if found:
                features.append(
                    Inspecting(worker.ranks, found, None if is_saved else "an evaluator has no checkpoints")
                )
            self.loops = self._build_trainer(passes) if options.role == "trainer" else self._build_evaluator()
            if link := worker.link:
                kinds = {*self.point.handlers, Stack}
                commands = [name for name, kind in BY_COMMAND.items() if kind in kinds and name not in driver.lacks]
                inbox = Inbox(worker, self.control, features, commands, self._departing)
                worker.ranks.together("joining the bus", lambda: link.start(inbox))
        except BaseException as error:
            worker.ranks.fail(repr(error))
            worker.ranks.close()
            worker.close()
            if hasattr(self, "loop"):
                self.loop.state.close()
            _give_up_bus(options)
            raise
        if not options.is_guest:
            current.logs.insert(0, self.recorder.log)
        try:
            self.signals.install()
            if options.role == "trainer":
                self.loop.going_back.choose_start()
            for feature in features:
                feature.open()
        except BaseException as error:
            self.leave(error)
            _give_up_bus(options)
            raise
        if options.own_bus:
            options.own_bus.note_start()
        note_start(worker, self.loop.state.description if options.role == "trainer" else {})

    def _build_trainer(self, passes: Passes | None) -> Training:
        worker, control, driver = self.worker, self.control, self._driver
        features, offloading = self._features, self.offloading
        options = worker.options
        claim = Claim(options.prepare_checkpoint_directory) if options.checkpoint_directory() else None
        commands = CommandLog(worker, claim)
        state = RunState(worker, control, driver, self.signals, features, passes, resumable=claim is not None)
        self.checkpoints = checkpoints = Checkpoints(worker, control, driver, state, claim, commands, features)
        mirror = self._mirror((lambda: claim.path) if claim else None, checkpoints.wait_for_writes)
        going_back = GoingBack(worker, control, driver, state, checkpoints, commands, offloading, features, mirror)
        pacing = Pacing(control, worker.progress, offloading, checkpoints.save_now)
        # They act in this order: those that may want a checkpoint, or change what goes into one, come before it.
        features += [pacing, Changes(worker, control, offloading, checkpoints), WeightRequests(worker, control)]
        if driver.lacks.isdisjoint(FOR_SITES) and not options.launch.probe:
            features.append(Site(worker, control, driver, state, checkpoints, pacing, offloading))
        self.scoring = Scoring(worker, control, state, claim, checkpoints, commands, driver)
        features.append(self.scoring)
        replay = CommandReplay(worker, state, checkpoints, commands)
        features += [replay, *filter(None, [mirror]), checkpoints, going_back, offloading]
        features += self._ways_back(state, claim, going_back, replay, pacing)
        self.pins = Pins(worker.ranks, checkpoints) if claim else None
        features += [self.pins] if self.pins else []
        if options.launch.probe:
            from busrun.worker.features.verify import Verify

            self.verify = Verify(state, control, driver, checkpoints)
            features.append(self.verify)
        self.point = SafePoint(worker, control, driver, self.signals, features)
        self.loop = Loop(self.point, control, state, going_back, features)
        return Training(self.loop, self.signals, self.verify)

    def _build_evaluator(self) -> Evaluating:
        worker, control, features, offloading = self.worker, self.control, self._features, self.offloading
        evaluation, kept = Evaluation(worker, control), EvaluatorChanges(worker)
        features += [Pacing(control, worker.progress, offloading, save=lambda: None), WeightRequests(worker, control)]
        features += [Changes(worker, control, offloading, kept), evaluation, kept, offloading]
        if mirror := self._mirror(worker.options.prepare_checkpoint_directory if worker.link else None, lambda: None):
            features.append(mirror)
        self.point = SafePoint(worker, control, self._driver, self.signals, features)
        return Evaluating(self.point, control, evaluation)

    def _loop_start(self) -> int | None:
        if self.worker.options.role == "evaluator":
            return 0
        loop = self.loop.state.loop
        return loop.start[0] if loop.kind else None

    def _ways_back(
        self, state: RunState, claim: Claim | None, going_back: GoingBack, replay: CommandReplay, pacing: Pacing
    ) -> list[Feature]:
        worker, control, rule = self.worker, self.control, self.worker.options.settings.recover
        if rule and (lacking := self._driver.lacks & {"abort", "skip"}):
            raise UsageError(f"this job cannot {min(lacking)} while it runs. Leave out recover=.")
        if rule and not (claim or worker.options.is_bare):
            warn("recover is off: it needs checkpoints, and so a bus or a checkpoint_dir.")
        if claim is None or "abort" in self._driver.lacks:
            return []
        features = [Rollback(worker, control, going_back, pacing), Skipping(state, control, replay, pacing)]
        if rule:
            from busrun.worker.features.recovery import Recovery

            features.append(Recovery(rule, worker, control, state, self.checkpoints, going_back, replay))
        stopping = self.scoring.stopping if self.scoring else None
        if worker.link and "fork" not in self._driver.lacks:
            features.append(Forking(worker, control, claim, going_back, replay, stopping))
        return features

    def _mirror(self, directory: Callable[[], Path] | None, wait_for_writes: Callable[[], None]) -> "Mirror | None":
        if not self.worker.options.settings.mirror:
            return None
        if "mirror" in self._driver.lacks or directory is None:
            cause = "it has no checkpoint directory" if directory is None else "part of its state is in other files"
            raise UsageError(f"this worker cannot have a mirror, since {cause}. Leave out mirror= and $BUSRUN_MIRROR.")
        from busrun.worker.features.mirror import Mirror

        return Mirror(self.worker, directory, wait_for_writes)

    @property
    def best(self) -> BestSoFar:
        return self.scoring.stopping.best if self.scoring and self.scoring.stopping else BestSoFar()

    def declare_samples(self, count: int) -> None:
        if self.worker.options.role == "trainer":
            self.loop.state.samples.declare(count)

    def reopen(self, pins: bool) -> None:
        """For a run that has completed. If it `pins`, its last checkpoint is kept."""
        self.control.send(Reopen())
        if pins and self.pins:
            self.pins.pin_end_of_loop(self.loop.state.loop.number)
        for feature in self._features:
            feature.reopen()

    def leave(self, error: BaseException | None) -> State:
        """Raises if the end is a signal's doing, or if ending fails."""
        if self.worker.is_inherited:
            return self.worker.standing[0]
        self.signals.leave_at_once(False)
        try:
            if error is None:
                self.loops.finish()
        except Leave:
            pass
        except BaseException as late_error:
            self._depart(late_error)
            raise
        ending = self._depart(error)
        self.signals.pass_on()
        # Also when the signal came too late to cut the run short: whoever sent it wants the process gone.
        if self.signals.received and (error is None or isinstance(error, Leave)):
            self.signals.leave()
        return ending.state

    def _depart(self, error: BaseException | None) -> Ending:
        worker, control = self.worker, self.control
        details = blamed = None
        # Code of the user's runs on the way out too.
        if control.ending is None or isinstance(error, Exception):
            assert error is not None
            self.loops.note_failure(error)
            for feature in self._features:
                feature.note_failure()
            ending, details = _ending_for(error, self.signals)
            details = details and control.trace.report() + details
            # A collective fails with a RuntimeError when another rank has died, a moment before that is known here.
            blame = worker.ranks.blame(_BLAME_SECONDS if isinstance(error, RuntimeError) else 0)
            if blame and not self.signals.has_left_at_once:
                blamed, ending = blame[0], ending._replace(reason=f"rank {blame[0]} {blame[1]}")
            control.send(Exit(ending))
            worker.ranks.fail(ending.reason or "")
            if worker.options.role == "trainer":
                # The step that failed may have logged the reason.
                worker.recorder.flush(math.inf, wait=False)
        assert control.ending
        ending, hasty = control.ending, self.signals.impatient
        try:
            # First, so that whoever hears of the end can start the next process at once.
            for feature in self._features:
                feature.close(wait=not hasty)
            # A forced end has it, and does not give it back.
            self._departing.acquire()
            # A GPU that has failed would fail again when asked for a value.
            snapshot = worker.snapshot(
                details is None,
                state=ending.state,
                reason=ending.reason,
                traceback=details,
                blames=blamed,
                signal=self.signals.received and int(self.signals.received),
            )
            patience = _PREEMPTED_GOODBYE_SECONDS if ending.state == "preempted" else _GOODBYE_SECONDS
            worker.leave(snapshot, control.last_outcomes(snapshot), _HASTY_GOODBYE_SECONDS if hasty else patience)
            if not hasty:
                worker.ranks.wait_for_goodbyes()
        finally:
            worker.ranks.close()
            worker.close()
            if worker.recorder.log in current.logs:
                current.logs.remove(worker.recorder.log)
            if own_bus := worker.options.own_bus:
                is_as_meant = error is None or isinstance(error, Leave)
                is_cut_off = ending.state == "completed" and self.signals.received and self._driver.may_reopen
                own_bus.close(is_finished=ending.state in FINISHED and is_as_meant and not is_cut_off)
            self.signals.release()
        return ending


def _ending_for(error: BaseException, signals: Signals) -> tuple[Ending, str | None]:
    if signals.received and signals.has_left_at_once:
        return Ending("preempted", f"it got {signals.received.name} on its way back to where it had stopped"), None
    if isinstance(error, KeyboardInterrupt):
        return Ending("preempted", "it was stopped at once, with no new checkpoint"), None
    if isinstance(error, SystemExit) and not error.code:
        return Ending("terminated", "the script exited inside its loop or block, with no new checkpoint"), None
    reason = str(error) if isinstance(error, BusrunError) else "".join(traceback.format_exception_only(error)).strip()
    # Both go to every subscriber, and the reason into an alert.
    secrets = secrets_around(error)
    return Ending("failed", without(reason, secrets)), without("".join(traceback.format_exception(error)), secrets)


def _give_up_bus(options: Options) -> None:
    if options.own_bus:
        options.own_bus.give_up()
