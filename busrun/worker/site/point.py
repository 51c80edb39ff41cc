"""What federation adds to a trainer's safe point: the wait for a round, and a round's beginning and end."""

from collections.abc import Callable, Sequence
from typing import Any

from busrun.notices import say
from busrun.protocol import arguments as orders
from busrun.protocol.errors import BusrunError
from busrun.protocol.names import model_key
from busrun.protocol.rounds import ABORTED, UNSAVED, Account
from busrun.state.checkpoint import CannotWrite, Checkpoint
from busrun.state.plain import freeze, thaw
from busrun.state.staging import Staging
from busrun.state.weights import unpack_weights
from busrun.worker.gate import NEVER
from busrun.worker.member import Member
from busrun.worker.obeying import STARTED_INTERRUPTED, Ending
from busrun.worker.orders import Task
from busrun.worker.owner import Owner
from busrun.worker.signals import Signals
from busrun.worker.site import sharing
from busrun.worker.site.duty import Duty
from busrun.worker.site.handing import Owed
from busrun.worker.site.proximal import Proximal, check_can_pull
from busrun.worker.site.recovery import Recovery, clear_state
from busrun.worker.site.scores import find_scorer, score_aside
from busrun.worker.trainer_point import TrainerPoint


class SitePoint(TrainerPoint):
    """Every trainer has one. The wait for a round is an obstacle and no hold, so `resume` does not lift it."""

    COMMANDS = orders.COMMANDS["trainer"]

    def __init__(self, member: Member, signals: Signals, owner: Owner | None) -> None:
        super().__init__(member, signals, owner)
        self._federation = member.options.launch.federation if member.link else None
        self._terms: orders.Enlist | None = None
        self._duty: Duty | None = None
        self._owed: Owed | None = None
        self._proximal = Proximal(member.registry)
        self._recovery = Recovery(member.registry)
        self._saved_duty: Duty | None = None
        """As the newest checkpoint on disk has it."""
        self._is_update_withheld = self._has_run_out = self._is_open = False
        self.state.capture_site = self._capture_site
        member.on_withdraw = self._withdraw

    def open(self) -> None:
        super().open()
        self._is_open = True

    def close(self, wait: bool) -> None:
        super().close(wait)
        self._proximal.let_go()
        self._recovery = Recovery(self.member.registry)

    # Checkpoints

    def _capture_site(self, staging: Staging) -> object:
        if not (self._terms or self.member.private):
            return None
        saved = {
            "terms": self._terms and self._terms.model_dump(),
            "duty": self._duty and self._duty.model_dump(),
            "private": list(self.member.private),
            "samples": self.state.samples.capture(),
            "anchors": self._proximal.anchors,
            "recovery": self._recovery.state_dict(),
        }
        return freeze(saved, "site", staging.copy)

    def _return_to(self, checkpoint: Checkpoint, be_patient: bool = False) -> None:
        super()._return_to(checkpoint, be_patient)
        saved = thaw(checkpoint.content.get("site")) or {}
        if self._is_open:
            self._discard_round()
        elif saved:
            self.member.private = self.member.private or saved["private"]
            # With no bus, no round could come.
            if saved["terms"] and self.member.link:
                self._terms = orders.Enlist(**saved["terms"])
                self._federation = self._terms.federation
                self._set_duty(saved["duty"] and Duty(**saved["duty"]))
                self._saved_duty = self._duty
                self.state.samples.restore(saved["samples"])
                if saved["anchors"]:
                    self._proximal.pull_to(self._terms.proximal, saved["anchors"])
        self._recovery.load_state_dict(saved.get("recovery") if self._terms else None, self.member.private)

    def _discard_round(self) -> None:
        """An abort leaves a site in its federation, or out of it, whatever the checkpoint says."""
        self._drop_duty("it was aborted", ABORTED)
        if self._terms or (self.state.returning_to and self.state.returning_to.content.get("site")):
            self.want_checkpoint()

    def _save(self, written: Callable[[CannotWrite | None], None], ending: Ending | None = None) -> None:
        duty = self._duty

        def note(error: CannotWrite | None) -> None:
            if error is None:
                self._saved_duty = duty
            written(error)

        super()._save(note, ending)

    def _save_terms(self, terms: orders.Enlist | None, private: Sequence[str]) -> None:
        """Write the checkpoint that has them before they hold, so that a full disk leaves the site as it was."""
        before = self._terms, self._duty, self.member.private
        is_same_run = terms and self._terms and terms.run == self._terms.run
        self._terms, self.member.private = terms, private
        self._duty = self._duty if is_same_run else None
        try:
            self._save_now()
        finally:
            self._terms, self._duty, self.member.private = before

    # A round's end

    def _next_due(self) -> int:
        duty = self._duty
        last_step = duty.last_step if duty and not duty.is_done else None
        return min(super()._next_due(), NEVER if last_step is None else last_step)

    def _find_obstacle(self) -> str | None:
        duty = self._duty
        if self._federation is None or (duty and not duty.is_done):
            return super()._find_obstacle()
        if duty and duty.is_last:
            return f"it has run out of epochs, and leaves when {self._federation} has closed round {duty.number}"
        return f"it waits for a round of {self._federation}"

    def _begin_finishing(self) -> bool:
        has_more_to_attend_to = super()._begin_finishing()
        self._has_run_out = self._federation is not None and not self.state.returning_to
        return has_more_to_attend_to or self._has_run_out

    def _do_what_is_due(self) -> None:
        duty = self._duty
        if not duty or self.state.returning_to:
            super()._do_what_is_due()
            return
        if duty.is_done:
            super()._do_what_is_due()
            if self._hold is None and self._crew.decide("a withheld update", lambda: self._is_update_withheld):
                self._save_and_hand_in()
            return
        is_done = self._crew.decide("a round's end", lambda: self._has_run_out or duty.is_fulfilled(self._progress))
        if is_done:
            self._set_duty(duty.model_copy(update={"is_done": True, "is_last": self._has_run_out}))
            self._proximal.let_go()
            self._recover()
            if self._terms and self._terms.checkpoints:
                self.want_checkpoint()
        super()._do_what_is_due()
        # One that is about to end has skipped the checkpoint, and is asked again if it comes back.
        if is_done and self._agreed.end is None and not self._agreed.signal:
            self._hand_in()

    def _recover(self) -> None:
        if (done := self._recovery.recover(self._crew, self.member.private)) and self._crew.leads:
            say(f"training has led to NaN or an infinity. So that the site can go on, {' and '.join(done)}.")

    def _save_and_hand_in(self) -> None:
        try:
            self._save_now()
        except CannotWrite as error:
            self._hold_for(error)
        else:
            self._is_update_withheld = False
            self._hand_in()

    def _hand_in(self) -> None:
        duty = self._duty
        assert duty
        counts = self._crew.gather("a round's samples", self.state.samples.total)
        steps = self._progress.step - duty.first_step
        account = Account(
            number=duty.number, steps=steps, samples=None if None in counts else sum(counts), is_last=duty.is_last
        )
        self._obstacle = self._find_obstacle()
        self.member.standing = self._standing()
        if owed := self._owed:
            try:
                owed.pay(lambda: self._shared_weights() if steps else None, account.model_dump(), self._once_saved())
            except BusrunError as error:
                owed.refuse(str(error))

    def _once_saved(self) -> Callable[[], bool]:
        """For the courier's thread. An update counts only once a restart would come back to it."""
        if not (self._saver and self._terms and self._terms.checkpoints):
            return lambda: True
        duty, written = self._duty, self._saver.bookmark()

        def wait() -> bool:
            written()
            is_saved = self._saved_duty is duty
            if not is_saved and self._duty is duty:
                self._is_update_withheld = True
                self.member.gate.knock()
            return is_saved

        return wait

    def _shared_weights(self) -> dict[str, Any]:
        key = model_key(list(self.member.registry.modules))
        return sharing.averageable(self.member.outgoing_weights([key])[key])

    def _set_duty(self, duty: Duty | None) -> None:
        self._duty, self.member.round = duty, duty.number if duty else None
        self._is_update_withheld = False

    def _drop_duty(self, why: str, result: str | None = None) -> None:
        self._set_duty(None)
        self._proximal.let_go()
        if self._owed:
            self._owed.refuse(why, result)

    def _withdraw(self, order_id: str) -> None:
        """On the link's thread. The round goes on, so that whoever asks again finds it as it would have been."""
        if (owed := self._owed) and owed.order_id == order_id:
            owed.refuse("its update is no longer waited for")

    # Orders

    def _can_begin(self, arguments: orders.Arguments) -> bool:
        if isinstance(arguments, orders.Round):
            # The weights of a site that an operator holds stay as they are.
            is_free = self._hold in (None, STARTED_INTERRUPTED)
            return is_free or (self._duty is not None and self._duty.is_asked_by(arguments))
        return super()._can_begin(arguments)

    def _interrupt(self, task: Task, interrupt: orders.Interrupt) -> None:
        if interrupt.offload:
            self._proximal.leave_gpu()
        super()._interrupt(task, interrupt)

    def _obey_own(self, task: Task) -> None:
        match task.arguments:
            case orders.Enlist() as terms:
                self._enlist(task, terms)
            case orders.Round() as order:
                self._take_round(task, order)
            case orders.ScoreGlobal():
                self._score(task)
            case orders.Dismiss(federation=federation, run=run):
                self._dismiss(task, federation, run)
            case _:
                super()._obey_own(task)

    def _enlist(self, task: Task, terms: orders.Enlist) -> None:
        member, before = self.member, self._terms
        private = member.private if terms.private is None else terms.private
        self._check_federation(terms.federation)
        self._crew.together("enlisting", lambda: self._check_terms(terms, private))
        is_new = before.run != terms.run if before else self._federation is None
        lasting = terms.model_copy(update={"send_weights": False})
        if releases := is_new or self._hold == STARTED_INTERRUPTED:
            # It can fail too, and must do so before anything is on disk.
            self._bring_back()
        if terms.checkpoints and lasting != before:
            self._save_terms(lasting, private)
        if releases:
            self._release("federate")
        self._federation, self._terms, member.private = terms.federation, lasting, private
        if before is None or before.run != terms.run:
            self._drop_duty("another federation has begun")
        self._obstacle = self._find_obstacle()
        member.standing = self._standing()

        def gather() -> dict[str, Any]:
            return {"weights": self._shared_weights(), "parameters": sharing.parameter_names(member.registry.model())}

        if terms.send_weights:
            Owed(member, task.id).pay(gather, None)
        else:
            self._acknowledge(task)

    def _check_federation(self, name: str) -> None:
        if self._federation not in (None, name):
            raise BusrunError(
                f"it is a site of {self._federation}. End that first: terminate it or, if it is not running, "
                f"use `busrun federate {self.member.options.name} --name {self._federation} --rounds 0`"
            )

    def _check_terms(self, terms: orders.Enlist, private: Sequence[str]) -> None:
        sharing.check_can_share(self.member.registry.model(), private)
        if terms.proximal:
            check_can_pull(self.member.registry)
        if terms.evaluate:
            find_scorer(self.member, self.owner, terms)

    def _take_round(self, task: Task, order: orders.Round) -> None:
        terms, registry = self._terms, self.member.registry
        if terms is None or terms.run != order.run:
            raise BusrunError("it has not been enlisted in this federation")
        if self._hold == STARTED_INTERRUPTED:
            self._release("a round")
        if self._duty and self._duty.is_asked_by(order):
            if self._owed:
                self._owed.refuse("it was asked for this round again")
        else:
            # The last round may have been cut short, or have ended in a checkpoint that has NaN.
            self._recover()
            self._crew.together("a load", lambda: self._load(task))
            self._recovery.remember(self.member.private)
            self._drop_duty(f"round {order.number} has begun")
            self._set_duty(Duty.beginning(order, self._progress))
            self.state.samples.start()
            if order.reset_optimizer:
                for piece in registry.optimizers.values():
                    clear_state(piece.value)
            if terms.proximal:
                self._proximal.anchor_here(terms.proximal, sharing.shared_names(registry.model(), self.member.private))
        self._owed = Owed(self.member, task.id)
        if self._duty and self._duty.is_done:
            self._hand_in()

    def _load(self, task: Task) -> None:
        sharing.load_shared(self.member.registry.model(), unpack_weights(task.modules["model"]), self.member.private)

    def _score(self, task: Task) -> None:
        if self._terms is None or self._terms.evaluate is None:
            raise BusrunError("it has not been enlisted with a local evaluation")
        if self.is_offloaded:
            raise BusrunError("its model is off the GPU")
        scores = score_aside(self.member, lambda: self._load(task), find_scorer(self.member, self.owner, self._terms))
        if self._crew.leads:
            self.member.recorder.log({f"global_{key}": value for key, value in scores.items()})
        self._acknowledge(task, dict(scores))

    def _dismiss(self, task: Task, federation: str, run: str) -> None:
        self._check_federation(federation)
        if self._federation is None:
            # It was never a site, or has been let go, and may have trained on since.
            self._acknowledge(task)
            return
        if task.modules and self._terms and self._terms.run != run:
            raise BusrunError(f"it was a site of an earlier {federation}, and keeps its own weights")
        self._take_last_average(task)
        # One that was started again after its last step has yet to come to its loop's end.
        leaves = self._has_run_out or (self._duty is not None and self._duty.is_last)
        self._drop_duty("the federation has ended")
        self._cut_stepping_short("the federation's end")
        self._federation = self._terms = self._obstacle = None
        if leaves and self._hold == STARTED_INTERRUPTED:
            self._release("the federation's end")
        if not leaves:
            self._hold = f"{federation} has ended" + (", and it has the last average" if task.modules else "")
        self._acknowledge(task)

    def _take_last_average(self, task: Task) -> None:
        """If that cannot be saved, the site gets its own weights back: it may be asked for its update again."""
        registry, is_saved = self.member.registry, self._saver and (self._terms is None or self._terms.checkpoints)
        piece = registry.pieces[model_key(list(registry.modules))] if task.modules and is_saved else None
        own = piece and piece.capture(Staging())
        if self._terms:
            self._recover()
        if task.modules:
            self._crew.together("a load", lambda: self._load(task))
        try:
            if is_saved:
                self._save_terms(None, self.member.private)
        except CannotWrite as error:
            if piece:
                piece.restore(own)
            if self._duty and not self._duty.is_done:
                self._recovery.remember(self.member.private)
            raise BusrunError(f"{UNSAVED} ({error})") from None
