"""The worker's machine on three ranks, with any order of commands, signals, steps and disks that fail."""

import collections
import re
import signal
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from busrun.protocol.arguments import Resume, Step, Terminate
from busrun.worker import machine
from busrun.worker import states as s
from busrun.worker.requests import RankRequests, agree

RANKS = range(3)
ranks = st.sampled_from(RANKS)
COMMANDS = ["interrupt", "resume", "step", "terminate", "abort", "skip", "look", "change", "bad"]
ARGUMENTS = {"resume": Resume(), "step": Step(), "terminate": Terminate()}


class Change(NamedTuple):
    command: str


class Worker(RuleBasedStateMachine):
    """It stands in for the safe point and the features, and gives the events that those would."""

    def __init__(self):
        super().__init__()
        self.states, self.step = [s.State() for _ in RANKS], 0
        self.requests = [RankRequests() for _ in RANKS]
        self.full_disks = set()
        self.queue, self.work = collections.deque(), collections.deque()
        self.kinds, self.answers = {}, {}
        self.applied, self.on_disk, self.undone = [], set(), set()
        self.step_goals, self.obstacle = {}, None

    @property
    def state(self):
        return self.states[0]

    def is_live(self):
        return not isinstance(self.state.life, s.Ended)

    def skip(self):
        return next((each for each in machine.tasks_in(self.state.task) if each.kind == "skip"), None)

    def send(self, event):
        self.states, effects = zip(*(machine.advance(each, event) for each in self.states), strict=True)
        assert all(each == effects[0] for each in effects)
        for effect in effects[0]:
            if isinstance(effect, s.Acknowledge | s.Refuse):
                self.answer(effect.command, getattr(effect, "reason", None))
            elif isinstance(effect, s.UndoChange):
                self.undone.add(effect.change.command)
                self.answer(effect.command, effect.reason)
            elif not isinstance(effect, s.Say):
                self.work.append(effect)

    def answer(self, command, refusal):
        assert command not in self.answers, "it is answered once"
        self.answers[command], kind = refusal, self.kinds[command]
        if refusal is None:
            assert command in self.on_disk or kind not in ("change", "terminate"), "it is durable first"
            assert kind != "step" or self.step == self.step_goals[command]
            assert kind != "skip" or self.step == self.step_goals[command] or command in self.on_disk
            assert kind != "abort" or isinstance(self.state.way, s.Forward)
        elif kind == "change":
            assert command in self.undone and command not in self.on_disk

    def apply(self, command):
        self.applied.append(command)
        kind, step = self.kinds[command], self.step
        self.step_goals[command] = step + 2
        events = {
            "interrupt": [s.Hold("asked", kind, step), s.Applied()],
            "resume": [s.Release(kind, step), s.Applied()],
            "step": [s.Release(kind, step), s.MakeSteps(command, "a test", step, 2), s.Deferred()],
            "terminate": [s.End(s.Ending("terminated", "asked", command)), s.Deferred()],
            "abort": [
                s.StopStepping(kind, step),
                s.GoBack("step 0", command),
                s.Hold("back", kind, step, True),
                s.Deferred(),
            ],
            "skip": [s.BeginTask(s.Task(kind, "it skips", command)), s.Release(kind, step), s.Deferred()],
            "look": [s.Applied(1)],
            "change": [s.Changed(1, Change(command))],
            "bad": [s.Refused("no")],
        }
        for event in events[kind]:
            self.send(event)

    def do_work(self):
        while self.work:
            if isinstance(self.work[0], s.SaveEnding) and (skip := self.skip()):
                self.on_disk.add(skip.command)
                self.send(s.EndTask("skip"))
            match self.work.popleft():
                case s.Apply(command):
                    self.apply(command)
                case s.SaveChange() if self.full_disks:
                    self.send(s.Refused("full"))
                case s.SaveChange(change):
                    self.on_disk.add(change.command)
                    self.send(s.ChangeSaved())
                case s.SaveEnding(ending) if ending.command and self.full_disks == {1}:
                    self.send(s.Refused("a feature objects"))
                case s.SaveEnding() if self.full_disks:
                    self.send(s.EndFailed("full", "Make room", self.step, can_hold=True))
                case s.SaveEnding(ending):
                    self.on_disk.add(ending.command)
                    self.send(s.EndSaved(ending))
        if not self.is_live():
            for command, refusal in machine.last_answers(self.state, self.step).items():
                self.answer(command, refusal)

    def advance(self):
        """One round at a safe point, or else a step. False if it can only wait."""
        state = self.state
        is_stepping = isinstance(state.pace, s.Stepping)
        has_stepped = is_stepping and self.step >= state.pace.last
        agreed = agree([each._replace(has_stepped=has_stepped) for each in self.requests])
        ready = [each for each in self.queue if machine.may_begin(state, ARGUMENTS.get(self.kinds[each]))]
        if isinstance(state.way, s.GoingBack):
            self.send(s.Arrived())
        elif isinstance(state.way, s.Back):
            self.send(s.Settled())
        elif (skip := self.skip()) and self.step == self.step_goals[skip.command]:
            self.send(s.EndTask("skip"))
        elif (event := machine.next_event(state, agreed)) or (event := machine.wait_for(state, self.obstacle)):
            self.send(event)
        elif ready:
            self.queue.remove(ready[0])
            self.send(s.Begin(ready[0]))
        elif agreed.park:
            self.send(s.Park(agreed.park))
            assert machine.standing(self.state)[0] == "interrupted" and "run() again" in machine.standing(self.state)[1]
            self.requests = [each._replace(park=None) for each in self.requests]
            self.send(s.Unpark())
        elif isinstance(state.pace, s.Held) or isinstance(state.loop, s.Waiting):
            return False
        else:
            assert self.obstacle is None
            self.step += 1
        self.do_work()
        return True

    @rule(kind=st.sampled_from(COMMANDS))
    def give(self, kind):
        self.kinds[command := f"{kind}-{len(self.kinds)}"] = kind
        self.queue.append(command)

    @precondition(is_live)
    @rule(rounds=st.integers(1, 4))
    def go_on(self, rounds):
        for _ in range(rounds):
            if self.is_live():
                self.advance()

    @rule(rank=ranks)
    def disk_fills_or_is_cleared(self, rank):
        self.full_disks ^= {rank}

    @rule(obstacle=st.sampled_from([None, "a round", "a score"]))
    def rank_0_finds(self, obstacle):
        self.obstacle = obstacle

    @rule(rank=ranks)
    def one_script_interrupts(self, rank):
        self.requests[rank] = self.requests[rank]._replace(park="its script has asked")

    @precondition(lambda self: len(self.kinds) > 3)
    @rule(rank=ranks, wish=st.sampled_from([{"signal": signal.SIGTERM}, {"end": "enough"}]))
    def one_rank_is_to_end(self, rank, wish):
        self.requests[rank] = self.requests[rank]._replace(**wish)

    @precondition(lambda self: self.is_live() and self.full_disks)
    @rule()
    def checkpoint_fails(self):
        self.send(machine.hold_for("full", "Make room", self.step)[0])

    @precondition(is_live)
    @rule()
    def recovery_begins_or_ends(self):
        before = machine.tasks_in(self.state.task)
        others = tuple(each for each in before if each.kind != "recover")
        self.send(s.BeginTask(s.Task("recover", "it recovers")) if others == before else s.EndTask("recover"))
        assert machine.activity(self.state) == ("it recovers" if others == before else "it skips" if others else None)

    @invariant()
    def ranks_are_alike_and_a_command_is_applied_once(self):
        assert len(set(self.states)) == 1
        assert len(self.applied) == len(set(self.applied))

    @invariant()
    def a_hold_has_a_reason_and_a_way_out(self):
        if isinstance(self.state.life, s.Blocked):
            assert isinstance(self.state.pace, s.Held), "it must not train past an end that could not be saved"
        if self.is_live() and isinstance(self.state.pace, s.Held):
            assert machine.standing(self.state) == ("interrupted", self.state.pace.reason)
            released, _ = machine.advance(self.state, s.Release("resume", self.step))
            assert (released.pace, released.life) == (s.Running(), s.Live())

    def teardown(self):
        self.full_disks, self.obstacle = set(), None
        self.give("terminate")
        for _ in range(4 * len(self.queue) + 8):
            if self.is_live():
                assert self.advance(), "a command is waiting"
        assert not self.is_live()
        assert self.answers.keys() == set(self.applied)


TestWorker = Worker.TestCase
TestWorker.settings = settings(max_examples=150, stateful_step_count=30)


def test_an_event_out_of_place_is_named_with_the_state():
    with pytest.raises(RuntimeError, match=r"ChangeSaved\(\) cannot happen to a worker that is Running, Looping"):
        machine.advance(s.State(), s.ChangeSaved())


def test_the_manuals_diagram_is_the_table():
    manual = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    assert re.findall(r"```mermaid\n(.*?)\n```", manual, re.DOTALL) == [machine.diagram()]
