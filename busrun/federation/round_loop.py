"""The federation as a worker whose steps are rounds. That gives it checkpoints, a history, evaluators and control."""

from collections.abc import Callable

from busrun.protocol.arguments import FOR_SITES
from busrun.state.registry import Registry
from busrun.worker.features.base import Feature
from busrun.worker.loop.driver import LoopDriver
from busrun.worker.options import Options
from busrun.worker.session import Session
from busrun.worker.states import Ending


class _RoundsDriver(LoopDriver):
    # The sites could not follow it back to a checkpoint, or to other weights.
    lacks = frozenset({"abort", "set", "call", "load_weights", "mirror", "profile", *FOR_SITES})
    makes_steps = waits_for_scores = True


class RoundLoop(Feature):
    def __init__(self, options: Options, registry: Registry, before_end: Callable[[Ending], Ending]) -> None:
        """`before_end` gets an end that is for good, before that is on disk. It may turn it into a preemption."""
        self.driver, self._before_end = _RoundsDriver(), before_end
        # The plan is compared by the federation, since a finished one may be followed by any other.
        self.driver.description = {part: {} for part in ("given", "params", "starting", "source")}
        self.driver.description["platform"] = {"the kind of device": ""}
        self.session = session = Session(options, registry, self.driver, extras=[self])
        assert session.scoring and session.checkpoints.saver
        self.worker, self._loop, self._scoring = session.worker, session.loop, session.scoring
        self._checkpoints, self._saver = session.checkpoints, session.checkpoints.saver

    def attend(self) -> None:
        """A safe point, if anything asks for one."""
        if self.worker.gate.attention or self.worker.has_mail[0]:
            self.session.point.reach()

    def go_on(self, is_new: bool) -> None:
        """Past the checkpoint that it started from, and past that one's ending."""
        self._loop.state.begin_loop(None)
        self._loop.arrive(quietly=True)
        self._loop.going_back.forget_earlier_ending()
        if is_new and self._scoring.stopping:
            self._scoring.stopping.restore(None, (), be_patient=False)

    def count_round(self, values: dict[str, float]) -> None:
        self._loop.begin_step()
        self.worker.recorder.log(dict(values))
        self._loop.count(batches=1, steps=1)
        self._loop.end_epoch(self.worker.progress.step)

    def commit(self, meanwhile: Callable[[], object]) -> None:
        """A safe point that returns when the present state is on disk. If the disk refuses, it holds."""
        while True:
            self._checkpoints.want_one()
            self.session.point.reach()
            meanwhile()
            self._saver.wait()
            if self._checkpoints.failure is None:
                return
            self.session.point.reach()

    def save(self) -> None:
        """With no safe point, and also while there is no model."""
        self._checkpoints.save_now()

    def wait_for_writer(self) -> None:
        self._saver.wait()

    def review_ending(self, ending: Ending) -> Ending:
        if ending.state != "preempted" and not self._loop.state.returning_to:
            ending = self._before_end(ending)
        return ending if self._loop.state.is_built() else ending._replace(keeps="nothing")
