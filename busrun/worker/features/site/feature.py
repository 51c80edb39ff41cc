"""A trainer as a site: the wait for a round, and a round's beginning and end."""

from collections.abc import Callable, Sequence
from typing import Any, NotRequired, TypedDict

from busrun.checkpoint.files import CannotWrite, Checkpoint
from busrun.gate import NEVER
from busrun.notices import say
from busrun.protocol import arguments as commands
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Message, Withdraw
from busrun.protocol.names import model_key
from busrun.protocol.rounds import ABORTED, UNSAVED, Account
from busrun.state.plain import freeze, thaw
from busrun.state.staging import Staging
from busrun.state.weights import unpack_weights
from busrun.worker.commands import QueuedCommand
from busrun.worker.control import Control
from busrun.worker.features.base import Feature, Handlers
from busrun.worker.features.checkpoints.feature import Checkpoints
from busrun.worker.features.offload import Offloading
from busrun.worker.features.pacing import Pacing
from busrun.worker.features.site import sharing
from busrun.worker.features.site.duty import Duty
from busrun.worker.features.site.handing import Owed
from busrun.worker.features.site.proximal import Proximal, check_can_pull
from busrun.worker.features.site.recovery import SiteRecovery, clear_state
from busrun.worker.features.site.scores import find_scorer, score_aside
from busrun.worker.loop.driver import LoopDriver
from busrun.worker.requests import RankRequests
from busrun.worker.run_state import RunState
from busrun.worker.states import Applied, Deferred
from busrun.worker.worker import Worker


class SiteSection(TypedDict):
    terms: dict[str, Any] | None
    duty: dict[str, Any] | None
    private: list[str]
    samples: Any
    anchors: Any
    recovery: NotRequired[Any]


class Site(Feature):
    """The wait for a round is an obstacle and no hold, so `resume` does not lift it."""

    section = "site"

    def __init__(
        self,
        worker: Worker,
        control: Control,
        driver: LoopDriver,
        state: RunState,
        checkpoints: Checkpoints,
        pacing: Pacing,
        offloading: Offloading,
    ) -> None:
        self._worker, self._ranks, self._progress = worker, worker.ranks, worker.progress
        self._control, self._driver, self._state = control, driver, state
        self._checkpoints, self._pacing, self._offloading = checkpoints, pacing, offloading
        self._federation = worker.options.launch.federation if worker.link else None
        self._terms: commands.Enlist | None = None
        self._duty: Duty | None = None
        self._owed: Owed | None = None
        self._proximal = Proximal(worker.registry)
        self._recovery = SiteRecovery(worker.registry)
        self._saved_duty: Duty | None = None
        """As the newest checkpoint on disk has it."""
        self._is_update_withheld = self._has_run_out = False
        self._next: Callable[[], None] | None = None
        """What is left to do at this safe point, once the checkpoint has been begun."""

    def close(self, wait: bool) -> None:
        self._proximal.let_go()
        self._recovery = SiteRecovery(self._worker.registry)

    # Checkpoints

    def capture(self, staging: Staging) -> object:
        if not (self._terms or self._worker.private):
            return None
        saved: SiteSection = {
            "terms": self._terms.as_dict() if self._terms else None,
            "duty": self._duty.as_dict() if self._duty else None,
            "private": list(self._worker.private),
            "samples": self._state.samples.capture(),
            "anchors": self._proximal.anchors,
            "recovery": self._recovery.state_dict(),
        }
        return freeze(saved, "site", staging.copy)

    def restore(self, checkpoint: Checkpoint, is_start: bool) -> None:
        saved: SiteSection | None = thaw(checkpoint.section(self.section))
        if not is_start:
            self._discard_round()
        elif saved:
            self._worker.private = self._worker.private or saved["private"]
            # With no bus, no round could come.
            if saved["terms"] and self._worker.link:
                self._terms = commands.Enlist.parse(saved["terms"])
                self._federation = self._terms.federation
                self._set_duty(Duty.parse(saved["duty"]) if saved["duty"] else None)
                self._saved_duty = self._duty
                self._state.samples.restore(saved["samples"])
                if saved["anchors"]:
                    self._proximal.pull_to(self._terms.proximal, saved["anchors"])
        self._recovery.load_state_dict(saved.get("recovery") if saved and self._terms else None, self._worker.private)

    def _discard_round(self) -> None:
        """An abort leaves a site in its federation, or out of it, whatever the checkpoint says."""
        self._drop_duty("it was aborted", ABORTED)
        if self._terms or (self._state.returning_to and self._state.returning_to.section(self.section)):
            self._checkpoints.want_one()

    def when_saved(self) -> Callable[[], None]:
        duty = self._duty

        def note() -> None:
            self._saved_duty = duty

        return note

    def _save_terms(self, terms: commands.Enlist | None, private: Sequence[str]) -> None:
        """Write the checkpoint that has them before they hold, so that a full disk leaves the site as it was."""
        before = self._terms, self._duty, self._worker.private
        is_same_run = terms and self._terms and terms.run == self._terms.run
        self._terms, self._worker.private = terms, private
        self._duty = self._duty if is_same_run else None
        try:
            self._checkpoints.save_now()
        finally:
            self._terms, self._duty, self._worker.private = before

    # A round's end

    def next_due(self) -> int:
        duty = self._duty
        last_step = duty.last_step if duty and not duty.is_done else None
        return NEVER if last_step is None else last_step

    def obstacle(self) -> str | None:
        duty = self._duty
        if self._federation is None or (duty and not duty.is_done):
            return None
        if duty and duty.is_last:
            return f"it has run out of epochs, and leaves when {self._federation} has closed round {duty.number}"
        return f"it waits for a round of {self._federation}"

    def begin_finishing(self) -> bool:
        self._has_run_out = self._federation is not None and not self._state.returning_to
        return self._has_run_out

    def _has_update(self) -> bool:
        if (duty := self._duty) and duty.is_done:
            return self._is_update_withheld and not self._control.held
        return bool(duty and (self._has_run_out or duty.is_fulfilled(self._progress)))

    def prepare(self) -> None:
        duty, self._next = self._duty, None
        if not (duty and self._ranks.decide("a round's end", self._has_update)):
            return
        if duty.is_done:
            self._next = self._save_and_hand_in
        else:
            self._set_duty(duty.replace(is_done=True, is_last=self._has_run_out))
            self._proximal.let_go()
            self._recover()
            if self._terms and self._terms.checkpoints:
                self._checkpoints.want_one()
            self._next = self._hand_in

    def settle(self, requests: RankRequests) -> None:
        # One that is about to end has skipped the checkpoint, and is asked again if it comes back.
        is_held_back = self._next == self._save_and_hand_in and self._control.held
        if self._next and not (requests.is_ending or is_held_back):
            self._next()

    def _recover(self) -> None:
        if (done := self._recovery.recover(self._ranks, self._worker.private)) and self._ranks.leads:
            say(f"training has led to NaN or an infinity. So that the site can go on, {' and '.join(done)}.")

    def _save_and_hand_in(self) -> None:
        try:
            self._checkpoints.save_now()
        except CannotWrite as error:
            self._control.hold_for(error)
        else:
            self._is_update_withheld = False
            self._hand_in()

    def _hand_in(self) -> None:
        duty = self._duty
        assert duty
        counts = self._ranks.gather("a round's samples", self._state.samples.total)
        steps = self._progress.step - duty.first_step
        account = Account(
            number=duty.number, steps=steps, samples=None if None in counts else sum(counts), is_last=duty.is_last
        )
        self._show_wait()
        if owed := self._owed:
            try:
                owed.pay(lambda: self._shared_weights() if steps else None, account.as_dict(), self._once_saved())
            except BusrunError as error:
                owed.refuse(str(error))

    def _once_saved(self) -> Callable[[], bool]:
        """For the thread of the transfers. An update counts only once a restart would come back to it."""
        if not (self._checkpoints.saver and self._terms and self._terms.checkpoints):
            return lambda: True
        duty, written = self._duty, self._checkpoints.saver.bookmark()

        def wait() -> bool:
            written()
            is_saved = self._saved_duty is duty
            if not is_saved and self._duty is duty:
                self._is_update_withheld = True
                self._worker.gate.knock()
            return is_saved

        return wait

    def _shared_weights(self) -> dict[str, Any]:
        key = model_key(list(self._worker.registry.modules))
        return sharing.averageable(self._worker.outgoing_weights([key])[key])

    def _set_duty(self, duty: Duty | None) -> None:
        self._duty, self._worker.round = duty, duty.number if duty else None
        self._is_update_withheld = False

    def _drop_duty(self, why: str, result: str | None = None) -> None:
        self._set_duty(None)
        self._proximal.let_go()
        if self._owed:
            self._owed.refuse(why, result)

    def hear(self, message: Message) -> None:
        """The round goes on, so that whoever asks again finds it as it would have been."""
        if isinstance(message, Withdraw) and (owed := self._owed) and owed.command_id == message.id:
            owed.refuse("its update is no longer waited for")

    # Commands

    def handlers(self) -> Handlers:
        return {
            commands.Enlist: self._enlist,
            commands.Round: self._take_round,
            commands.ScoreGlobal: self._score,
            commands.Dismiss: self._dismiss,
        }

    def can_begin(self, arguments: commands.Arguments) -> bool:
        # The weights of a site that an operator holds stay as they are.
        if isinstance(arguments, commands.Round) and self._control.held and not self._waits_since_start():
            return self._duty is not None and self._duty.is_asked_by(arguments)
        return True

    def leave_gpu(self) -> None:
        self._proximal.leave_gpu()

    def _waits_since_start(self) -> bool:
        return bool(self._control.held and self._control.held.is_initial)

    def _show_wait(self) -> None:
        self._control.wait_for(self._ranks.decide("an obstacle", self._control.find_obstacle))
        self._control.show_standing()

    def _enlist(self, command: QueuedCommand, terms: commands.Enlist) -> Applied | Deferred:
        worker, before = self._worker, self._terms
        private = worker.private if terms.private is None else terms.private
        self._check_federation(terms.federation)
        self._ranks.together("enlisting", lambda: self._check_terms(terms, private))
        is_new = before.run != terms.run if before else self._federation is None
        lasting = terms.replace(send_weights=False)
        if releases := is_new or self._waits_since_start():
            # It can fail too, and must do so before anything is on disk.
            self._offloading.bring_back()
        if terms.checkpoints and lasting != before:
            self._save_terms(lasting, private)
        if releases:
            self._pacing.release("federate")
        self._federation, self._terms, worker.private = terms.federation, lasting, private
        if before is None or before.run != terms.run:
            self._drop_duty("another federation has begun")
        self._show_wait()

        def gather() -> dict[str, Any]:
            return {"weights": self._shared_weights(), "parameters": sharing.parameter_names(worker.registry.model())}

        if not terms.send_weights:
            return Applied()
        Owed(worker, command.id).pay(gather, None)
        return Deferred()

    def _check_federation(self, name: str) -> None:
        if self._federation not in (None, name):
            raise BusrunError(
                f"it is a site of {self._federation}. End that first: terminate it or, if it is not running, "
                f"use `busrun federate {self._worker.options.name} --name {self._federation} --rounds 0`"
            )

    def _check_terms(self, terms: commands.Enlist, private: Sequence[str]) -> None:
        sharing.check_can_share(self._worker.registry.model(), private)
        if terms.proximal:
            check_can_pull(self._worker.registry)
        if terms.evaluate:
            find_scorer(self._worker, self._driver, terms)

    def _take_round(self, command: QueuedCommand, order: commands.Round) -> Deferred:
        terms, registry = self._terms, self._worker.registry
        if terms is None or terms.run != order.run:
            raise BusrunError("it has not been enlisted in this federation")
        if self._waits_since_start():
            self._pacing.release("a round")
        if self._duty and self._duty.is_asked_by(order):
            if self._owed:
                self._owed.refuse("it was asked for this round again")
        else:
            # The last round may have been cut short, or have ended in a checkpoint that has NaN.
            self._recover()
            self._ranks.together("a load", lambda: self._load(command))
            self._recovery.remember(self._worker.private)
            self._drop_duty(f"round {order.number} has begun")
            self._set_duty(Duty.beginning(order, self._progress))
            self._state.samples.start()
            if order.reset_optimizer:
                for piece in registry.optimizers.values():
                    clear_state(piece.value)
            if terms.proximal:
                self._proximal.anchor_here(terms.proximal, sharing.shared_names(registry.model(), self._worker.private))
        self._owed = Owed(self._worker, command.id)
        if self._duty and self._duty.is_done:
            self._hand_in()
        return Deferred()

    def _load(self, command: QueuedCommand) -> None:
        sharing.load_shared(
            self._worker.registry.model(), unpack_weights(command.modules["model"]), self._worker.private
        )

    def _score(self, command: QueuedCommand, _score: commands.ScoreGlobal) -> Applied:
        if self._terms is None or self._terms.evaluate is None:
            raise BusrunError("it has not been enlisted with a local evaluation")
        if self._offloading.is_out:
            raise BusrunError("its model is off the GPU")
        scores = score_aside(
            self._worker, lambda: self._load(command), find_scorer(self._worker, self._driver, self._terms)
        )
        if self._ranks.leads:
            self._worker.recorder.log({f"global_{key}": value for key, value in scores.items()})
        return Applied(dict(scores))

    def _dismiss(self, command: QueuedCommand, dismiss: commands.Dismiss) -> Applied:
        federation, run = dismiss.federation, dismiss.run
        self._check_federation(federation)
        if self._federation is None:
            # It was never a site, or has been let go, and may have trained on since.
            return Applied()
        if command.modules and self._terms and self._terms.run != run:
            raise BusrunError(f"it was a site of an earlier {federation}, and keeps its own weights")
        self._take_last_average(command)
        # One that was started again after its last step has yet to come to its loop's end.
        leaves = self._has_run_out or (self._duty is not None and self._duty.is_last)
        self._drop_duty("the federation has ended")
        self._control.stop_stepping("the federation's end")
        self._federation = self._terms = None
        self._control.wait_for(None)
        if leaves and self._waits_since_start():
            self._pacing.release("the federation's end")
        if not leaves:
            reason = f"{federation} has ended" + (", and it has the last average" if command.modules else "")
            self._control.hold(reason, "the federation's end", replaces=True)
        return Applied()

    def _take_last_average(self, command: QueuedCommand) -> None:
        """If that cannot be saved, the site gets its own weights back: it may be asked for its update again."""
        registry = self._worker.registry
        is_saved = self._checkpoints.saver and (self._terms is None or self._terms.checkpoints)
        piece = registry.pieces[model_key(list(registry.modules))] if command.modules and is_saved else None
        own = piece and piece.capture(Staging())
        if self._terms:
            self._recover()
        if command.modules:
            self._ranks.together("a load", lambda: self._load(command))
        try:
            if is_saved:
                self._save_terms(None, self._worker.private)
        except CannotWrite as error:
            if piece:
                piece.restore(own)
            if self._duty and not self._duty.is_done:
                self._recovery.remember(self._worker.private)
            raise BusrunError(f"{UNSAVED} ({error})") from None
