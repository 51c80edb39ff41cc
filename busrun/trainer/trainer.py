"""`Trainer`: runs, and how one follows on another in the same process."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from busrun.notices import say
from busrun.protocol.errors import BusrunError, UsageError
from busrun.protocol.snapshot import Best
from busrun.state.checkpoint import Checkpoint, at_epoch_start
from busrun.state.modules import TrainingFlags, modes_of, set_modes
from busrun.state.plain import freeze, thaw
from busrun.state.staging import Staging
from busrun.trainer import stored
from busrun.trainer.driver import Loop
from busrun.trainer.fine_tuning import FineTuning
from busrun.trainer.learning import check_had_batches
from busrun.trainer.models import merge_weights
from busrun.trainer.progress_bar import progress_bar
from busrun.trainer.ranks import place_among_ranks
from busrun.trainer.runs import Position, RunLimit, limit_of
from busrun.worker.attachment import Attachment
from busrun.worker.gate import NEVER
from busrun.worker.limits import say_completed, say_terminated
from busrun.worker.obeying import Ending
from busrun.worker.owner import PARKED
from busrun.worker.progress import Progress
from busrun.worker.safe_point import Leave
from busrun.worker.stepper import check_count
from busrun.worker.stopping import BestSoFar
from busrun.worker.trainer_point import TrainerPoint
from busrun.worker.training import Training


class Trainer(FineTuning):
    """A training loop with hooks, alone or on a bus. docs/classes.md lists its keywords, which include `attach`'s."""

    def __init__(self, *, max_epochs: int | None = None, max_steps: int | None = None, **keywords: Any) -> None:
        self._reach = limit_of(max_epochs, max_steps) or RunLimit()
        super().__init__(**keywords)
        self._driver.scorer = self._scorer
        self._source: Any = "train"
        self._source_loader: Any = None
        self._carried: stored.Content | None = None
        self._finished: list[tuple[int, int, str]] = []
        """The reach and the outcome of each run that has ended in this process."""
        self._finished_before: list[tuple[int, int, str]] = []
        """Those of the process that wrote the checkpoint."""
        self._is_catching_up = self._has_attached = self._has_new_source = self._is_another_run = False
        self._modes: TrainingFlags = []
        self._best = BestSoFar()
        self._moment: str | None = None

    def run(
        self,
        max_epochs: int | None = None,
        *,
        max_steps: int | None = None,
        steps: int | None = None,
        data: Any = None,
        restart: bool = False,
    ) -> dict[str, float]:
        """Train until the run ends or is interrupted. Returns the last epoch's metrics; `outcome` says if it ended.

        Args:
            max_epochs: End after this many epochs in all. Repeating a number that was reached counts from 0 again.
            max_steps: End at this step.
            steps: Hold, and return, after this many more steps.
            data: A split's name, or data of any kind, to train on from now on.
            restart: Count from 0 again, and keep the checkpoints so far aside. The weights stay as they are.
        """
        given = limit_of(max_epochs, max_steps)
        if steps is not None:
            check_count("steps", steps, least=0)
        with self._driver.driving():
            if self.outcome == "terminated" and not restart:
                say(f"this run was terminated ({self.reason}), so it trains no further. restart=True starts another.")
                return self.metrics
            reach, restart = self._plan(given, steps, data, restart)
            if data is not None and data is not self._source and not (isinstance(data, str) and data == self._source):
                self._source_loader = self._loader(data, True, place_among_ranks())
                self._source, self._has_new_source = data, True
            self._reach = reach
            if restart:
                self._driver.leave("its script counts from 0 again")
            self._place()
            if attachment := self._driver.attachment:
                self._aim(attachment, steps)
            else:
                self._driver.loop = self._begin(steps, restart)
            with progress_bar(self._shows_progress, self._standing):
                self._driver.advance()
        return self.metrics

    def checkpoint(self) -> None:
        """Make a restore point at the next safe point: a checkpoint or, with no directory, a copy in memory."""

        def make() -> None:
            if self._driver.attachment:
                self._driver.command = "checkpoint"
            elif self.outcome:
                raise BusrunError("this run has ended, and has its last checkpoint. save_model keeps later changes.")

        self._driver.request(make)

    def declare_samples(self, count: int) -> None:
        """From a hook of a site: add to the samples of this round, in place of its loader's count."""
        check_count("declare_samples()", count, least=0)
        if self._driver.attachment and self.mode == "train":
            self._driver.attachment.declare_samples(int(count))

    @property
    def best(self) -> Best | None:
        """With early stopping: the best score so far, its step, and where its weights are."""
        return self._best.score

    def load_best(self) -> None:
        """Put the weights that had the best score into the models."""

        def load() -> None:
            for key, weights in self._best.modules().items():
                merge_weights(self._registry().modules[key], weights, None, strict=True)

        self._driver.call(load)

    # From one run to the next

    def _plan(self, given: RunLimit | None, steps: int | None, data: Any, restart: bool) -> tuple[RunLimit, bool]:
        """How far to go, and whether from 0."""
        has_completed = self.outcome == "completed" and not self._is_catching_up
        reach = given or (RunLimit() if has_completed and steps is not None else self._reach)
        source = self._training_data() if data is None else data
        if (
            reach == RunLimit()
            and steps is None
            and not (self._options().settings.early_stopping or isinstance(source, Iterator))
        ):
            raise UsageError("say how far to train: run(max_epochs=...), run(max_steps=...) or run(steps=...).")
        position = self._carried and stored.position_in(self._carried)
        if attachment := self._driver.attachment:
            position = Position(self.epoch, self.step, _parts(attachment)[0].state.data.feed is not None)
        if self._is_catching_up:
            return reach, False
        if restart or not position:
            return reach, restart
        reach.refuse_if_behind(position)
        return reach, has_completed and not reach.lies_beyond(position)

    def _begin(self, steps: int | None, restart: bool) -> Loop:
        self._training_data()
        if split := self._validation_split():
            self._loader(split, trains=False)
        self._replicate()
        self._switch_to_training()
        carried = None if restart else self._carried
        restart, self._is_another_run = restart or self._is_another_run, False
        options = self._options()
        if restart or (self._has_attached and options.resume == "never"):
            options = dataclasses.replace(options, resume="never" if restart else "auto")
        if carried is None:
            self._tally.reset()
        elif self._has_new_source or not stored.position_in(carried).is_in_epoch:
            carried = at_epoch_start(carried)
        else:
            # The epoch's opening hooks run again, and what they do is then undone.
            carried = {**carried, "state": self._registry().capture(Staging())}
        if carried:
            carried = {**carried, "params": freeze(self.params, "params", Staging().copy_with_device)}
        self._driver.carried, self._has_new_source = Checkpoint(None, carried) if carried else None, False
        return self._attached(options, lambda attachment: self._train(attachment, steps))

    def _training_data(self) -> Any:
        if self._source_loader is None:
            self._source_loader = self._loader(self._source, True, place_among_ranks())
        return self._source_loader

    def _aim(self, attachment: Attachment, steps: int | None) -> None:
        _parts(attachment)[1].set_limits(*self._reach)
        self._driver.park_at = NEVER if steps is None else self._progress.step + steps
        attachment.member.gate.attention = True

    def _train(self, attachment: Attachment, steps: int | None) -> Loop:
        point, loops = _parts(attachment)
        self._recorder, self._best, self._has_attached = attachment.recorder, attachment.best, True
        self._carried = self._driver.carried = None
        if self._has_done_this_before(point):
            raise Leave
        loops.sets_epoch = True
        self._aim(attachment, steps)
        yield from self._framed(attachment, self._epochs(point, loops))

    def _has_done_this_before(self, point: TrainerPoint) -> bool:
        """Whether an earlier process has left nothing for this call to do. The worker is then ended."""
        checkpoint, reach, done = point.state.returning_to, self._reach, len(self._finished)
        self._is_catching_up = False
        if checkpoint is None or checkpoint.path is None:
            return False
        position, ending = stored.position_in(checkpoint.content), point.ended_before
        earlier = self._finished_before[done : done + 1]
        if earlier and earlier[0][:2] == reach:
            say("the checkpoint is from a later call of run(), so this one trains nothing.")
            self._is_catching_up = True
            point.ending = Ending("completed" if earlier[0][2] == "completed" else "terminated")
            return True
        if ending and ending[0] == "terminated":
            say_terminated(position.step, ending[1])
        else:
            reach.refuse_if_behind(position)
            if not ending or reach.lies_beyond(position):
                point.ended_before = None
                return False
            say_completed(position.step, "epochs or steps")
        point.stay_ended()
        return True

    def _epochs(self, point: TrainerPoint, loops: Training) -> Loop:
        progress = self._progress
        for epoch in loops.epochs(self._reach.epochs):
            if epoch is PARKED:
                yield
                continue
            self._moment = "between steps"
            self._fire("epoch_start")
            yield from self._batches(loops)
            if point.state.returning_to or loops.is_cut_short():
                continue
            if isinstance(self._source_loader, Iterator) and self._reach.epochs == NEVER:
                loops.set_limits(progress.epoch + 1, NEVER)
            else:
                check_had_batches(progress)
            self._moment = "after the epoch"
            self._close_epoch(point.member.crew)
        self._moment = "between steps"

    def _batches(self, loops: Training) -> Loop:
        self._has_new_source, self._moment = False, None
        batches = loops.batches(self._source_loader, self._updates.accumulate, None)
        for _ in self._learn(batches, self._progress, self._recorder):
            yield
            if self._has_new_source:
                loops.begin_batches_anew()
                break
        if self._has_new_source:
            yield from self._batches(loops)

    def _before_leaving(self, attachment: Attachment) -> None:
        state = _parts(attachment)[0].state
        if self.outcome:
            self._finished.append((*self._reach, self.outcome))
        if not self._is_catching_up:
            content = state.returning_to.content if state.returning_to else state.capture(Staging(), with_pieces=False)
            self._carried = stored.without_pieces(content)
            # What was taken from it is gone, and must not be skipped a second time.
            self._has_new_source |= isinstance(state.data.feed and state.data.feed.loader, Iterator)
        self._recorder = None

    def _carry(self, content: stored.Content | None) -> None:
        # Checkpoints of another run are not this one's to prune.
        self._is_another_run |= not (
            content and self._carried and stored.origin_of(content) == stored.origin_of(self._carried)
        )
        self._carried, self._has_new_source, self._is_catching_up = content, False, False
        self._best = BestSoFar.saved_in(content and content["stopping"])
        self.params.update(thaw(content["params"]) if content else {})
        position = content["position"] if content else {}
        self._progress = Progress(position.get("step", 0), position.get("epoch", 0), position.get("batch", 0))

    def _let_go(self) -> None:
        super()._let_go()
        self._source, self._source_loader, self._replicas = "train", None, None
        for optimizer in self.optimizers.values():
            optimizer.zero_grad()

    def _abort(self) -> None:
        super()._abort()
        if self.outcome and not self._driver.attachment:
            raise BusrunError(f"this run has ended as {self.outcome}, so there is nothing to abort.")

    @contextlib.contextmanager
    def _surroundings(self) -> Iterator[None]:
        # While it was parked, the script may have called `eval()` to look at the model.
        if self._driver.attachment:
            set_modes(self._modes)
        with torch.enable_grad():
            yield
        self._modes = modes_of(self.models.values())

    def _standing(self) -> tuple[Progress, Mapping[str, float]]:
        return self._progress, {**self._tally.running_loss(), **self.metrics}

    # State

    def _pieces(self) -> dict[str, Any]:
        pieces: dict[str, Any] = dict(self.models)
        has_weights = isinstance(self.loss_function, torch.nn.Module) and list(self.loss_function.parameters())
        own = {"loss": self.loss_function if has_weights else None, "scaler": self.scaler, "trainer": _Own(self)}
        for suffix, group in (("optimizer", self.optimizers), ("scheduler", self.schedulers), ("state", own)):
            pieces |= {
                f"{key}_{suffix}" if key in pieces else key: each for key, each in group.items() if each is not None
            }
        return pieces

    def _capture(self) -> dict[str, Any]:
        state = self._capture_run()
        run = state["run"]
        if run and run["stopping"] and self._best.score and self._best.score.path:
            weights = freeze(self._best.modules(), "the best weights", Staging().copy)
            state["run"] = {**run, "stopping": {**run["stopping"], "weights": weights}}
        return state

    def _capture_run(self) -> dict[str, Any]:
        attachment = self._driver.attachment
        if attachment is None:
            return stored.as_state(self._registry().capture(Staging()), self._carried)
        state, progress = _parts(attachment)[0].state, self._progress
        moment = "between steps" if self._driver.is_at_safe_point else self._moment
        if state.returning_to:
            return stored.as_state(
                self._registry().capture(Staging()), stored.without_pieces(state.returning_to.content)
            )
        if self.mode != "train" or (moment is None and self._last_made <= progress.step):
            raise UsageError("the middle of a step has no state to continue from. Use apply(), or a batch_end hook.")
        content = state.capture(Staging(), after={None: "step", "after the epoch": "epoch"}.get(moment))
        return stored.as_state(content["state"], stored.without_pieces(content))


class _Own:
    """What a Trainer itself must remember."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "tally": trainer._tally.state_dict(),
            "metrics": trainer.metrics,
            "steering": {key: float(value) for key, value in trainer._steering.items()},
            "finished": trainer._finished,
            "fine_tunings": trainer._fine_tunings,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        trainer = self._trainer
        trainer._tally.load_state_dict(state["tally"])
        trainer.metrics, trainer._steering = state["metrics"], state["steering"]
        trainer._finished_before, trainer._fine_tunings = state["finished"], state["fine_tunings"]


def _parts(attachment: Attachment) -> tuple[TrainerPoint, Training]:
    assert isinstance(attachment.point, TrainerPoint) and isinstance(attachment.loops, Training)
    return attachment.point, attachment.loops
