"""Kills, stragglers, bad updates and operators."""

import signal

import pytest

import busrun
from tests.federation import jobs
from tests.support import PATIENCE, assert_identical, eventually, in_background

BOTH = (0, 1)


def test_killing_each_process_in_turn_changes_no_bit(federation, ranks, tmp_path):
    options = {"rounds": 5, "steps": 4, "strategy": "fedadam", "min_sites": 2}
    blocks = dict.fromkeys((6, 10), "block")
    federation.site(0, dropout=0.3, events=blocks)
    doomed = federation.site(1, dropout=0.3, events={15: "die"})
    first = federation.in_a_process(**options)
    federation.until("site-0", step=5), federation.until("site-1", step=8, state="waiting")
    first.signal(0, signal.SIGKILL)
    federation.until("federation", state="lost")
    jobs.unblock(6)

    second = federation.in_a_process(**options)
    federation.until("site-0", step=9)
    federation.live.kill_coordinator()
    jobs.unblock(10)
    federation.live.start_coordinator()

    assert doomed.exit_codes() == [-signal.SIGKILL]
    federation.site(1, dropout=0.3)
    assert second.results() == [["site-0", "site-1"]]
    assert federation.live.steps("federation") == [1, 2, 3, 4, 5]
    assert federation.live.steps("site-1") == list(range(1, 21))

    for index in BOTH:
        federation.site(index, dropout=0.3, name=f"calm-{index}")
    federation.bus.federate("calm-*", name="calm", **options)
    assert_identical(federation.bus.weights("site-0"), federation.bus.weights("calm-0"))


def test_an_attempt_to_end_a_federation_that_is_given_up_loses_nothing(federation):
    options = {"rounds": 3, "steps": 4, "strategy": "fedadam"}
    federation.site(0, events={6: "block"})
    first = federation.in_a_process(**options)
    federation.until("site-0", step=5)
    first.signal(0, signal.SIGTERM), first.exit_codes()
    with pytest.raises(TimeoutError):
        federation.bus.federate("site-*", 0, timeout=0.5)
    # The site answers this after it has heard that its dismissal was withdrawn.
    federation.bus.stack("site-0")
    jobs.unblock(6)
    federation.bus.federate("site-*", **options)

    federation.site(0, name="calm-0")
    federation.bus.federate("calm-*", name="calm", **options)
    assert_identical(federation.bus.weights("site-0"), federation.bus.weights("calm-0"))


def test_a_straggler_misses_the_deadline_and_rejoins(federation):
    federation.site(0, events={6: "block"}), federation.site(1, events={2: "block"})
    hasty = federation.in_a_process(rounds=3, steps=4, deadline=0.5)
    hasty.says("round 1 left out site-1: it missed the deadline")
    federation.until("site-0", step=5)
    # The other rounds have no deadline, which a slow machine might miss.
    hasty.signal(0, signal.SIGTERM)
    assert hasty.exit_codes() == [128 + signal.SIGTERM]
    jobs.unblock(2), jobs.unblock(6)
    federation.bus.federate("site-*", 3, 4)
    assert (federation.column("sites"), federation.column("left_out")) == ([1, 2, 2], [1, 0, 0])


def test_a_round_never_closes_below_its_minimum_and_a_time_out_loses_nothing(federation):
    federation.site(0), federation.site(1, events={6: "block"})
    options = {"deadline": 0.01, "min_sites": 2}
    first = federation.in_a_process(rounds=2, steps=4, **options)
    federation.until("federation", reason="round 2 waits for site-1")
    first.signal(0, signal.SIGTERM), first.exit_codes()
    with pytest.raises(TimeoutError, match=r"1 of 2 rounds made.*the same command continues"):
        federation.bus.federate("site-*", 2, 4, timeout=0.5, **options)
    jobs.unblock(6)
    with pytest.raises(busrun.BusrunError, match=r"other options.*steps"):
        federation.bus.federate("site-*", 2, 5, **options)
    federation.bus.federate("site-*", 2, 4, **options)
    federation.assert_model(jobs.plainly([BOTH] * 2, 4))


def test_bad_updates_are_left_out_with_their_cause(federation):
    federation.site(0), federation.site(1, events={4: "nan"}), federation.site(2, width=7)
    federation.site(3, declares=10**12)
    rounds = federation.in_a_process(rounds=1, steps=4)
    rounds.results()
    for cause in ("site-1: its 0.weight has NaN", "site-2: ", "shape", "site-3: it claims 4000000000000 samples"):
        assert cause in rounds.output()
        assert cause in federation.bus.status("federation")[0].reason
    federation.assert_model(jobs.plainly([(0,)], 4))


def test_an_operator_holds_and_resumes_a_site_but_not_past_its_round(federation):
    bus = federation.bus
    federation.site(0, events={2: "block", 6: "block"}), federation.site(1)
    rounds = in_background(bus.federate, "site-*", 2, 4)
    federation.until("site-1", step=4, state="waiting")
    [snapshot] = bus.resume("site-1")
    assert (snapshot.state, snapshot.step) == ("waiting", 4)

    bus.interrupt("site-1")
    jobs.unblock(2)
    eventually(lambda: "site-1 (interrupted)" in (federation.until("federation", step=1).reason or ""))
    assert bus.step("site-1", 1)[0].step == 5
    jobs.unblock(6)
    bus.resume("site-1")
    rounds.result(PATIENCE)
    federation.assert_model(jobs.plainly([BOTH] * 2, 4))


@pytest.mark.parametrize("command", ["abort", "terminate"])
@pytest.mark.parametrize("has_handed_in", [False, True])
def test_an_aborted_update_is_discarded_and_a_terminated_site_leaves(federation, command, has_handed_in):
    bus = federation.bus
    federation.site(0, events={3: "block"}), federation.site(1, events={} if has_handed_in else {2: "hold"})
    rounds = in_background(bus.federate, "site-*", 1, 4)
    if has_handed_in:
        federation.until("federation", reason="round 1 waits for site-0")
    else:
        federation.until("site-1", step=2, state="interrupted")
    getattr(bus, command)("site-1")
    jobs.unblock(3)
    rounds.result(PATIENCE)
    federation.assert_model(jobs.plainly([BOTH if has_handed_in and command == "terminate" else (0,)], 4))


def test_terminating_the_federation_leaves_the_sites_with_the_last_finished_round(federation):
    federation.site(0), federation.site(1, events={6: "block"})
    rounds = in_background(federation.bus.federate, "site-*", 5, 4)
    federation.until("site-1", step=5)
    ending = in_background(federation.bus.terminate, "federation")
    federation.until("site-0", state="interrupted")
    jobs.unblock(6)
    ending.result(PATIENCE), rounds.result(PATIENCE)
    assert_identical(federation.bus.weights("site-1"), jobs.plainly([BOTH], 4))


def test_a_checkpoint_from_before_the_first_weights_is_no_federation_to_continue(federation):
    federation.site(0)
    first = federation.in_a_process(rounds=1, steps=4, min_sites=2)
    federation.until("site-0", state="waiting")
    federation.bus.checkpoint("federation")
    first.signal(0, signal.SIGTERM), first.exit_codes()
    federation.bus.federate("site-*", 1, 4)
    federation.assert_model(jobs.plainly([(0,)], 4))


def test_an_unfinished_federation_continues_with_other_steps_but_not_with_other_private_weights(federation):
    federation.site(0), federation.site(1, events={6: "block"})
    first = federation.in_a_process(rounds=2, steps=4)
    federation.until("site-0", step=8, state="waiting"), federation.until("site-1", step=5)
    first.signal(0, signal.SIGTERM), first.exit_codes()
    jobs.unblock(6)
    federation.until("site-1", step=8, state="waiting")
    with pytest.raises(busrun.BusrunError, match=r"begun with private=None.*--rounds 0"):
        federation.bus.federate("site-*", 2, 4, private="3.*", resume="always")
    assert [each.step for each in federation.bus.federate("site-*", 2, 2, resume="always")] == [10, 10]
    assert federation.column("sites") == [2, 2]


def test_a_site_that_is_started_again_after_its_last_epoch_completes_with_the_average(federation):
    federation.site(0, events={2: "block"})
    short = federation.site(1, epochs=1)
    rounds = in_background(federation.bus.federate, "site-*", 1, 6)
    federation.until("federation", reason="round 1 waits for site-0")
    short.signal(0, signal.SIGTERM), short.exit_codes()
    again = federation.site(1, epochs=1)
    jobs.unblock(2)
    rounds.result(PATIENCE)
    [result] = again.results()
    assert (result["outcome"], result["step"]) == ("completed", 4)
    federation.assert_model(result["weights"])


@pytest.mark.parametrize("is_followed", [False, True])
def test_a_site_that_is_late_can_be_given_the_last_average_of_its_own_federation_only(federation, is_followed):
    federation.site(0), federation.site(1, events={2: "block"})
    first = federation.in_a_process(rounds=1, steps=4)
    federation.until("federation", reason="round 1 waits for site-1"), federation.until("site-1", step=1)
    first.signal(0, signal.SIGTERM), first.exit_codes()
    hasty = federation.in_a_process(rounds=1, steps=4, deadline=0.2)
    hasty.results()
    assert "`busrun federate site-1 --name federation --rounds 0` gives it that" in hasty.output()
    jobs.unblock(2)
    if is_followed:
        federation.bus.federate("site-0", 1, 4)
        federation.until("site-1", state="waiting", step=4)
        own = federation.bus.weights("site-1")
    assert [each.state for each in federation.bus.federate("site-1", 0)] == ["interrupted"]
    if is_followed:
        assert_identical(federation.bus.weights("site-1"), own)
    else:
        federation.assert_model(federation.bus.weights("site-1"))


def test_ending_a_second_federation_that_has_no_average_does_not_hand_out_the_firsts(federation):
    bus = federation.bus
    federation.site(0, events={6: "block"}), federation.site(1)
    bus.federate("site-*", 1, 4)
    # The second begins from site-0's weights, which are the first's average, and site-1 has learnt more since.
    bus.step("site-1", 2)
    own = bus.weights("site-1")
    # With this seed, its round takes site-0 alone.
    second = federation.in_a_process(rounds=1, steps=4, share=0.5, seed=0)
    federation.until("site-0", step=5)
    second.signal(0, signal.SIGTERM), second.exit_codes()
    jobs.unblock(6)
    assert [each.state for each in bus.federate("site-*", 0)] == ["interrupted"] * 2
    assert_identical(bus.weights("site-1"), own)
    federation.assert_model(bus.weights("site-0"))
