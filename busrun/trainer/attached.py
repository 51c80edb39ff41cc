"""A Trainer's or an Evaluator's run as a worker. Only this module and the driver hold its session."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, Self

from busrun.checkpoint.content import Content
from busrun.gate import NEVER
from busrun.protocol.lifecycle import Finish
from busrun.protocol.settings import LaunchNote, Settings
from busrun.state.registry import Registry
from busrun.state.staging import Staging
from busrun.trainer.driver import Driver, Loop
from busrun.trainer.loop_state import LoopState
from busrun.worker.loop.driver import Leave
from busrun.worker.loop.evaluating import Evaluating
from busrun.worker.loop.training import Training
from busrun.worker.options import Options
from busrun.worker.own_bus import with_own_bus
from busrun.worker.session import Session
from busrun.worker.states import Ending, Exit


@dataclass
class Lifecycle:
    """The `with` block of a plain loop, and the ways out of it."""

    state: LoopState
    driver: Driver
    release: Callable[[], None]
    """Lets go of the data and the GPU."""
    _is_terminating: bool = False
    _before: Options | None = None

    @property
    def is_attached(self) -> bool:
        return self.driver.session is not None

    @property
    def is_offloaded(self) -> bool:
        return bool(self.driver.session and self.driver.session.offloading.is_out)

    def run(
        self, options: Options, registry: Registry, loop: Loop, before_leaving: Callable[[], None] = lambda: None
    ) -> Loop:
        state, runner, driver = self.state, self.state.runner, self.driver
        # The first run() chooses the folder. If it could have none, the later ones do not try.
        if self._before is None or self._before.own_bus:
            options = self._before = with_own_bus(options, registry, driver.found, self._before)
        if options.own_bus:
            options.own_bus.lingers = True
        driver.make_room(options)
        session = driver.session = Session(options, registry, driver, found=driver.found)
        state.progress, runner.params = session.worker.progress, session.worker.tuning.params
        runner.outcome, runner.reason, state.last_step = None, None, 0
        try:
            with contextlib.suppress(Leave):
                yield from loop
                session.loops.finish()
            ending = session.control.ending
            assert ending
            if ending.state == "completed" or ending.state == "terminated":
                runner.outcome, runner.reason = ending.state, ending.reason
            before_leaving()
        except BaseException as error:
            session.leave(error)
            raise
        finally:
            runner.batch = runner.output = runner.loss = None
            state.last_step = 0
        session.leave(Leave())

    def with_fit_hooks(self, loop: Loop) -> Loop:
        assert self.driver.session
        state, control = self.state, self.driver.session.control
        try:
            state.fire("fit_start")
            yield from loop
        except Leave:
            ending = control.ending
            assert ending
            if ending.state == "preempted":
                control.tell_of_hold()
                raise
            state.runner.outcome, state.runner.reason = "terminated", ending.reason
            with self.driver.aside():
                state.fire("terminate")
                state.fire("fit_end")
            if self._is_terminating or ending.command:
                self._is_terminating = False
                self.release()
            raise
        state.fire("fit_end")

    def terminate(self, reason: str) -> None:
        def end() -> None:
            if session := self.driver.session:
                session.control.request_end(reason)
                return
            runner = self.state.runner
            if runner.outcome is None:
                runner.outcome, runner.reason = "terminated", reason
                self.state.fire("terminate")
            runner.outcome, runner.reason, self._is_terminating = "terminated", runner.reason or reason, False
            self.release()

        self._is_terminating = True
        self.driver.request(end)


class EvaluationSession:
    """A view of an evaluator's worker, while it is attached."""

    def __init__(self, driver: Driver) -> None:
        session = driver.session
        assert session and isinstance(session.loops, Evaluating)
        self.ranks, self.recorder, self.batches = session.worker.ranks, session.recorder, session.loops.batches
        loops, self._control = session.loops, session.control
        self.evaluations = loops.evaluations if session.worker.options.settings.follows else loops.own_weights

    def is_aborted(self) -> bool:
        return self._control.is_aborting


class TrainingSession:
    """A view of a trainer's worker, while it is attached."""

    def __init__(self, session: Session) -> None:
        loops, worker = session.loops, session.worker
        assert isinstance(loops, Training)
        self._loop, self._loops = session.loop, loops
        self.progress, self.ranks, self.recorder = worker.progress, worker.ranks, worker.recorder
        self.best, self.declare_samples = session.best, session.declare_samples
        self.batches, self.begin_batches_anew = loops.batches, loops.begin_batches_anew
        self.set_limits = loops.set_limits

    @classmethod
    def of(cls, driver: Driver) -> Self | None:
        return cls(driver.session) if driver.session else None

    @classmethod
    @contextlib.contextmanager
    def alone(cls) -> Iterator[Self]:
        """A worker of its own, which has no bus, no checkpoints and no signals."""
        options = Options("fine_tune", "trainer", None, "auto", {}, Settings(signals=[]), LaunchNote())
        session = Session(options, Registry({}))
        try:
            yield cls(session)
        except BaseException as error:
            session.leave(error)
            raise
        session.leave(None)

    def epochs(self, count: int) -> Iterable[Any]:
        self._loops.sets_epoch = True
        return self._loops.epochs(count)

    def aim(self, limit: tuple[int, int], steps: int | None) -> None:
        """End at `limit`, and park after `steps` more steps."""
        self.set_limits(*limit)
        self._loop.point.driver.asked.park_at = NEVER if steps is None else self.progress.step + steps
        self._loop.point.worker.gate.attention = True

    def note_other_data(self) -> None:
        self._loop.state.other_data_at = self.progress.step

    def is_cut_short(self) -> bool:
        """Whether the batches have ended before their epoch did."""
        return bool(self._loop.state.returning_to) or self._loops.is_cut_short()

    def is_in_epoch(self) -> bool:
        return self._loop.state.data.feed is not None

    def reads_iterator(self) -> bool:
        feed = self._loop.state.data.feed
        return isinstance(feed and feed.loader, Iterator)

    def returning_to(self) -> Content | None:
        """The content of the checkpoint that it is on its way back to."""
        checkpoint = self._loop.state.returning_to
        return checkpoint.content if checkpoint else None

    def capture(self, with_pieces: bool = True, after: str | None = None) -> Content:
        return self._loop.state.capture(Staging(), with_pieces=with_pieces, after=after)

    def resumed_from_disk(self) -> tuple[Content, tuple[str, str | None] | None] | None:
        """That checkpoint's content, and the state and reason with which its run had ended, if it had."""
        checkpoint = self._loop.state.returning_to
        return (checkpoint.content, self._loop.going_back.ended_before) if checkpoint and checkpoint.path else None

    def reopen(self) -> None:
        """Train on, though the checkpoint's run had ended."""
        self._loop.going_back.ended_before = None

    def skip(self, outcome: Finish | None = None) -> NoReturn:
        """End with no step and no checkpoint: by default as the checkpoint's run had ended."""
        if outcome:
            self._loop.control.send(Exit(Ending(outcome)))
        else:
            # The script may read what its hooks had kept.
            self._loop.state.begin_loop(None)
            self._loop.state.restore()
            self._loop.state.end_loop(is_left_early=True)
            self._loop.stay_ended()
        raise Leave
