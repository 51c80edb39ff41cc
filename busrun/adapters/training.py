"""A framework's epochs and batches as a trainer's: its safe points, and its way back to a checkpoint.

An adapter runs the framework's own code for each epoch. To go back, `Unwind` leaves that epoch with no closing hooks.
The checkpoint's epoch is then opened from the state that it began with, and its batches are entered at the checkpoint.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec import structs

from busrun.adapters.framework import STEP_LOSS, Framework, Upgrade, is_of_fork
from busrun.adapters.hosted import Adapter, Hosted
from busrun.adapters.loader import ResumableLoader
from busrun.adapters.stages import Stage
from busrun.checkpoint.files import Checkpoint
from busrun.data.passes import Passes, Replay, Source
from busrun.data.samples import SizeOf
from busrun.found.state import PLACED
from busrun.notices import say, warn
from busrun.protocol.errors import UsageError
from busrun.state.modules import submodules_of
from busrun.state.randomness import global_states, restore_global_states
from busrun.state.registry import Registry
from busrun.worker.finding import find_frameworks_state, found_registry
from busrun.worker.loop.driver import Answer, Leave
from busrun.worker.loop.interface import PassOver, before_step
from busrun.worker.loop.limits import Unit
from busrun.worker.loop.opening import iterator_at_checkpoint
from busrun.worker.options import Options
from busrun.worker.own_bus import with_own_bus
from busrun.worker.session import Session


class Unwind(BaseException):
    """Out of the framework's epoch."""


class Training:
    """Also the piece of state for what found state does not have."""

    hosted: Hosted

    def __init__(self, adapter: Adapter, framework: Framework) -> None:
        """Before the framework begins on its data."""
        self._adapter, self._framework = adapter, framework
        self.options = options = adapter.options()
        self.found = find_frameworks_state(options, framework.roots, framework.borders)
        self.passes = Passes(lenient=options.resume == "always")
        self.is_open = self.logs_step_loss = False
        self.is_between_steps = True
        self._will_be_saved = bool(options.checkpoint_directory() or options.wants_own_bus)
        self._stage: Stage | None = None
        self._saved: Mapping[str, Any] = {}
        self._upgrade: Upgrade | None = None
        self._before_closing: dict[str, Any] | None = None
        """The random state and the modules' modes. The closing hooks must not affect epochs that are added later."""

    def registry(self, own: Mapping[str, Any] | None) -> Registry:
        """With none of the framework's `own`, and none that the script names, model and optimizer are found."""
        named, besides = self._adapter.named_state, {self._framework.key: self}
        if taken := (named or {}).keys() & {*(own or ()), *besides}:
            raise UsageError(f"state[{min(taken)!r}] is one that the adapter registers by itself. Leave it out.")
        if own is None and named is None:
            return found_registry(self.found, besides)
        return Registry({**(own or {}), **(named or {}), **besides})

    def watch_step_loss(self) -> None:
        settings = self.options.settings
        if settings.recover and settings.recover.metric == "loss":
            self.logs_step_loss, rule = True, settings.recover.replace(metric=STEP_LOSS)
            self.options = structs.replace(self.options, settings=settings.replace(recover=rule))

    # The run

    def open(self, registry: Registry) -> Checkpoint | None:
        """Returns the checkpoint that it continues from."""
        framework, adapter = self._framework, self._adapter
        self._stage = Stage(self.options, registry, adapter.asks_to_resume(), adapter.stage_numbers)
        framework.lacks = frozenset({*framework.lacks, *(() if self._stage.knows_earlier_ones else {"fork"})})

        def open_session(options: Options) -> Session:
            return Session(options, registry, framework, found=self.found, passes=self.passes)

        session = self._stage.open(
            lambda options: with_own_bus(options, registry, self.found, description=framework.description), open_session
        )
        framework.has_later_stage = self._stage.has_later_one(session.worker.options)
        self.hosted, self.is_open, self.found = self._adapter.host(session), True, session.worker.found
        self.loop, self.state, self.progress = session.loop, session.loop.state, session.worker.progress
        self._gate, self._has_mail = session.worker.gate, session.worker.has_mail
        self.samples, self.verify = self.state.samples, session.verify
        return self.state.returning_to

    def begin(self, unit: Unit, limit: int, start: tuple[int, int, int], loaded: object = None) -> bool:
        """False if the run had ended. The framework stands at `start`, and may have `loaded` its own checkpoint."""
        state, checkpoint = self.state, self.state.returning_to
        if checkpoint is None:
            if loaded and (fork := self.options.launch.fork) and not is_of_fork(str(loaded), fork.name):
                raise UsageError(
                    f"this stage of the fork resumes from {loaded}, which is not the fork's, and so would lose what "
                    "the fork has trained. Have the script take that path from the framework, or leave it out."
                )
            self.loop.move_to(*start)
        elif self.found and (section := state.found_in(checkpoint)):
            if loaded or (self._stage and self._stage.follows_untried_one):
                self.found.distrust_start(section)
        else:
            self._upgrade = self._framework.upgrade(checkpoint, self._saved)
            checkpoint.position["mid_epoch"] = self._upgrade.is_mid_epoch
        if checkpoint and loaded and self.hosted.worker.ranks.leads:
            say(f"the script has loaded {loaded}, and this run's own checkpoint takes its place.")
        try:
            if self.loop.begin(unit, limit):
                state.loop.kind = "epochs"
                return True
        except Leave as end:
            self._stay_ended(checkpoint, end)
        else:
            self._stay_ended(checkpoint, None)
        return False

    def has_to_fail_again(self) -> bool:
        """For a framework that tries again by itself, as it has done in an earlier process."""
        assert self._stage
        return self._stage.repeat_failure(self.hosted.worker.options)

    def _stay_ended(self, checkpoint: Checkpoint | None, end: Leave | None) -> None:
        if checkpoint and checkpoint.path:
            self._framework.stay_ended(checkpoint.path)
        self.hosted.leave(end)

    @property
    def has_closed(self) -> bool:
        """Whether the closing hooks had run before the checkpoint was made."""
        return self._before_closing is not None or bool(self._upgrade and self.hosted.outcome == "completed")

    def begin_closing(self) -> None:
        if self.hosted.has_left:
            return
        modules = self.hosted.worker.registry.modules.items()
        modes = {key: {name: each.training for name, each in submodules_of(module).items()} for key, module in modules}
        self._before_closing, self.state.loop.kind = {"random": global_states(), "modes": modes}, None

    def finish(self, why_early: str | None) -> None:
        """After the closing hooks, which may put averaged or best weights in place."""
        if why_early and not self.hosted.has_left:
            self.loop.control.request_end(why_early)
        self.close(None)

    def close(self, error: BaseException | None) -> None:
        if self.is_open:
            self.is_open = False
            try:
                self._adapter.let_go(error)
            finally:
                assert self._stage
                self._stage.note_end(self.hosted.session, error is not None and self._framework.tries_again(error))
        self.passes.end()

    # Epochs

    def next_epoch(self, is_done: Callable[[], bool]) -> bool:
        """Between two epochs. True if the framework is to open one, and False at its end or the run's."""
        if self.hosted.has_left:
            return False
        state, is_safe_point = self.state, self.is_between_steps or bool(self.state.returning_to)
        try:
            answer = self.loop.next_epoch(lambda: not state.returning_to and is_done(), is_safe_point, self._restore)
        except Leave as end:
            self.hosted.leave(end)
            return False
        return answer is Answer.GO_ON

    def enter_batches(self) -> None:
        """After the epoch's opening hooks."""
        self.passes.enter_epoch()
        if self.state.returning_to:
            self.loop.arrive(self._restore)
            self.hosted.worker.ranks.schedule()
            self._gate.attention = True

    def end_epoch(self, next_epoch: int) -> None:
        """After its closing hooks."""
        self.loop.end_epoch(next_epoch)

    # Steps

    def before_batch(self, pass_over: PassOver) -> bool:
        """The safe point, if a step has ended. False if a `skip` has used the epoch up. Raises Unwind or Leave."""
        gate, progress = self._gate, self.progress
        if self.is_between_steps and (gate.attention or self._has_mail[0] or progress.step >= gate.next_stop):
            answer = before_step(self.loop.point, pass_over)
            if answer is Answer.UNWIND:
                raise Unwind
            if answer is Answer.RAN_OUT:
                return False
        progress.filing_step = progress.step + 1
        return True

    def note_batch(self, batch: Any, size_of: SizeOf) -> None:
        if self.samples.is_wanted:
            self.samples.add(size_of(batch))
        if self.verify:
            self.verify.note_batch(batch)

    # Passes over the data

    def prepare_pass(self, loader: Any) -> None:
        """Just before the framework calls `iter`."""
        if isinstance(loader, ResumableLoader):
            loader.move_on()
        if self.found and (self.is_open or self._will_be_saved):
            self.found.begin_feed(loader, has_opening_code=True)
        self.passes.prepare(loader)

    def take_pass(self, iterator: Iterator[Any]) -> None:
        is_final = not (self.is_open and self.state.returning_to)
        self.passes.take(self._framework.data.source(iterator), is_final)
        if self.found:
            self.found.search.source = iterator

    def end_pass(self) -> None:
        if isinstance(loader := self._framework.data.loader(), ResumableLoader):
            loader.move_on()
        self.passes.end()
        if self.found:
            self.found.end_feed()

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        loader, resumable = self._framework.data.loader(), None
        if isinstance(loader, ResumableLoader):
            resumable = loader.state_at(loader.batch - self._framework.data.batches_ahead())
        elif isinstance(loader, tuple) and any(isinstance(each, ResumableLoader) for each in loader[:16]):
            warn("a resume may not be exact: one of several loaders is wrapped in resumable(). Leave that out.")
        return {"own": self._framework.capture(), "resumable": resumable, "before_closing": self._before_closing}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._saved = saved
        if "own" in saved:
            self._before_closing = saved["before_closing"]
            self._framework.restore(saved["own"])

    def _restore(self) -> None:
        state, checkpoint, upgrade = self.state, self.state.returning_to, self._upgrade
        assert checkpoint and self.found
        if not checkpoint.position["mid_epoch"]:
            self.found.end_epoch()
        if not upgrade:
            self._framework.before_arriving(checkpoint)
        if upgrade:
            self._upgrade = None
            with self.hosted.session.signals.leaving_at_once():
                upgrade.finish()
            state.restore()
        elif self.passes.wanted and checkpoint.ranks == self.hosted.worker.ranks.size:
            self._return_to_pass(checkpoint)
        else:
            state.restore()
            self._place_resumable()
            self.end_pass()
            if checkpoint.ranks != self.hosted.worker.ranks.size:
                self.passes.forget_loader()
        self._framework.arrive(checkpoint)
        if before := self._before_closing:
            self._before_closing = None
            self._undo_closing(before)
        self.is_between_steps = True

    def _undo_closing(self, before: Mapping[str, Any]) -> None:
        restore_global_states(before["random"])
        for key, module in self.hosted.worker.registry.modules.items():
            for name, each in submodules_of(module).items():
                each.training = before["modes"].get(key, {}).get(name, each.training)
        self._framework.reopen()

    def _return_to_pass(self, checkpoint: Checkpoint) -> None:
        state, found, framework = self.state, self.found, self._framework
        assert found
        state.restore("feed", framework.data.loader())
        found.begin_feed(loader := framework.data.loader(), has_opening_code=True)
        # A rank that replays may need the others in its loader's collectives.
        is_placed = framework.data.can_place() and bool(state.found_in(checkpoint)[PLACED])
        is_placed = all(self.hosted.worker.ranks.gather("the way back", is_placed))

        def go_through(replay: Replay) -> Iterator[Any]:
            with self.hosted.session.signals.leaving_at_once():
                return framework.data.iterate() if self._place_resumable() else replay(framework.data.iterate)

        def place(replay: Replay) -> Source:
            placing = framework.data.placing() if is_placed else None
            return framework.data.source(iterator_at_checkpoint(state, loader, lambda: go_through(replay), placing))

        self.passes.go_back(loader, framework.data.length(), place)

    def _place_resumable(self) -> bool:
        loader, saved = self._framework.data.loader(), self._saved.get("resumable")
        if saved and isinstance(loader, ResumableLoader):
            loader.load_state_dict(saved)
            return True
        return False

    @contextlib.contextmanager
    def failing_with_it(self) -> Iterator[None]:
        """An exception in there ends the worker at once."""
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise
