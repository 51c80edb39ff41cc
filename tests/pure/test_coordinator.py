"""The coordinator's decisions, at moments that real processes cannot be made to hit."""

import pytest

from busrun.coordinator.effects import DropBlobs, Publish, Remember, Send, Turn
from busrun.coordinator.state import CoordinatorState
from busrun.protocol import messages as m
from busrun.protocol.records import Mark
from busrun.protocol.snapshot import Snapshot

CLIENT = b"client"


def snapshot(name, state="running", **fields):
    return Snapshot(
        worker=name, role="evaluator" if "follows" in fields else "trainer", state=state, host="h", pid=1, **fields
    )


class Bench:
    def __init__(self, memory=None, now=0.0, alerts_of=None):
        self.memory, self.now, self.effects = memory or {}, now, []
        self.state = CoordinatorState(self.memory, self.now, alerts_of=alerts_of)

    def turn(self, method, *arguments):
        turn = Turn(self.now, self.now)
        method(turn, *arguments)
        self.effects += turn.effects
        for effect in turn.effects:
            if isinstance(effect, Remember):
                self.memory.setdefault(effect.topic, {})[effect.name] = effect.value.as_dict()

    def say(self, route, message):
        self.turn(self.state.receive, route, "owner", message)

    def join(self, name, incarnation="first", route=None, state="running", token=None, age=1e9, **fields):
        follower = m.Follower(name=name, every=1, modules=["model"]) if "follows" in fields else None
        hello = m.Hello(
            incarnation=incarnation,
            snapshot=snapshot(name, state, **fields),
            commands=["step"],
            follower=follower,
            token=token,
            age=age,
        )
        self.say(route or name.encode(), hello)

    def ack(self, name, fate="applied", route=None):
        self.say(route or name.encode(), m.Ack(id="c", outcome=m.Outcome(fate=fate, snapshot=snapshot(name))))

    def command(self, *target, **fields):
        self.say(CLIENT, m.Command(id="c", name="step", target=list(target), **fields))

    def after(self, seconds):
        self.now += seconds
        self.turn(self.state.tick)

    def sent(self, route, kind):
        return [
            each.message
            for each in self.effects
            if isinstance(each, Send) and each.route == route and isinstance(each.message, kind)
        ]

    def fates(self):
        return [[outcome.fate for outcome in reply.outcomes] for reply in self.sent(CLIENT, m.Reply) if reply.outcomes]

    def journalled_fates(self):
        return [each.event.fate for each in self.effects if isinstance(each, Publish) and each.event.kind == "command"]


@pytest.fixture
def bench():
    return Bench()


def test_a_time_out_gives_each_workers_fate_and_the_journal_gets_the_late_ones(bench):
    for name in "abcd":
        bench.join(name)
    bench.command("*", timeout=5)
    bench.ack("a")
    bench.after(5)
    assert [len(bench.sent(name.encode(), m.Withdraw)) for name in "abcd"] == [0, 1, 1, 1]
    bench.ack("b", "withdrawn")
    bench.ack("c", "pending")
    assert bench.fates() == []
    bench.after(1)
    bench.ack("c")
    bench.ack("c")
    assert bench.fates() == [["applied", "withdrawn", "pending", "pending"]]
    assert bench.journalled_fates() == ["applied", "withdrawn", "applied"]


def test_a_repeated_command_is_one_order_and_a_reconnected_worker_gets_it_again(bench):
    bench.join("a")
    bench.command("a")
    bench.command("a", pinned={})
    bench.join("a", route=b"again")
    assert [order.id for route in (b"a", b"again") for order in bench.sent(route, m.Order)] == ["c", "c"]
    bench.turn(bench.state.disconnected, b"a")
    bench.ack("a", route=b"again")
    assert bench.fates() == [["applied"]]


def test_a_command_never_reaches_the_successor_of_its_worker(bench):
    bench.join("a")
    bench.command("a")
    bench.after(0.1)
    [progress] = bench.sent(CLIENT, m.Progress)

    successor = Bench(bench.memory)
    successor.join("a", incarnation="second")
    successor.command("a", pinned=progress.pinned)
    assert (successor.sent(b"a", m.Order), successor.fates()) == ([], [["unknown"]])


@pytest.mark.parametrize(("process_age", "fates", "orders"), [(9, [], 1), (1, [["unknown"]], 0)])
def test_a_command_that_is_sent_again_unpinned_reaches_no_process_younger_than_itself(
    bench, process_age, fates, orders
):
    bench.join("a", age=process_age)
    bench.command("a", pinned={}, age=5)
    assert (bench.fates(), len(bench.sent(b"a", m.Order))) == (fates, orders)


def test_a_worker_that_is_lost_under_a_command_leaves_its_fate_unknown(bench):
    bench.join("a")
    bench.command("a")
    bench.turn(bench.state.disconnected, b"a")
    assert bench.fates() == [["unknown"]]


def test_a_launched_process_hides_its_predecessor_and_gets_commands_when_it_joins(bench):
    bench.join("a")
    bench.say(b"a", m.Bye(snapshot=snapshot("a", "completed")))
    bench.turn(bench.state.launched, m.Launch(token="t", snapshot=snapshot("a", "starting")))
    bench.say(CLIENT, m.Wait(id="w", target=["a"], step=5))
    bench.command("a")
    assert bench.sent(CLIENT, m.Error | m.Reply) == []
    bench.join("a", incarnation="second", route=b"new", token="t")
    assert len(bench.sent(b"new", m.Order)) == 1


def test_a_launch_is_forgotten_with_its_launcher(bench):
    bench.say(b"launcher", m.Launch(token="t", snapshot=snapshot("a", "starting")))
    bench.command("a")
    bench.turn(bench.state.disconnected, b"launcher")
    assert (bench.fates(), bench.state.roster.members) == ([["refused"]], {})


def test_a_wait_outlasts_preemption_and_a_short_loss(bench):
    bench.join("a")
    bench.say(CLIENT, m.Wait(id="w", target=["a"], step=5))
    bench.say(b"a", m.Bye(snapshot=snapshot("a", "preempted")))
    bench.after(1000)
    bench.join("a", incarnation="second")
    bench.turn(bench.state.disconnected, b"a")
    bench.after(4)
    assert bench.sent(CLIENT, m.Error) == []
    bench.after(1)
    assert "it is lost" in bench.sent(CLIENT, m.Error)[0].message


def test_a_worker_cannot_report_for_another(bench):
    bench.join("a")
    bench.join("b")
    bench.say(b"a", m.Report(snapshot=snapshot("b", "failed")))
    assert (bench.state.roster.members["b"].snapshot.state, len(bench.sent(b"a", m.Error))) == ("running", 1)


def weights(step, branch="one", blob=None):
    return m.Weights(
        step=step, basis=Mark(branch, step), modules={"model": m.Blob(id=blob or f"b{step}", size=1, crc32=step)}
    )


def test_newer_weights_replace_waiting_ones_but_not_those_being_scored(bench):
    bench.join("t")
    bench.join("e", state="waiting", follows="t")
    bench.say(b"e", m.Take())
    for step in (1, 2, 3):
        bench.say(b"t", m.Offer(weights=weights(step), followers=["e"]))
    assert {blob for each in bench.effects if isinstance(each, DropBlobs) for blob in each.ids} == {"b2"}
    assert Bench(bench.memory).state.offers.blobs_in_use() == {"b1", "b3"}


@pytest.mark.parametrize(("kept_mark", "scored_again"), [(9, False), (8, True)])
def test_equal_final_weights_are_scored_again_only_if_the_first_score_was_abandoned(bench, kept_mark, scored_again):
    bench.join("t")
    bench.join("e", state="waiting", follows="t")
    bench.say(b"e", m.Scored(weights=weights(9)))
    bench.say(b"t", m.Branch(branch="two", ancestors=[Mark("one", kept_mark)]))
    bench.say(b"t", m.Offer(weights=weights(9, "two", "final"), final=True))
    bench.say(b"t", m.Bye(snapshot=snapshot("t", "completed", step=9)))
    bench.say(b"e", m.Take(id="take"))
    assert [bool(reply.weights) for reply in bench.sent(b"e", m.Reply) if reply.id == "take"] == [scored_again]


def test_a_client_hears_which_process_got_a_command_that_had_waited_for_it():
    bench = Bench()
    bench.say(b"launcher", m.Launch(token="t", snapshot=snapshot("a", "starting")))
    bench.command("a")
    bench.after(0.1)
    bench.join("a", token="t")
    bench.after(0)
    assert [each.pinned for each in bench.sent(CLIENT, m.Progress)] == [{"a": ""}, {"a": "first"}]


def test_on_a_large_bus_the_connections_take_turns_to_be_probed():
    bench, routes = Bench(), {str(number).encode() for number in range(1200)}
    for route in routes:
        bench.join(route.decode())
    probed = []
    for _ in range(3):
        bench.effects = []
        bench.turn(bench.state.probe, (), {b"7"})
        probed.append([each.route for each in bench.effects])
    assert [len(each) for each in probed] == [500, 500, 199] and set().union(*probed) == routes - {b"7"}
