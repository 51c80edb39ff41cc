"""How one call of a Trainer's `run()` follows on another, in the same process or after a restart."""

from collections.abc import Callable, Iterator
from typing import Any, cast

from msgspec import structs

from busrun.checkpoint.content import FOUND, Content, section_of
from busrun.checkpoint.files import Checkpoint, at_epoch_start
from busrun.notices import say
from busrun.protocol.errors import UsageError
from busrun.state.plain import freeze, thaw
from busrun.state.progress import Progress
from busrun.state.staging import Staging
from busrun.trainer.attached import Lifecycle, TrainingSession
from busrun.trainer.driver import Loop
from busrun.trainer.fit_loop import FitLoop
from busrun.trainer.limits import Position, RunLimit
from busrun.trainer.models import switch_to_training
from busrun.trainer.stored import as_state, origin_of, position_in, without_pieces
from busrun.worker.features.scoring.stopping import BestSoFar
from busrun.worker.link.recorder import Recorder
from busrun.worker.loop.limits import say_completed, say_terminated
from busrun.worker.options import Options


class Runs:
    def __init__(
        self, fit: FitLoop, lifecycle: Lifecycle, options: Callable[[], Options], place: Callable[[], None]
    ) -> None:
        self._fit, self._lifecycle, self._options, self._place = fit, lifecycle, options, place
        self._trainer, self._driver = fit.state.runner, lifecycle.driver
        self.recorder: Recorder | None = None
        self.best = BestSoFar()
        self.finished: list[tuple[int, int, str]] = []
        """The limit and the outcome of each run that has ended in this process."""
        self.finished_before: list[tuple[int, int, str]] = []
        """Those of the process that wrote the checkpoint."""
        self._carried: Content | None = None
        self._is_catching_up = self._has_attached = self._is_another_run = self._is_loaded = False

    def prepare(self, given: RunLimit | None, steps: int | None, data: Any, restart: bool) -> None:
        """Leave the driver with a loop to advance: the parked one, or a new one."""
        limit, restart = self._plan(given, steps, data, restart)
        if data is not None:
            self._fit.data.use(data)
        self._fit.limit = limit
        if restart:
            self._driver.leave("its script counts from 0 again")
        self._place()
        if session := TrainingSession.of(self._driver):
            if data is not None:
                session.note_other_data()
            session.aim(limit, steps)
        else:
            self._driver.loop = self._begin(steps, restart)

    def capture(self) -> dict[str, Any]:
        state, best = self._capture(), self.best
        if (run := state["run"]) and run["stopping"] and best.score and best.score.path:
            weights = freeze(best.modules(), "the best weights", Staging().copy)
            state["run"] = {**run, "stopping": {**run["stopping"], "weights": weights}}
        return state

    def load(self, content: Content | None) -> None:
        # Checkpoints of another run are not this one's to prune.
        self._is_another_run |= not (content and self._carried and origin_of(content) == origin_of(self._carried))
        self._carried, self._fit.data.is_new, self._is_catching_up = content, False, False
        self._is_loaded = True
        self.best = BestSoFar.saved_in(content and section_of(content, "stopping"))
        self._trainer.params.update(thaw(content["params"]) if content else {})
        at = content["position"] if content else None
        self._fit.state.progress = Progress(at["step"], at["epoch"], at["batch"]) if at else Progress()

    def _plan(self, given: RunLimit | None, steps: int | None, data: Any, restart: bool) -> tuple[RunLimit, bool]:
        """How far to go, and whether from 0."""
        has_completed = self._trainer.outcome == "completed" and not self._is_catching_up
        limit = given or (RunLimit() if has_completed and steps is not None else self._fit.limit)
        ends_by_itself = isinstance(self._fit.data.loader() if data is None else data, Iterator)
        if limit == RunLimit() and steps is None and not (self._options().settings.early_stopping or ends_by_itself):
            raise UsageError("say how far to train: run(max_epochs=...), run(max_steps=...) or run(steps=...).")
        position = self._carried and position_in(self._carried)
        if session := TrainingSession.of(self._driver):
            position = Position(self._trainer.epoch, self._trainer.step, session.is_in_epoch())
        if self._is_catching_up:
            return limit, False
        if restart or not position:
            return limit, restart
        limit.refuse_if_behind(position)
        return limit, has_completed and not limit.lies_beyond(position)

    def _begin(self, steps: int | None, restart: bool) -> Loop:
        data = self._fit.data
        data.loader()
        if split := data.validation_split():
            data.splits.loader(split, False)
        self._fit.training.replicate()
        switch_to_training(self._trainer.models.values())
        options, registry, carried = self._options(), self._fit.registry(), None if restart else self._carried
        restart, self._is_another_run = restart or self._is_another_run, False
        if restart or (self._has_attached and options.resume == "never"):
            options = structs.replace(options, resume="never" if restart else "auto")
        if carried is None:
            self._fit.state.epoch_metrics.reset()
        elif data.is_new or not position_in(carried).is_in_epoch:
            carried = self._with_found(at_epoch_start(carried), lambda: None)
        else:
            # The epoch's opening hooks run again, and what they do is then undone.
            carried = {**carried, "state": registry.capture(Staging())}
            found = self._driver.found
            carried = self._with_found(carried, lambda: found and found.capture_between_runs(registry))
        if carried:
            carried = {**carried, "params": freeze(self._trainer.params, "params", Staging().copy_with_device)}
        self._driver.carried, data.is_new = Checkpoint(None, carried) if carried else None, False
        return self._lifecycle.run(options, registry, self._train(steps), self._before_leaving)

    def _with_found(self, carried: Content, own: Callable[[], object]) -> Content:
        """What this Trainer has left is still in its attributes, with what its script has done to them since."""
        is_loaded, self._is_loaded = self._is_loaded, False
        return carried if is_loaded else cast(Content, {**carried, FOUND: own()})

    def _train(self, steps: int | None) -> Loop:
        session = TrainingSession.of(self._driver)
        assert session
        self.recorder, self.best, self._has_attached = session.recorder, session.best, True
        self._carried, self._driver.carried, self._is_loaded = None, None, False
        self._skip_if_done(session, self._fit.limit)
        session.aim(self._fit.limit, steps)
        yield from self._lifecycle.with_fit_hooks(self._fit.run(session))

    def _skip_if_done(self, session: TrainingSession, limit: RunLimit) -> None:
        """Ends the worker if an earlier process has left nothing for this call to do."""
        self._is_catching_up = False
        if not (resumed := session.resumed_from_disk()):
            return
        position, ending = position_in(resumed[0]), resumed[1]
        earlier = self.finished_before[len(self.finished) :]
        if earlier and earlier[0][:2] == limit:
            say("the checkpoint is from a later call of run(), so this one trains nothing.")
            self._is_catching_up = True
            session.skip("completed" if earlier[0][2] == "completed" else "terminated")
        if ending and ending[0] == "terminated":
            say_terminated(position.step, ending[1])
            session.skip()
        limit.refuse_if_behind(position)
        if ending and not limit.lies_beyond(position):
            say_completed(position.step, "epochs or steps")
            session.skip()
        session.reopen()

    def _before_leaving(self) -> None:
        session, self.recorder = TrainingSession.of(self._driver), None
        assert session
        if outcome := self._trainer.outcome:
            self.finished.append((*self._fit.limit, outcome))
        if not self._is_catching_up:
            self._carried = without_pieces(session.returning_to() or session.capture(with_pieces=False))
            # What was taken from it is gone, and must not be skipped a second time.
            self._fit.data.is_new |= session.reads_iterator()

    def _capture(self) -> dict[str, Any]:
        session, state = TrainingSession.of(self._driver), self._fit.state
        if session is None:
            return as_state(self._fit.registry().capture(Staging()), self._carried)
        if content := session.returning_to():
            return as_state(self._fit.registry().capture(Staging()), without_pieces(content))
        under_way = None if self._driver.is_at_safe_point else self._fit.under_way
        if self._trainer.mode != "train" or (under_way == "step" and state.last_step <= state.progress.step):
            raise UsageError("the middle of a step has no state to continue from. Use apply(), or a batch_end hook.")
        content = session.capture(after=under_way)
        return as_state(content["state"], without_pieces(content))
