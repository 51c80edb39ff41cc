"""`busrun verify`: run a worker briefly, start it again from stops on the way, and compare step by step."""

import contextlib
import dataclasses
import signal
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from busrun.launch.plan import WorkerPlan
from busrun.launch.trials import Trial, Trials, choose_guard, remove
from busrun.launch.verdict import Controls, Trace, Verdict, differences, judge, judge_bare, judge_saving, matching
from busrun.notices import say
from busrun.process_setup import adopt_orphans
from busrun.protocol.errors import BusrunError
from busrun.protocol.probing import Stop
from busrun.protocol.settings import Probe

_WHOLE_EPOCHS_SECONDS = 30.0
_WHERE: dict[Stop, str] = {
    "kill": "as after a kill at step {}",
    "middle": "from step {}",
    "edge": "from step {}, before its epoch's closing code",
    "between": "from step {}, between two epochs",
    "later": "from step {}, in a later loop",
}
_ONLY_CUT = (
    "Epochs were cut short, since whole ones would take long. If the script counts on whole ones, as a sampler's "
    "cursor may, check it with --whole-epochs, on less data if need be."
)
_NOT_TO_THE_END = "What follows the training, with any further loops, was not run. --to-the-end checks that too."


@dataclass(frozen=True)
class Extent:
    epochs: int
    epoch_steps: int
    whole_epochs: bool
    to_the_end: bool


class _TooSlow(Exception):
    pass


def verify(plan: WorkerPlan, extent: Extent, is_guarded: bool) -> Verdict:
    with _scratch_directory() as scratch:
        trials = Trials(plan, scratch, choose_guard(scratch, is_guarded))
        cut = Probe(
            directory=str(scratch),
            epochs=extent.epochs,
            epoch_steps=extent.epoch_steps,
            steps=extent.epochs * extent.epoch_steps,
            to_the_end=extent.to_the_end,
        )
        whole, name = cut.replace(epoch_steps=None), str(plan.script or plan.name)
        if extent.whole_epochs:
            say(f"running {name} unbroken ...")
            return _check(trials, whole, _unbroken(trials, whole), name)
        say(f"running {name} unbroken, with each epoch cut to {extent.epoch_steps} steps ...")
        unbroken, outcome = _unbroken(trials, cut), None
        try:
            outcome = _check(trials, cut, unbroken, name)
            if outcome.matches or outcome.cause == "not saved":
                return outcome
        except BusrunError as error:
            if not unbroken.trace:
                raise
            refusal = error
        # The cut may be what has broken it.
        say("that has failed, so running it with whole epochs, if those are brief ...")
        with contextlib.suppress(_TooSlow):
            return _check(trials, whole, _unbroken(trials, whole, _WHOLE_EPOCHS_SECONDS), name)
        if outcome is None:
            raise BusrunError(f"{refusal}\n{_ONLY_CUT}")
        return dataclasses.replace(outcome, notes=[*outcome.notes, _ONLY_CUT])


def _unbroken(trials: Trials, probe: Probe, seconds: float | None = None) -> Trial:
    trial = trials.run(probe.replace(makes_stops=True, seconds=seconds), None, seed=0)
    if trial.has_given_up:
        raise _TooSlow
    return trial


def _check(trials: Trials, probe: Probe, unbroken: Trial, name: str) -> Verdict:
    # The code after the loops may need what only a later epoch makes, which says nothing about a restart.
    if unbroken.failure and not unbroken.has_ended_early:
        raise BusrunError(f"the unbroken run {unbroken.failure}")
    restarts = _Restarts(trials, probe, unbroken)
    last = max((look.place.step for look in unbroken.trace), default=0)
    if last < 2 or not restarts.stops.keys() - {"kill"}:
        raise BusrunError(
            f"{name} made fewer than 2 training steps from step 0 with busrun attached, so there is nothing to compare."
        )
    if verdict := judge_saving(unbroken.trace):
        return verdict
    verdicts = []
    for stop in restarts.to_try():
        if not (verdict := restarts.judge(stop)).matches:
            return restarts.blame_files(verdict) if stop == "kill" else verdict
        verdicts.append(verdict)
    notes = list(dict.fromkeys(note for each in verdicts for note in each.notes))
    if unbroken.trace[0].as_if_bare:
        if isinstance(outcome := judge_bare(unbroken.trace, restarts.bare(), restarts.bare), Verdict):
            return outcome
        notes.append(outcome)
    if unbroken.failure:
        notes.append(f"Not all the code after the loops was compared: without the later epochs it {unbroken.failure}")
    elif not probe.to_the_end:
        notes.append(_NOT_TO_THE_END)
    text = matching((each.restart_step for each in verdicts), last, bool(restarts.harmless))
    return dataclasses.replace(verdicts[0], text=text, harmless=restarts.harmless, notes=notes)


class _Restarts:
    def __init__(self, trials: Trials, probe: Probe, unbroken: Trial) -> None:
        self._trials, self._probe, self._unbroken = trials, probe, unbroken
        self.stops = {look.stop: look.place.step for look in unbroken.trace if look.stop}
        self.harmless: dict[str, str] = {}

    def to_try(self) -> list[Stop]:
        kill, middle = self.stops.get("kill", 0), self.stops.get("middle", 0)
        # A kill asks more of the script than the stop whose checkpoint it goes back to.
        is_covered = not any(middle < step < kill for step in self.stops.values())
        left_out = "kill" if kill <= middle else "middle" if is_covered else None
        # In a script with a loop for each epoch, the other stops are in later loops too.
        is_further = self.stops.get("later", 0) > kill
        return [stop for stop in _WHERE if stop in self.stops and stop != left_out and (stop != "later" or is_further)]

    def judge(self, stop: Stop) -> Verdict:
        restarted, step = self._start(stop), self.stops[stop]
        if self._has_failed(restarted):
            how = restarted.failure or "ended with no step."
            text = f"The script does not resume. Started again {_WHERE[stop].format(step)}, it {how}"
            return Verdict(False, text, step, restarted.trace[-1].place.step if restarted.trace else step, [], "fails")
        controls = Controls(
            restarted=lambda: self._control(stop, seed=1),
            reseeded=lambda: self._control(stop, seed=2),
            hurried=lambda: self._control(stop, seed=1, hurries=True),
            unbroken=lambda: self._control(None, seed=0),
        )
        verdict = judge(self._unbroken.trace, restarted.trace, controls, self.harmless)
        self.harmless |= verdict.harmless
        return verdict

    def bare(self) -> Trace:
        say("running it bare ...")
        return self._trials.run(self._probe.replace(is_bare=True), None, seed=0).trace

    def blame_files(self, killed: Verdict) -> Verdict:
        """The stop that wrote the kill's checkpoint differs from it only in the files."""
        kill_step = self.stops["kill"]
        if killed.cause == "differs from itself":
            return killed
        _, stop = max((step, stop) for stop, step in self.stops.items() if step < kill_step)
        if self._has_failed(stopped := self._start(stop)):
            return killed
        found = differences(self._unbroken.trace, stopped.trace)
        if any(each.name in killed.differing[-1:] for each in found):
            return killed
        finding = killed.text if killed.cause == "fails" else killed.text.partition("\n")[0]
        text = (
            f"{finding}\nThat is after a kill at step {kill_step}, and not after a stop that writes a checkpoint. "
            "So the loop depends on files that it has changed since its checkpoint. Keep such state in a variable."
        )
        return dataclasses.replace(killed, text=text, cause="reads its files")

    def _start(self, stop: Stop) -> Trial:
        say(f"starting it again {_WHERE[stop].format(self.stops[stop])} ...")
        return self._trials.run(self._probe, stop, seed=1)

    def _has_failed(self, restarted: Trial) -> bool:
        fails_alike = self._unbroken.failure and restarted.has_ended_early
        return not restarted.trace or bool(restarted.failure and not fails_alike)

    def _control(self, stop: Stop | None, seed: int, hurries: bool = False) -> Trace:
        say("running it once more, to see what differs by itself ...")
        trial = self._trials.run(self._probe, stop, seed, hurries)
        if not (trial.trace or hurries):
            raise BusrunError(f"a run that had worked before {trial.failure or 'made no step.'}")
        return trial.trace


@contextlib.contextmanager
def _scratch_directory() -> Iterator[Path]:
    adopt_orphans()
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    scratch = Path(tempfile.mkdtemp(prefix="busrun-verify-")).resolve()
    try:
        yield scratch
    finally:
        remove(scratch)
