"""`recover`: after a bad value, go back and make that step again. If it is bad again, go back and skip its batch."""

import dataclasses
import socket
from typing import Any, Literal

import torch

from busrun.checkpoint.files import Checkpoint
from busrun.gate import NEVER
from busrun.notices import printable, say, warn
from busrun.protocol.errors import BusrunError
from busrun.protocol.messages import Recovered
from busrun.protocol.records import Row
from busrun.protocol.settings import Recover
from busrun.state.instances import instances_of
from busrun.state.staging import Staging
from busrun.worker.control import Control
from busrun.worker.features.base import Feature
from busrun.worker.features.checkpoints.feature import Checkpoints
from busrun.worker.features.going_back import GoingBack
from busrun.worker.features.replay import CommandReplay
from busrun.worker.features.soundness import Section, Watch
from busrun.worker.features.spoilt import is_spoilt, numbers_in
from busrun.worker.requests import RankRequests
from busrun.worker.run_state import RunState
from busrun.worker.states import BeginTask, EndTask, Task
from busrun.worker.worker import Worker

# With no bus, nothing else looks at the records.
_STEPS_BETWEEN_LOOKS = 100
_STEPS_BACK = 100
_WEIGHTS = "the weights were not finite"

Plan = Literal["search", "repeat", "judge", "skip", "hold"]
"""What it does at the step before the bad one. It has to "search" for that, and to "judge" the bad one itself."""


@dataclasses.dataclass
class _Case:
    step: int
    what: str
    where: str
    plan: Plan = "repeat"


class Recovery(Feature):
    section = "recover"

    def __init__(
        self,
        rule: Recover,
        worker: Worker,
        control: Control,
        state: RunState,
        checkpoints: Checkpoints,
        going_back: GoingBack,
        replay: CommandReplay,
    ) -> None:
        self._rule, self._worker, self._control, self._state = rule, worker, control, state
        self._checkpoints, self._going_back, self._replay = checkpoints, going_back, replay
        self._ranks, self._progress = worker.ranks, worker.progress
        self._watch = Watch(rule)
        self._case: _Case | None = None
        self._skips = 0, 0
        """The last step at which it has skipped, and how often."""
        self._is_turning = False
        self._spoilt_at_start = self._spoilt_tensors()
        """Those that the script has made so."""

    def open(self) -> None:
        self._watch.has_scaler = any(each.is_enabled() for each in instances_of(torch.amp.GradScaler))
        self._worker.recorder.listen(self._note)

    def capture(self, staging: Staging) -> list[Any]:
        return list(self._watch.capture())

    def restore(self, checkpoint: Checkpoint, is_start: bool) -> None:
        self._watch.restore(Section(*checkpoint.section(self.section) or ()))
        if self._case and not self._is_turning:
            self._close()

    def next_due(self) -> int:
        step, case = self._progress.step, self._case
        if case:
            return step + 1 if case.plan in ("search", "judge") else case.step - 1
        # After the last step there is no loop left to go back in.
        last = total if (total := self._progress.total_steps) is not None and total > step else NEVER
        return min(last, NEVER if self._worker.link else step + _STEPS_BETWEEN_LOOKS)

    def begin_finishing(self) -> bool:
        if self._ranks.leads and self._progress.step and self._rule.metric not in self._worker.recorder.keys:
            warn(f"recover has had nothing to go by: {self._rule.metric!r} was never logged. Log it, or name a metric.")
        return False

    def turns_back(self, requests: RankRequests) -> bool:
        # A site is mended by its next round.
        if self._control.held or self._state.loop.kind is None or self._worker.round is not None:
            return False
        case, found = self._case, self._first_bad(requests)
        try:
            if found and not (case and case.step <= found.step):
                return self._go_back(found)
            return self._go_on_with(case, is_bad=found is not None) if case else False
        except BusrunError as error:
            self._give_up(found or case, f"it cannot go back: {str(error).rstrip('.')}")
            return False

    def _note(self, rows: list[Row]) -> None:
        if self._watch.note(rows):
            self._worker.gate.knock()

    def _first_bad(self, requests: RankRequests) -> _Case | None:
        """Of all ranks. It waits for values on a GPU only where the loop is about to wait anyway."""
        worker, progress, saver = self._worker, self._progress, self._checkpoints.saver

        def look() -> tuple[bool, bool]:
            is_last = progress.step == progress.total_steps or progress.epoch == self._state.loop.limit
            is_saved = bool(is_last or requests.is_ending or (saver and saver.is_due(progress.step)))
            return is_saved, bool(self._case or requests.has_stepped or not worker.queue.is_empty())

        def gather(wait: bool) -> list[Any]:
            worker.recorder.flush(progress.step, wait)
            bad = self._watch.bad
            return [each for each in self._ranks.gather("the values", bad and [*bad, self._where()]) if each]

        is_saved, is_asked = self._ranks.decide("the values", look)
        # Another rank's earlier one may still be on its GPU.
        if found := gather(is_saved or is_asked) and gather(wait=True):
            return _Case(*min(found))
        # A batch may spoil them with no bad value: one that is not logged, or that passes for a scaler's overflow.
        is_spoilt = is_saved and not self._case and not self._is_finite()
        return _Case(progress.step + 1, _WEIGHTS, self._where(), "search") if is_spoilt else None

    def _where(self) -> str:
        return socket.gethostname() + (f" (rank {self._ranks.rank})" if self._ranks.size > 1 else "")

    def _go_on_with(self, case: _Case, is_bad: bool) -> bool:
        step = self._progress.step
        if case.plan == "search":
            return not self._is_finite() and self._go_back(_Case(step, _WEIGHTS, case.where))
        if case.plan == "judge" and step >= case.step:
            if is_bad or (case.what == _WEIGHTS and not self._is_finite()):
                tries = self._skips[1] if self._skips[0] == case.step else 0
                return self._go_back(dataclasses.replace(case, plan="skip" if tries < self._rule.tries else "hold"))
            self._report(case, "repeat", f"made again it was sound, so that was a passing fault on {case.where}")
        elif case.plan != "judge" and step >= case.step - 1:
            return self._act_before(case)
        return False

    def _act_before(self, case: _Case) -> bool:
        if case.plan == "repeat" and not self._is_finite():
            # An earlier update has spoilt them, with a value that was sound or was not logged.
            return self._go_back(dataclasses.replace(case, plan="search"))
        if case.plan == "repeat":
            if self._progress.step not in self._ranks.decide("a recovery", self._checkpoints.steps)[-2:-1]:
                self._checkpoints.save_now()
            case.plan = "judge"
        elif case.plan == "skip":
            self._replay.skip(self._rule.skip)
            self._skips = case.step, 1 + self._skips[1] * (self._skips[0] == case.step)
            self._report(case, "skip", f"it was so again, and the batches of {self._rule.skip} step(s) are skipped")
        else:
            self._give_up(case, f"skipping {self._rule.tries} time(s) has not helped")
        return False

    def _go_back(self, case: _Case) -> bool:
        self._case, self._is_turning = case, True
        try:
            self._going_back.retry(case.step - 1)
        finally:
            self._is_turning = False
        self._control.send(BeginTask(Task("recover", f"it recovers from step {case.step}, at which {case.what}")))
        return True

    def _give_up(self, case: _Case | None, why: str) -> None:
        assert case
        self._skips, self._watch.bad = (0, 0), None
        text = self._report(case, "hold", why)
        if not self._worker.link:
            raise BusrunError(f"{text}. Its last sound checkpoint is kept.")
        steps = self._ranks.decide("a recovery", self._checkpoints.steps)
        earlier = f"busrun rollback {self._worker.options.name} --to {max(case.step - _STEPS_BACK, min(steps))}"
        self._control.hold(f"{text}. Go back further, as with `{earlier}`, set a lower rate, and resume", "recover")

    def _report(self, case: _Case, action: Literal["repeat", "skip", "hold"], outcome: str) -> str:
        self._close()
        text = printable(f"at step {case.step}, {case.what}; {outcome}")
        if self._ranks.leads:
            say(f"recover: {text}.")
            snapshot = self._worker.snapshot()
            self._worker.deliver(Recovered(step=case.step, action=action, text=text, snapshot=snapshot))
        return text

    def _close(self) -> None:
        self._case = None
        if self._control.task("recover"):
            self._control.send(EndTask("recover"))

    def _is_finite(self) -> bool:
        is_finite = self._spoilt_tensors() <= self._spoilt_at_start
        return all(self._ranks.gather("the weights", is_finite))

    def _spoilt_tensors(self) -> set[str]:
        self._worker.follow_variables()
        return {
            name
            for key, module in self._worker.registry.modules.items()
            for name, tensor in (*module.named_parameters(key), *module.named_buffers(key))
            if _is_spoilt(tensor)
        }


def _is_spoilt(tensor: torch.Tensor) -> bool:
    """A buffer may well have infinities, as a mask does."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or not tensor.is_floating_point():
        return False
    return is_spoilt(tensor) if isinstance(tensor, torch.nn.Parameter) else bool(numbers_in(tensor).isnan().any())
