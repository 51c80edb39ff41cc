"""The coordinator's state against model workers and clients, with every order of delays, breaks and restarts."""

import collections
from dataclasses import dataclass, field

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from busrun.coordinator.effects import Send
from busrun.protocol import messages as m
from tests.pure.test_coordinator import Bench, snapshot

names = st.sampled_from(["a", "b"])


@dataclass
class Process:
    name: str
    incarnation: str
    began_at: float
    route: bytes | None = None
    queued: list[str] = field(default_factory=list)
    fates: dict[str, str] = field(default_factory=dict)


@dataclass
class Request:
    target: list[str]
    route: bytes
    given_at: float
    pinned: dict[str, str] | None = None
    answers: list[m.Message] = field(default_factory=list)
    is_abandoned: bool = False


class Bus(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.bench, self.count = Bench(), 0
        self.live, self.requests = {}, {}
        self.mail = collections.defaultdict(collections.deque)
        self.applied_by = collections.defaultdict(list)

    def new(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def moment(self):
        self.bench.now += 0.001
        return self.bench.now

    @initialize()
    def begin(self):
        self.restart_worker("a"), self.restart_worker("b")

    @rule(name=names)
    def restart_worker(self, name):
        if name in self.live:
            self.break_connection(name)
        self.live[name] = Process(name, self.new("process"), self.moment())
        self.reconnect(name)

    @rule(name=names)
    def break_connection(self, name):
        if route := (process := self.live[name]).route:
            process.route, process.queued = None, []
            self.bench.turn(self.bench.state.disconnected, route)

    @rule(name=names)
    def reconnect(self, name):
        """Perhaps before the coordinator has noticed a break."""
        process = self.live[name]
        process.route, process.queued = self.new("route").encode(), []
        self.bench.join(name, process.incarnation, process.route, age=self.bench.now - process.began_at)

    @rule(name=names)
    def read_mail(self, name):
        process = self.live[name]
        while process.route and self.mail[process.route]:
            message = self.mail[process.route].popleft()
            if message.id in process.fates:
                self.acknowledge(process, message.id)
            elif isinstance(message, m.Order) and message.id not in process.queued:
                process.queued.append(message.id)
            elif isinstance(message, m.Withdraw):
                process.queued = [each for each in process.queued if each != message.id]
                process.fates[message.id] = "withdrawn"
                self.acknowledge(process, message.id)

    @rule(name=names, is_heard=st.booleans())
    def apply_an_order(self, name, is_heard):
        self.read_mail(name)
        if (process := self.live[name]).queued:
            order = process.queued.pop(0)
            process.fates[order] = "applied"
            self.applied_by[order, name].append(process.incarnation)
            self.acknowledge(process, order) if is_heard else self.reconnect(name)

    def acknowledge(self, process, order):
        outcome = m.Outcome(fate=process.fates[order], snapshot=snapshot(process.name))
        self.bench.say(process.route, m.Ack(id=order, outcome=outcome))

    @rule(target_names=st.sampled_from([["a"], ["b"], ["*"]]), timeout=st.sampled_from([None, 1.0]))
    def command(self, target_names, timeout):
        key = self.new("command")
        self.requests[key] = request = Request(target_names, self.new("client").encode(), self.moment())
        self.bench.say(request.route, m.Command(id=key, name="step", target=target_names, timeout=timeout))

    @rule()
    def a_client_dies(self):
        for request in self.open_requests().values():
            request.is_abandoned = True
            self.bench.turn(self.bench.state.disconnected, request.route)
            break

    @rule(seconds=st.sampled_from([0.1, 1.1, 3.0]))
    def time_passes(self, seconds):
        self.bench.after(seconds)

    @rule()
    def restart_coordinator(self):
        self.bench = Bench(self.bench.memory, self.bench.now)
        for process in self.live.values():
            process.route, process.queued = None, []
        for key, request in self.open_requests().items():
            request.route, request.pinned = self.new("client").encode(), request.pinned or {}
            self.bench.say(
                request.route,
                m.Command(
                    id=key,
                    name="step",
                    target=request.target,
                    pinned=request.pinned,
                    age=self.bench.now - request.given_at,
                ),
            )

    def open_requests(self):
        return {key: each for key, each in self.requests.items() if not (each.answers or each.is_abandoned)}

    @invariant()
    def answers_are_true(self):
        effects, self.bench.effects = self.bench.effects, []
        for route, message in ((each.route, each.message) for each in effects if isinstance(each, Send)):
            if isinstance(message, m.Order | m.Withdraw):
                self.mail[route].append(message)
            elif isinstance(message, m.Progress):
                self.requests[message.id].pinned = message.pinned
            elif message.id in self.requests:
                self.requests[message.id].answers.append(message)
        for key, request in self.requests.items():
            assert len(request.answers) <= 1
            for outcome in request.answers[0].outcomes if request.answers else ():
                times = {"applied": {1}, "refused": {0}, "withdrawn": {0}}.get(outcome.fate, {0, 1})
                assert len(self.applied_by[key, outcome.snapshot.worker]) in times, outcome

    def teardown(self):
        """Once all is calm, nothing is left waiting."""
        for _ in range(len(self.requests) + 1):
            for name, process in self.live.items():
                process.route or self.reconnect(name)
                self.answers_are_true()
                self.apply_an_order(name, is_heard=True)
        self.answers_are_true()
        assert not self.open_requests()
        assert not self.bench.state._commands._pending


TestBus = Bus.TestCase
TestBus.settings = settings(max_examples=100, stateful_step_count=25)
