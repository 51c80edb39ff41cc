"""The safe point: the one place where a command, a signal or a request of the user's code changes a worker.

It gathers what each rank wishes, has the ranks agree, gives the machine the events that follow, and does its work.
"""

import signal
import threading
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from busrun.checkpoint.files import CannotWrite
from busrun.protocol import arguments as commands
from busrun.protocol.errors import BusrunError
from busrun.protocol.names import new_id
from busrun.worker import machine
from busrun.worker import states as s
from busrun.worker.commands import QueuedCommand
from busrun.worker.control import Control
from busrun.worker.features.base import Feature, overriding
from busrun.worker.loop.driver import PARKED, Answer, Leave, LoopDriver
from busrun.worker.requests import RankRequests, agree
from busrun.worker.signals import Signals
from busrun.worker.worker import Worker

# How far a rank has come that waits for the others there.
AFTER_BATCHES, AFTER_EVALUATION, AFTER_BLOCK = 1, 2, 3


class SafePoint:
    def __init__(
        self, worker: Worker, control: Control, driver: LoopDriver, signals: Signals, features: Sequence[Feature]
    ) -> None:
        self.worker, self.driver = worker, driver
        self.handlers = {kind: handler for feature in features for kind, handler in feature.handlers().items()}
        self._ranks, self._control, self._signals, self._features = worker.ranks, control, signals, features
        self._preparing, self._acting = overriding(features, "prepare"), overriding(features, "look", "act")
        self._settling, self._with_due_step = overriding(features, "settle"), overriding(features, "next_due")
        self._gating, self._turning = overriding(features, "can_begin"), overriding(features, "turns_back")
        self._watching = overriding(features, "reach_safe_point", "leave_safe_point", "watch_batches")
        self._agreed = RankRequests()
        self._command: QueuedCommand | None = None
        self._cut_short_by: str | None = None
        self._at_barrier = 0
        self._may_park = True

    def reach(self) -> Answer:
        """Raises Leave at the end."""
        worker, control = self.worker, self._control
        if worker.is_inherited:
            return Answer.GO_ON
        if worker.link:
            worker.link.give_turn()
        if worker.is_frozen:
            threading.Event().wait()
        if not (control.ending or self._ranks.should_sync()):
            return Answer.GO_ON
        for feature in self._watching:
            feature.reach_safe_point()
        while not control.ending:
            worker.gate.attention = False
            answer = self._sync_once()
            # Also between two rounds, so that an acknowledgement need not wait for the next.
            if answer in (None, Answer.GO_ON) and worker.link:
                worker.link.give_turn()
            if answer:
                for feature in self._watching:
                    feature.leave_safe_point()
                return answer
        worker.gate.attention = True
        raise Leave

    def pass_through(self) -> Generator[Any, None, bool]:
        """A sync of all ranks, in a generator that can park. False if the loop has to unwind."""
        self._ranks.schedule()
        while (answer := self.reach()) is Answer.PARK:
            yield from self.park()
        return answer is Answer.GO_ON

    def park(self) -> Iterator[Any]:
        """After that answer. The driver then asks again."""
        yield PARKED
        self.unpark()

    def unpark(self) -> None:
        with self._control.parking:
            self._control.send(s.Unpark())
        # The sync has yet to end.
        self.worker.gate.attention = True

    def watched(self, batches: Iterator[Any]) -> Iterator[Any]:
        for feature in self._watching:
            batches = feature.watch_batches(batches)
        return batches

    def barrier(self, after: int) -> Generator[Any, None, bool]:
        """Stay at a safe point until all ranks have come this far. False if the loop has to unwind first."""
        self._at_barrier = after
        try:
            while (yield from self.pass_through()):
                if self._agreed.at_barrier == after:
                    return True
            return False
        finally:
            self._at_barrier = 0

    def wait_for_all(self, after: int) -> None:
        """As `barrier`, where there is no loop to unwind or to park."""
        self._may_park = False
        try:
            self._agreed = RankRequests()
            while self._agreed.at_barrier != after:
                for _ in self.barrier(after):
                    pass
        finally:
            self._may_park = True

    def complete(self) -> None:
        """The block has come to its end."""
        control = self._control
        if not control.ending:
            self._take(None)
        if not control.ending and self._ranks.size > 1:
            self.wait_for_all(AFTER_BLOCK)
        is_open = not control.ending and self._agreed_end() is None
        if is_open and [feature for feature in self._features if feature.begin_finishing()]:
            self.wait_for_all(AFTER_BLOCK)
        while not control.ending:
            reason = self._agreed_end()
            self.end(s.Ending("completed" if reason is None else "terminated", reason))
            if not control.ending:
                self.wait_for_all(AFTER_BLOCK)

    def end(self, ending: s.Ending) -> None:
        """On all ranks. If that cannot be saved, the worker holds."""
        self._take(s.End(ending))

    # A sync

    def _sync_once(self) -> Answer | None:
        """Do the one most pressing thing. None if the sync goes on."""
        control = self._control
        self.driver.catch_up_to_abort()
        self._agreed = agree(self._ranks.sync(self._requests))
        if self._agreed.signal:
            self._signals.received = self._signals.received or signal.Signals(self._agreed.signal)
        if control.work:
            self._take(None)
            return None
        # The script's own abort comes before all that is due, which would save, score or send what it discards.
        if self._agreed.command == "abort":
            self._take(s.ScriptAsks("abort"))
            return self._unwind_if_need_be()
        if not control.returning_to:
            if any(feature.turns_back(self._agreed) for feature in self._turning):
                return self._unwind_if_need_be()
            self._do_what_is_due()
        if event := machine.next_event(control.state, self._agreed):
            self._take(event)
            return self._unwind_if_need_be() if self._agreed.command else None
        if self._at_barrier and control.must_unwind:
            # An abort is under way, and no hold must keep it from its end.
            self._ranks.end_sync()
            return Answer.GO_ON
        self._command, obstacle, next_due = self._ask_leader()
        control.wait_for(obstacle)
        if command := self._command:
            self._take(s.Begin(command.id), f"{commands.name_of(command.arguments)} from {command.by}")
            return self._unwind_if_need_be()
        return self._wait_or_go_on(next_due)

    def _do_what_is_due(self) -> None:
        features, requests = self._acting, self._agreed
        for feature in self._preparing:
            feature.prepare()
        news = self._ranks.decide("what is due", lambda: [feature.look(requests) for feature in features])
        for feature, own in zip(features, news, strict=True):
            self._agreed = feature.act(own, self._agreed)
        for feature in self._settling:
            feature.settle(self._agreed)
        if isinstance(self._control.state.way, s.Back):
            self._control.send(s.Settled())

    def _wait_or_go_on(self, next_due: int) -> Answer | None:
        worker, control, driver = self.worker, self._control, self.driver
        if self._agreed.park and self._agreed.may_park:
            driver.asked.park = self._agreed.park
            driver.note_hold(True)
            with control.parking:
                control.send(s.Park(self._agreed.park))
                worker.become(*control.standing())
            return Answer.PARK
        if driver.note_hold(control.held is not None):
            return None
        if control.held or control.is_waiting:
            worker.become(*control.standing())
            self._ranks.wait()
            return None
        worker.become("running", machine.activity(control.state))
        worker.gate.next_stop = min(driver.asked.park_at, next_due)
        self._ranks.end_sync()
        return Answer.GO_ON

    def _requests(self) -> RankRequests:
        asked, step = self.driver.asked, self.worker.progress.step
        received, pace = self._signals.received, self._control.state.pace
        has_made_its_steps = "it has made the steps that its script asked for" if step >= asked.park_at else None
        return RankRequests(
            end=asked.end,
            signal=received and int(received),
            leave=asked.leave,
            park=asked.park or has_made_its_steps,
            may_park=self._may_park,
            has_stepped=isinstance(pace, s.Stepping) and step >= pace.last,
            at_barrier=self._at_barrier,
            score=self.worker.recorder.watched_share(),
            command=asked.command,
            has_requests=self.driver.has_requests(),
        )

    def _agreed_end(self) -> str | None:
        """A lone rank need not wait for a sync to agree with itself."""
        return self._agreed.end if self._ranks.size > 1 else self.driver.asked.end

    def _ask_leader(self) -> tuple[QueuedCommand | None, str | None, int]:
        ranks, command = self._ranks, None

        def look() -> tuple[Any, str | None, int]:
            nonlocal command
            command = self.worker.queue.begin_next(self._may_begin)
            # Otherwise another round of this sync comes before the next step.
            goes_on = not (command or self._control.held)
            next_due = min(feature.next_due() for feature in self._with_due_step) if goes_on else 0
            return command and ranks.size > 1 and command.describe(), self._control.find_obstacle(), next_due

        description, obstacle, next_due = ranks.decide("a command", look)
        if description:
            command = command or QueuedCommand.described_by(description)
            command.modules = {key: ranks.spread("weights", command.modules[key]) for key in command.modules}
        return command, obstacle, next_due

    def _may_begin(self, command: commands.Arguments) -> bool:
        return machine.may_begin(self._control.state, command) and all(each.can_begin(command) for each in self._gating)

    def _unwind_if_need_be(self) -> Answer | None:
        if not self._control.must_unwind or self._control.ending:
            return None
        self._ranks.end_sync()
        self._ranks.schedule()
        return Answer.UNWIND

    # The machine's work

    def _take(self, event: s.Event | None, label: str | None = None) -> None:
        control = self._control
        if event:
            control.send(event, label)
        while control.work:
            work = control.work.popleft()
            try:
                result = self._do(work)
            except BaseException as error:
                # The script may catch it, as with Ctrl-C. A save is then made again, and a command is refused.
                if not isinstance(work, s.Fail | s.ServeScript):
                    control.work.appendleft(work)
                self._cut_short_by, self.worker.gate.attention = type(error).__name__, True
                raise
            if result:
                control.send(result)
        # It may hold a whole model.
        self._command = self._cut_short_by = None

    def _do(self, work: s.Work) -> s.Event | None:
        match work:
            case s.SaveEnding():
                return self._save_ending(work.ending)
            case s.ServeScript():
                self._serve_script(work.command)
                return None
            case s.Fail():
                raise CannotWrite(work.error)
            case s.Apply() if self._cut_short_by:
                return s.Refused(f"it was cut short by {self._cut_short_by}, and may have been applied in part")
        try:
            if isinstance(work, s.SaveChange):
                work.change.save()
                return s.ChangeSaved()
            assert self._command
            return self.handlers[type(self._command.arguments)](self._command, self._command.arguments)
        except BusrunError as error:
            if self.driver.has_raised(error):
                raise
            return s.Refused(str(error))

    def _save_ending(self, ending: s.Ending) -> s.Event:
        try:
            for feature in self._features:
                ending = feature.review_ending(ending)
            for feature in self._features:
                feature.begin_saving_end(ending)
            for feature in self._features:
                feature.finish_saving_end(ending)
        except CannotWrite as error:
            worker, options = self.worker, self.worker.options
            is_wanted = not options.is_hosting or options.settings.checkpoint_dir is not None
            can_hold = worker.can_be_resumed or ending.command is not None
            return s.EndFailed(str(error), error.remedy, worker.progress.step, can_hold, is_wanted)
        except BusrunError as error:
            if not ending.command:
                raise
            return s.Refused(str(error))
        return s.EndSaved(ending)

    def _serve_script(self, name: str | None) -> None:
        driver = self.driver
        if name is None:
            driver.serve_requests()
            return
        if driver.asked.command == name:
            driver.asked.command = None
        if name == "abort":
            driver.asked.park = "it was aborted by its script"
        command = QueuedCommand(
            new_id(), commands.Abort() if name == "abort" else commands.Checkpoint(), "its script", is_local=True
        )
        try:
            self.handlers[type(command.arguments)](command, command.arguments)
        except BusrunError as error:
            driver.note_refusal(BusrunError(f"{name} failed: {error}"))
