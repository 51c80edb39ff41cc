"""What each order does to a worker that stands at a safe point, and how a worker ends."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pydantic import JsonValue

from busrun.notices import say
from busrun.protocol import arguments as orders
from busrun.protocol.errors import BusrunError
from busrun.protocol.lifecycle import State
from busrun.protocol.messages import Outcome
from busrun.protocol.names import model_key
from busrun.protocol.records import Mark
from busrun.protocol.snapshot import Snapshot
from busrun.state.checkpoint import CannotWrite
from busrun.state.devices import Offload
from busrun.state.modules import load_weights, modes_kept
from busrun.state.staging import Staging
from busrun.state.weights import pack_weights, unpack_weights
from busrun.transport.channel import Channel
from busrun.worker.calls import call_exposed
from busrun.worker.courier import upload_weights
from busrun.worker.member import Member
from busrun.worker.orders import Task
from busrun.worker.owner import Owner
from busrun.worker.tuning import Rate
from busrun.worker.undo import Undo

STARTED_INTERRUPTED = "it was started interrupted"


@dataclass
class Ending:
    state: State
    reason: str | None = None
    applied: list[str] = field(default_factory=list)


@dataclass
class Stepping:
    task: Task
    first: int
    last: int

    def cut_short(self, step: int, then: str) -> str:
        return f"it made {step - self.first} of the {self.last - self.first} steps, and then {then}"


class Obeying:
    """All of it runs on the training thread, and on all ranks at once."""

    def __init__(self, member: Member, owner: Owner | None) -> None:
        self.member = member
        self.owner = owner or Owner()
        self.ending: Ending | None = None
        self._crew = member.crew
        self._progress = member.progress
        self._hold: str | None = None
        """Why it holds."""
        self._obstacle: str | None = None
        """What it waits for, as rank 0 last said."""
        self._stepping: Stepping | None = None
        self._end_is_blocked = False
        self._owner_knows_of_hold = False
        self._is_with_owner = False
        self._offload = Offload(member.registry)
        self._settings = member.options.settings
        if self._settings.start_interrupted and member.link:
            self._hold = STARTED_INTERRUPTED
        elif self._settings.start_interrupted:
            say("start_interrupted is ignored: with no bus, nobody could resume this worker.")

    @property
    def is_offloaded(self) -> bool:
        return self._offload.is_out

    def outcomes(self, snapshot: Snapshot) -> dict[str, Outcome]:
        """The answers that go with the goodbye."""
        assert self.ending
        answers = {order: Outcome(fate="applied", snapshot=snapshot) for order in self.ending.applied}
        if stepping := self._stepping:
            step = self._progress.step
            message = None if step >= stepping.last else stepping.cut_short(step, f"ended as {self.ending.state}")
            answers[stepping.task.id] = Outcome(
                fate="refused" if message else "applied", snapshot=snapshot, message=message
            )
        return answers

    def tell_owner(self, holds: bool) -> bool:
        """True if that was news, on which the owner may have asked for something."""
        if holds == self._owner_knows_of_hold:
            return False
        self._owner_knows_of_hold = holds
        self._is_with_owner = True
        (self.owner.hold_begins if holds else self.owner.hold_ends)()
        self._is_with_owner = False
        return True

    # What each role decides

    def _find_obstacle(self) -> str | None:
        """On rank 0: what the worker has to wait for before its next step."""
        return None

    def _save_now(self) -> None:
        pass

    def _save_ending(self, ending: Ending, checkpoint: bool) -> None:
        pass

    def _keep_set(self, params: dict[str, Any], rates: dict[str, Rate]) -> None:
        """Have it on disk, before it is applied, or raise on all ranks."""
        raise NotImplementedError

    def _keep_state(self, keys: list[str], params: list[str]) -> None:
        """The same for what a command has changed, which cannot be made again."""
        raise NotImplementedError

    def _prepare_undo(self) -> Undo:
        return Undo(self.member.registry, self.member.tuning.params, Staging())

    def _discard_undo(self, undo: Undo) -> None:
        pass

    def _basis(self) -> Mark | None:
        return None

    def _obey_own(self, task: Task) -> None:
        raise NotImplementedError

    # Orders

    def _standing(self) -> tuple[State, str | None]:
        if self._hold is not None:
            return "interrupted", self._hold
        if self.owner.why_park:
            return "interrupted", f"{self.owner.why_park}. Commands wait until its script calls run() again"
        obstacle = self._find_obstacle() if self._crew.leads else self._obstacle
        return ("running", None) if obstacle is None else ("waiting", obstacle)

    def _obey(self, task: Task) -> None:
        try:
            match task.arguments:
                case _ if task.finish:
                    task.finish()
                case orders.Interrupt() as interrupt:
                    self._interrupt(task, interrupt)
                case orders.Resume():
                    self._release("resume")
                    self._acknowledge(task)
                case orders.Step(n=count):
                    self._release("step")
                    self._stepping = Stepping(task, self._progress.step, self._progress.step + count)
                case orders.Terminate(checkpoint=checkpoint):
                    self._terminate(task, checkpoint)
                case orders.Set(values=values):
                    params, rates = self._crew.together("set", lambda: self.member.tuning.plan(values))
                    self._keep_set(params, rates)
                    self.member.tuning.apply(params, rates)
                    self._acknowledge(task)
                case orders.Call() as call:
                    if self.is_offloaded:
                        raise BusrunError("its model is off the GPU. Resume it, or have it make a step, first")
                    self._change(task, lambda: self._call(call))
                case orders.GetWeights(follower=follower):
                    self._crew.decide("weights", lambda: self._send_weights(task, follower))
                    if not self._crew.leads:
                        self._acknowledge(task)
                case orders.LoadWeights():
                    self._change(task, lambda: self._crew.together("a load", lambda: self._load_weights(task)))
                case _:
                    self._obey_own(task)
        except BusrunError as error:
            if self._is_with_owner:
                raise
            self._refuse(task, str(error))

    def _change(self, task: Task, work: Callable[[], JsonValue]) -> None:
        """All of it is on disk before the acknowledgement, or none of it stays, on any rank."""
        undo = self._crew.together("a command", self._prepare_undo)
        try:
            result, failure = work(), None
        except BusrunError as error:
            result, failure = None, error
        keys, params = undo.changed_state(), undo.changed_params()
        if failure:
            undo.restore()
            # At once, since the other ranks may be waiting for this one in a collective.
            self._refuse(task, str(failure))
        reports = self._crew.gather("a command's end", [failure is not None, keys, params])
        failed = [rank for rank, (has_failed, _, _) in enumerate(reports) if has_failed]
        keys, params = (sorted({key for report in reports for key in report[part]}) for part in (1, 2))

        def finish() -> None:
            try:
                if failed and (keys or params):
                    raise BusrunError(f"it has failed on rank {failed[0]}")
                if keys or params:
                    self._keep_state(keys, params)
            except BusrunError as error:
                undo.restore()
                self._discard_undo(undo)
                raise BusrunError(f"{str(error).rstrip('.')}, so what it changed was undone") from None
            self._discard_undo(undo)
            self._acknowledge(task, result)

        if failure:
            self._discard_undo(undo)
        else:
            task.finish = finish
            finish()
            task.finish = None

    def _call(self, call: orders.Call) -> JsonValue:
        with modes_kept(self.member.registry.modules.values()):
            return call_exposed(self.member.options.functions, call.function, call.arguments)

    def _load_weights(self, task: Task) -> None:
        load_weights(self.member.registry.model(), unpack_weights(task.modules["model"]))

    def _refuse(self, task: Task, cause: str) -> None:
        task.finish = None
        self.member.standing = self._standing()
        self.member.answer(task.id, "refused", cause)

    def _acknowledge(self, task: Task, result: JsonValue = None) -> None:
        if self._hold:
            self.tell_owner(holds=True)
        self.member.standing = self._standing()
        self.member.answer(task.id, result=result)

    def _interrupt(self, task: Task, interrupt: orders.Interrupt) -> None:
        if interrupt.offload and self.member.registry.is_sharded():
            raise BusrunError("a sharded model cannot be offloaded. Interrupt it without --offload")
        if interrupt.checkpoint:
            self._save_now()
        self._cut_stepping_short("interrupt")
        self._hold = self._hold or f"it was interrupted by {task.by}"
        if interrupt.offload:
            self.tell_owner(holds=True)
            self._offload.move_out()
            self.member.measure_memory()
        self._acknowledge(task)

    def _bring_back(self) -> None:
        def move() -> None:
            try:
                self._offload.move_back()
            except RuntimeError as error:
                raise BusrunError(f"its state cannot go back to the GPU, so it still holds: {error}") from None

        self._crew.together("resume", move)

    def _release(self, command: str) -> None:
        self._bring_back()
        self._cut_stepping_short(command)
        self._hold, self._end_is_blocked = None, False

    def _cut_stepping_short(self, command: str) -> None:
        if stepping := self._stepping:
            self._stepping = None
            self.member.answer(stepping.task.id, "refused", stepping.cut_short(self._progress.step, f"came {command}"))

    def _send_weights(self, task: Task, follower: str | None) -> None:
        member, modules = self.member, self.member.registry.modules
        if follower is None:
            keys = [model_key(list(modules))]
        else:
            keys = [
                key for key in modules if all(each.wants(key) for each in member.followers if each.name == follower)
            ]
        parcel = {key: pack_weights(each, copy=True) for key, each in member.outgoing_weights(keys).items()}
        member.standing = self._standing()
        snapshot, basis = member.snapshot(), self._basis()

        def upload(channel: Channel) -> None:
            weights = upload_weights(channel, parcel, snapshot.step, basis, modules)
            member.answer(task.id, applied_at=snapshot, weights=weights)

        assert member.courier
        member.courier.send(upload, lambda error: member.answer(task.id, "refused", str(error)))

    # Endings

    def _terminate(self, task: Task, checkpoint: bool) -> None:
        try:
            self._end(Ending("terminated", f"it was terminated by {task.by}", [task.id]), checkpoint)
        except CannotWrite as error:
            self._hold_for(error)
            other_way = ", or terminate with no checkpoint" if checkpoint else ""
            raise BusrunError(f"{error}. It holds; {error.remedy.lower()} and try again{other_way}.") from None

    def _end_or_hold(self, reason: str | None) -> None:
        """With no reason, it has completed."""
        try:
            self._end(Ending("completed" if reason is None else "terminated", reason), checkpoint=True)
        except CannotWrite as error:
            if not self.member.link:
                raise
            self._end_is_blocked = True
            self._hold_for(error)

    def _preempt(self, reason: str) -> None:
        try:
            self._end(Ending("preempted", reason), checkpoint=True)
        except CannotWrite as error:
            say(f"{error}. A restart continues from the checkpoint before.")
            self.ending = Ending("preempted", f"{reason}, and {error}")

    def _end(self, ending: Ending, checkpoint: bool) -> None:
        self._save_ending(ending, checkpoint)
        self.ending = ending
        if ending.state != "preempted":
            # The script goes on after the block, and expects its model where it put it.
            try:
                self._offload.move_back()
            except RuntimeError:
                say("the GPU has no room, so the model and the optimizer stay on the CPU.")

    def _hold_for(self, error: CannotWrite) -> None:
        self._cut_stepping_short("a failed checkpoint")
        self._hold = f"{error}. {error.remedy}, then resume"
        say(f"{self._hold}.")
