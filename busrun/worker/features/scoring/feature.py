"""A trainer's dealings with scores: weights go out to evaluators, and early stopping hears what comes back."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from busrun.checkpoint.bests import Bests
from busrun.checkpoint.claim import Claim
from busrun.checkpoint.files import Checkpoint
from busrun.checkpoint.waiting import WaitingWeights
from busrun.notices import say
from busrun.protocol.errors import UsageError
from busrun.protocol.names import listing
from busrun.protocol.records import Mark
from busrun.protocol.snapshot import Best
from busrun.state.staging import Staging
from busrun.worker.command_log import CommandLog
from busrun.worker.control import Control
from busrun.worker.features.base import Feature
from busrun.worker.features.checkpoints.feature import Checkpoints
from busrun.worker.features.scoring.publisher import Shipment, WeightPublisher
from busrun.worker.features.scoring.queue import ScoringQueue
from busrun.worker.features.scoring.stopping import Stopping, StoppingSection
from busrun.worker.loop.driver import LoopDriver
from busrun.worker.requests import RankRequests
from busrun.worker.run_state import RunState, last_mark
from busrun.worker.states import Ending, Finishing
from busrun.worker.worker import Worker

Result = TypeVar("Result")


class Scoring(Feature):
    section = "stopping"

    def __init__(
        self,
        worker: Worker,
        control: Control,
        state: RunState,
        claim: Claim | None,
        checkpoints: Checkpoints,
        commands: CommandLog,
        driver: LoopDriver,
    ) -> None:
        rule = worker.options.settings.early_stopping
        self._disk_thread = worker.disk_thread
        self._worker, self._control, self._state = worker, control, state
        self._checkpoints, self._commands = checkpoints, commands
        self._last_basis: Mark | None = None
        self._judge = rule.evaluator if rule else None
        self._waiting_weights = WaitingWeights(lambda: claim.path) if claim else None
        self._scoring_queue = (
            ScoringQueue(worker, self._waiting_weights, self._judge)
            if self._waiting_weights and worker.link and worker.ranks.leads
            else None
        )
        self._publisher = WeightPublisher(worker, self._scoring_queue)
        bests = Bests(lambda: claim.path) if claim else None
        self.stopping = Stopping(rule, worker, bests, checkpoints.steps) if rule else None
        self._keeps_pace, self._may_reopen = driver.waits_for_scores, driver.may_reopen
        self._final: Shipment | None = None
        """Kept until it is known that no other loop follows."""
        self._is_tidy = True
        self._is_finishing = False
        self._checked_epoch = 0

    def open(self) -> None:
        self._worker.ranks.decide("the start", self._open)

    def close(self, wait: bool) -> None:
        final, self._final = self._final, None
        if wait:
            if final:
                self._hand_over(final)
            self._disk_thread.wait()
        self._disk_thread.close()

    def reopen(self) -> None:
        self._final, self._is_finishing = None, False

    def _open(self) -> None:
        if self.stopping and self._worker.ranks.size > 1 and self._waiting_weights is None:
            raise UsageError("with several ranks, early stopping needs a bus or a checkpoint_dir for the best weights.")
        if self._scoring_queue:
            self._scoring_queue.open()
        if self._judge and self._worker.link and not self._keeps_pace:
            say(
                f"early stopping goes by {self._judge}, whose scores come late. The best weights do not depend on how "
                "late, but the step at which the run stops does."
            )
        elif self._judge and not self._worker.link:
            say(f"early stopping is off: with no bus, no score can come from {self._judge}.")

    def restore(self, checkpoint: Checkpoint, is_start: bool) -> None:
        saved, be_patient = checkpoint.section(self.section), is_start and self._worker.options.resume == "always"
        self._publisher.continue_from(checkpoint.step)
        self._is_tidy, self._checked_epoch = False, self._worker.progress.epoch
        if self.stopping:
            self._disk_thread.wait()
            logged = self._waiting_weights.scores() if self._waiting_weights else []
            self.stopping.restore(saved, [each for each in logged if self._is_current(each.basis)], be_patient)

    def capture(self, staging: Staging) -> StoppingSection | None:
        return self.stopping.capture() if self.stopping else None

    def before_saved(self) -> Callable[[], None] | None:
        return self._scoring_queue.write_what_is_unwritten() if self._scoring_queue else None

    def next_due(self) -> int:
        return self._publisher.next_due()

    def note_epoch_end(self) -> None:
        self._publisher.note_epoch_end()

    def look(self, requests: RankRequests) -> tuple[str | None, str | None, dict[str, Any] | None]:
        return self._on_rank_0(lambda: self._attend(requests.score))

    def act(self, news: Sequence[Any], requests: RankRequests) -> RankRequests:
        self._worker.recorder.forget_watched()
        if (verdict := self._take(news)) and requests.end is None:
            self._control.request_end(verdict)
            return requests._replace(end=verdict)
        return requests

    def begin_finishing(self) -> bool:
        return not self._state.returning_to and bool(self._decide(self._begin_finishing))

    def begin_saving_end(self, ending: Ending) -> None:
        self._last_basis, restored = None, self._state.returning_to
        if ending.state == "preempted" or ending.keeps == "nothing":
            return
        if restored is None:
            self._worker.recorder.flush(self._worker.progress.step, wait=True)
            # Marked before the checkpoint, so that the final score stays in the history after a restart.
            self._last_basis = self._worker.recorder.mark()
        elif self._commands.since.terminated is None:
            self._state.announce_branch()
            self._last_basis = last_mark(restored.content)

    def finish_saving_end(self, ending: Ending) -> None:
        if basis := self._last_basis:
            self._decide(lambda: self._end(basis, may_go_on=self._may_reopen and ending.state == "completed"))

    def _end(self, basis: Mark, may_go_on: bool) -> None:
        final = self._publisher.pack_final(basis, copy=may_go_on)
        if may_go_on:
            self._final = final
        else:
            self._hand_over(final)

    def _decide(self, decision: Callable[[], Result]) -> Result | None:
        result: Result | None = self._take(self._worker.ranks.decide("the scores", lambda: self._on_rank_0(decision)))
        return result

    def _on_rank_0(self, decision: Callable[[], Result]) -> tuple[Result | None, str | None, dict[str, Any] | None]:
        """Which alone deals with scores."""
        try:
            return decision(), None, self._best_for_others()
        except UsageError as mistake:
            return None, str(mistake), None

    def _take(self, news: Sequence[Any]) -> Any:
        result, mistake, best = news
        if mistake:
            # A misspelt metric shows late, and is no fault of the state's.
            if not isinstance(self._control.state.life, Finishing):
                self._checkpoints.save_now()
            raise UsageError(mistake)
        if self.stopping and not self._worker.ranks.leads:
            self.stopping.best.score = self._worker.best = Best.parse(best) if best else None
        return result

    def _attend(self, own_score: Sequence[float] | None) -> str | None:
        """Returns the reason to stop early, if there is one."""
        stopping, scoring_queue = self.stopping, self._scoring_queue
        self._tidy()
        if scoring_queue:
            scoring_queue.take_news()
        self._publisher.offer_if_due()
        if scoring_queue:
            scoring_queue.count_scores(stopping.judge if stopping else lambda *_: None)
            scoring_queue.send_what_is_unsent()
        if stopping is None:
            return None
        if own_score:
            stopping.judge_own_score(*own_score)
        if self._worker.progress.epoch > self._checked_epoch:
            self._checked_epoch = self._worker.progress.epoch
            stopping.check_metric(is_last_chance=False)
        return stopping.verdict()

    def _best_for_others(self) -> dict[str, Any] | None:
        if not (self.stopping and self._worker.ranks.size > 1):
            return None
        # They may load those weights at once.
        self.stopping.wait_until_kept()
        return self.stopping.best.score.as_dict() if self.stopping.best.score else None

    def obstacle(self) -> str | None:
        scoring_queue, judge, link = self._scoring_queue, self._judge, self._worker.link
        if not (scoring_queue and link):
            return None
        is_owed = (
            (self._is_finishing or self._keeps_pace)
            and judge
            and judge in scoring_queue.expected
            and scoring_queue.steps_owed_to(judge)
        )
        if self._is_finishing:
            why = f"it has made its last step, and waits for {judge}'s last scores to know the best weights"
            return why if is_owed and link.is_expected_back() else None
        return f"it waits for {judge}'s score, for early stopping" if is_owed else scoring_queue.obstacle()

    def _begin_finishing(self) -> bool:
        if self.stopping is None:
            return False
        self._is_finishing = True
        self.stopping.check_metric(is_last_chance=True)
        if self._scoring_queue and self._judge:
            self._scoring_queue.take_news()
            if self._judge in self._scoring_queue.followers:
                self._publisher.offer_last_to(self._judge)
            else:
                known = listing(each.name for each in self._worker.followers) or "none"
                self.stopping.warn_once(f"{self._judge} does not follow this trainer. Those that do: {known}.")
        return True

    def _hand_over(self, final: Shipment | None) -> None:
        """At the end of the run: all that is still to be scored goes to the coordinator."""
        scoring_queue, stopping = self._scoring_queue, self.stopping
        self._tidy()
        if scoring_queue:
            scoring_queue.send_what_is_unsent(is_last_chance=True)
        if self._publisher.offer_final(final) and scoring_queue:
            scoring_queue.take_news()
            scoring_queue.count_scores(stopping.judge if stopping else lambda *_: None)
            judge = self._judge if stopping and not stopping.verdict() else None
            if scoring_queue.is_all_sent():
                scoring_queue.let_go(but_for=judge)
            if judge and (steps := scoring_queue.steps_owed_to(judge)):
                say(
                    f"{judge} has yet to score {len(steps)} step(s), from {steps[0]} on. "
                    "Start this worker again when it has, for those to have a chance as the best weights."
                )
        self._disk_thread.wait()

    def _tidy(self) -> None:
        if not self._is_tidy:
            self._is_tidy = True
            if self._scoring_queue:
                self._scoring_queue.keep_only(self._is_current)
            if self.stopping:
                self.stopping.tidy()
            self._disk_thread.wait()

    def _is_current(self, mark: Mark) -> bool:
        return self._worker.recorder.includes(mark)
