"""A worker's life, from entering the `with` block to leaving it."""

import math
import threading
import traceback

import torch

from busrun.notices import warn
from busrun.protocol.errors import BusrunError
from busrun.protocol.lifecycle import State
from busrun.state.registry import Registry
from busrun.worker.evaluating import Evaluating
from busrun.worker.evaluator_point import EvaluatorPoint
from busrun.worker.member import Member
from busrun.worker.obeying import Ending
from busrun.worker.options import Options
from busrun.worker.orders import Task
from busrun.worker.owner import Owner
from busrun.worker.probe import ProbedPoint
from busrun.worker.ranks.crew import launched_ranks
from busrun.worker.safe_point import Leave, SafePoint
from busrun.worker.signals import Signals
from busrun.worker.site.point import SitePoint
from busrun.worker.stopping import BestSoFar
from busrun.worker.stuck import end_by_force
from busrun.worker.trainer_point import TrainerPoint
from busrun.worker.training import Training

_BLAME_SECONDS = 0.5
_GOODBYE_SECONDS = 5.0
# A scheduler's kill may follow soon, and the next start sends what the coordinator has not taken.
_PREEMPTED_GOODBYE_SECONDS = 1.5
_HASTY_GOODBYE_SECONDS = 0.3


class Attachment:
    def __init__(
        self,
        options: Options,
        registry: Registry,
        owner: Owner | None = None,
        trainer_point: type[TrainerPoint] = SitePoint,
    ) -> None:
        _check_process(options)
        self.member = member = Member(options, registry)
        if options.role == "trainer":
            member.commands = trainer_point.COMMANDS
        self.recorder = member.recorder
        self.signals = Signals(options.settings.signals, member.gate.knock)
        self._departing = threading.Lock()
        self.point: SafePoint
        self.loops: Training | Evaluating
        try:
            member.on_force = self._force
            _check_alike(member)
            if member.link:
                member.crew.together("joining the bus", member.link.start)
            if options.role == "trainer":
                self.point = trainer = (ProbedPoint if options.launch.probe else trainer_point)(
                    member, self.signals, owner
                )
                self.loops = Training(trainer, self.signals)
            else:
                self.point = evaluator = EvaluatorPoint(member, self.signals, owner)
                self.loops = Evaluating(evaluator)
        except BaseException as error:
            member.crew.fail(repr(error))
            member.crew.close()
            member.close()
            raise
        try:
            self.signals.install()
            self.point.open()
        except BaseException as error:
            self.leave(error)
            raise

    @property
    def best(self) -> BestSoFar:
        stopping = self.point.scoring.stopping if isinstance(self.point, TrainerPoint) else None
        return stopping.best if stopping else BestSoFar()

    def declare_samples(self, count: int) -> None:
        if isinstance(self.point, TrainerPoint):
            self.point.state.samples.declare(count)

    def leave(self, error: BaseException | None) -> State:
        """Raises if the end is a signal's doing, or if ending fails."""
        if self.member.is_inherited:
            return self.member.standing[0]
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

    def _force(self, task: Task) -> None:
        """On the link's thread."""
        if self._departing.acquire(blocking=False):
            point = getattr(self, "point", None)
            note = point.note_forced_end if isinstance(point, TrainerPoint) else lambda _: None
            end_by_force(self.member, task, note)

    def _depart(self, error: BaseException | None) -> Ending:
        member, point = self.member, self.point
        details = blamed = None
        # Code of the user's runs on the way out too.
        if point.ending is None or isinstance(error, Exception):
            assert error is not None
            self.loops.note_failure(error)
            applied = point.ending.applied if point.ending else []
            point.ending, details = _ending_for(error, self.signals)
            point.ending.applied = applied
            # A collective fails with a RuntimeError when another rank has died, a moment before that is known here.
            blame = member.crew.blame(_BLAME_SECONDS if isinstance(error, RuntimeError) else 0)
            if blame and not self.signals.has_left_at_once:
                blamed, point.ending.reason = blame[0], f"rank {blame[0]} {blame[1]}"
            member.crew.fail(point.ending.reason or "")
            if member.options.role == "trainer":
                # The step that failed may have logged the reason.
                member.recorder.flush(math.inf, wait=False)
        ending, hasty = point.ending, self.signals.impatient
        try:
            # First, so that whoever hears of the end can start the next process at once.
            point.close(wait=not hasty)
            # A forced end has it, and does not give it back.
            self._departing.acquire()
            # A GPU that has failed would fail again when asked for a value.
            snapshot = member.snapshot(
                details is None,
                state=ending.state,
                reason=ending.reason,
                traceback=details,
                blames=blamed,
                signal=self.signals.received and int(self.signals.received),
            )
            patience = _PREEMPTED_GOODBYE_SECONDS if ending.state == "preempted" else _GOODBYE_SECONDS
            member.leave(snapshot, point.outcomes(snapshot), _HASTY_GOODBYE_SECONDS if hasty else patience)
            if not hasty:
                member.crew.see_others_out()
        finally:
            member.crew.close()
            member.close()
            self.signals.release()
        return ending


def _ending_for(error: BaseException, signals: Signals) -> tuple[Ending, str | None]:
    if signals.received and signals.has_left_at_once:
        return Ending("preempted", f"it got {signals.received.name} on its way back to where it had stopped"), None
    if isinstance(error, KeyboardInterrupt):
        return Ending("preempted", "it was stopped at once, with no new checkpoint"), None
    if isinstance(error, SystemExit) and not error.code:
        return Ending("terminated", "the script exited inside the block, with no new checkpoint"), None
    reason = str(error) if isinstance(error, BusrunError) else "".join(traceback.format_exception_only(error)).strip()
    return Ending("failed", reason), "".join(traceback.format_exception(error))


def _check_alike(member: Member) -> None:
    options = member.options
    own = f"name={options.name!r}, role={options.role!r}, {'a' if options.bus else 'no'} bus"
    own += f", {'a' if options.checkpoint_directory() else 'no'} checkpoint directory"
    for rank, other in enumerate(all_ranks := member.crew.gather("the start", own)):
        if other != all_ranks[0]:
            raise BusrunError(
                f"all ranks are one worker, and attach alike. Rank 0 has {all_ranks[0]}; rank {rank} has {other}."
            )


def _check_process(options: Options) -> None:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if launched_ranks() > 1 and not is_distributed and (options.bus or options.settings.checkpoint_dir):
        raise BusrunError(
            f"this process is one of {launched_ranks()} ranks, and has no process group. "
            "Call torch.distributed.init_process_group() before attach."
        )
    if options.launch.gpus and torch.cuda.device_count() < options.launch.gpus:
        warn(f"the config gives this worker {options.launch.gpus} GPU(s), but torch sees {torch.cuda.device_count()}.")
